"""Tensors that tell their layer when they are used, for the parts of a state that need that.

Row-major block scales cannot be a view of a layer's, which are in 128x4 order, and a write to an
input scale may change how the layer quantizes. So the state holds a `Watched` tensor for each. It
has real memory, and all that is computed, copied or saved from it is a plain tensor.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

from hybrid_fp4.core import private
from hybrid_fp4.nn.links import Link

# A link is no attribute of its tensor, since checkpointing copies and pickles those.
_links = WeakIdKeyDictionary()


class Watched(torch.Tensor):
    __torch_function__ = private.NO_TORCH_FUNCTION

    @classmethod
    def over(cls, values: torch.Tensor, link: Link) -> Self:
        """`values` is all of `link.values`, or a view of it."""
        with torch.inference_mode(values.is_inference()):
            tensor = private.as_subclass(cls, values)
        _links[tensor] = link
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            # Such as `t_`. It changes this tensor's shape, and no value.
            with private.without_dispatch():
                return op(*args, **kwargs)
        is_view = op.is_view
        # In inference mode, ops such as `to` arrive whole, and count as views even if they copy.
        if is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        for link in () if is_view else _links_in((*args, *kwargs.values())):
            link.pull()
        result = op(*_plain(args), **{name: _plain(value) for name, value in kwargs.items()})
        if is_view:
            # `torch.nn.Parameter` insists that `detach` keeps the class.
            kind = type(args[0]) if op is torch.ops.aten.detach.default else Watched
            return _watch_views(kind, result, _links[args[0]])
        written = _links_in(private.written_by(op, args, kwargs))
        if written and op.namespace == "c10d":
            from hybrid_fp4.nn.transfers import push_on_arrival

            return push_on_arrival(op, result, written)
        for link in written:
            link.push()
        return result

    # These give out the memory itself, and a write through it runs no op.

    def data_ptr(self) -> int:
        return _exposed(self).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return _exposed(self).untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        array = _exposed(self).numpy(force=force)
        weakref.finalize(array, _links[self].settle)
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return _exposed(self).__dlpack__(*args, **kwargs)

    # torch refuses these for a subclass, or would name the subclass in the result.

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


class WatchedBuffer(Watched):
    """What a layer's attribute gives for a buffer."""

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """accelerate stores the result as the buffer, which must stay a plain tensor."""
        return _links[self].values.to(*args, **kwargs)


def _watch_views(kind: type[Watched], views: Any, link: Link) -> Any:
    if isinstance(views, torch.Tensor):
        return kind.over(views, link)
    return [kind.over(view, link) for view in views]


def _plain(value: Any) -> Any:
    """Replaces each watched tensor with a plain one on the same memory."""
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if not isinstance(value, Watched):
        return value
    with private.without_dispatch(), torch.inference_mode(value.is_inference()):
        return private.as_subclass(torch.Tensor, value)


def _current(tensor: Watched) -> torch.Tensor:
    _links[tensor].pull()
    return _plain(tensor)


def _exposed(tensor: Watched) -> torch.Tensor:
    values = _current(tensor)
    _links[tensor].expose()
    return values


def _links_in(values: Iterable[Any]) -> list[Link]:
    return list(dict.fromkeys(_links[tensor] for tensor in _watched_in(values)))


def _watched_in(values: Iterable[Any]) -> Iterator[Watched]:
    for value in values:
        if isinstance(value, Watched):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _watched_in(value)
