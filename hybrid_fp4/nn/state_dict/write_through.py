"""A tensor subclass that passes its writes on to a layer.

A state needs it in two places. Row-major block scales cannot be a view of the layer's, which are in
128x4 order, and a write to an input scale may change how the layer quantizes. The tensor has real
memory, and whatever is computed, copied or saved from it is a plain tensor.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hybrid_fp4.core import private
from hybrid_fp4.nn.state_dict.sync import Link

# Each tensor's link. As an attribute, it would be copied and pickled by checkpointing code.
_links = WeakIdKeyDictionary()


class WriteThroughTensor(torch.Tensor):
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def over(cls, values: torch.Tensor, link: Link) -> Self:
        """Wraps `values`, which are `link.values` or a view of them."""
        with torch.inference_mode(values.is_inference()):
            tensor = private.as_subclass(cls, values)
        _links[tensor] = link
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            # An op such as `t_` changes this tensor's shape, and no value.
            with private.without_dispatch():
                return op(*args, **kwargs)
        is_view = op.is_view
        # In inference mode, ops such as `to` are not decomposed, and pass for views.
        if is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        for link in () if is_view else _links_in((*args, *kwargs.values())):
            link.pull()
        result = op(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})
        if is_view:
            # `torch.nn.Parameter` insists that `detach` keeps the class.
            kind = type(args[0]) if op is torch.ops.aten.detach.default else WriteThroughTensor
            return _linked_views(kind, result, _links[args[0]])
        written = _links_in(private.written_by(op, args, kwargs))
        if written and op.namespace == "c10d":
            from hybrid_fp4.nn.state_dict.distributed import push_on_arrival

            return push_on_arrival(op, result, written)
        for link in written:
            link.push()
        return result

    # The next methods give out the memory itself, and a write through it runs no op.

    def data_ptr(self) -> int:
        return _exposed(self).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return _exposed(self).untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        array = _exposed(self).numpy(force=force)
        weakref.finalize(array, _links[self].flush)
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _exposed(self).__dlpack__(*args, **kwargs)

    # torch refuses the next methods for a subclass, or would name the subclass in the result.

    def tolist(self) -> Any:
        return _current(self).tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _current(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return copy.deepcopy(_current(self), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_current(self))

    def __format__(self, specification: str) -> str:
        return format(_current(self), specification)


class WriteThroughBuffer(WriteThroughTensor):
    """A buffer as a layer's attribute returns it, such as `layer.input_scale`."""

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """accelerate stores the result as the buffer, which must stay a plain tensor."""
        return _links[self].values.to(*args, **kwargs)


def _linked_views(kind: type[WriteThroughTensor], views: Any, link: Link) -> Any:
    if isinstance(views, torch.Tensor):
        return kind.over(views, link)
    return [kind.over(view, link) for view in views]


def _plain(value: Any) -> Any:
    """Replaces each write-through tensor with a plain one on the same memory."""
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if not isinstance(value, WriteThroughTensor):
        return value
    with private.without_dispatch(), torch.inference_mode(value.is_inference()):
        return private.as_subclass(torch.Tensor, value)


def _current(tensor: WriteThroughTensor) -> torch.Tensor:
    _links[tensor].pull()
    return _plain(tensor)


def _exposed(tensor: WriteThroughTensor) -> torch.Tensor:
    values = _current(tensor)
    _links[tensor].expose()
    return values


def _links_in(values: Iterable[Any]) -> list[Link]:
    return list(dict.fromkeys(_links[tensor] for tensor in _linked_tensors_in(values)))


def _linked_tensors_in(values: Iterable[Any]) -> Iterator[WriteThroughTensor]:
    for value in values:
        if isinstance(value, WriteThroughTensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _linked_tensors_in(value)
