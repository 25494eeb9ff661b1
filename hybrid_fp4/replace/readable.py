"""A `Linear` whose weight passes for a float tensor, for models whose own code reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn import Linear
from hybrid_fp4.replace.weight_reads import METADATA


@dataclass(frozen=True, eq=False, repr=False)
class ReadableWeight(NVFP4Tensor):
    """Dequantizes itself to `dtype` whenever it is used as a float tensor."""

    dtype: torch.dtype

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        target = args[0] if args else (kwargs or {}).get("tensor")
        if name.endswith("_") and not name.endswith("__") and isinstance(target, cls):
            raise _cannot_change(name)
        keywords = {name: _as_floats(value) for name, value in (kwargs or {}).items()}
        return function(*_as_floats(args), **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__dataclass_fields__:
            raise AttributeError(name)
        if name.endswith("_"):
            raise _cannot_change(name)
        return getattr(self.data if name in METADATA else _as_floats(self), name)

    def __matmul__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) @ _as_floats(other)

    def __mul__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) * _as_floats(other)

    def __truediv__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) / _as_floats(other)

    def __add__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) + _as_floats(other)

    def __sub__(self, other: Any) -> torch.Tensor:
        return _as_floats(self) - _as_floats(other)

    __rmul__, __radd__ = __mul__, __add__

    def __getitem__(self, index: Any) -> torch.Tensor:
        return _as_floats(self)[index]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return _as_floats(self).to(*args, **kwargs)


def _cannot_change(method: str) -> UnsupportedError:
    return UnsupportedError(f"the model calls {method} on an NVFP4 weight, which cannot change")


def _as_floats(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_floats, value))
    return value.dequantize(value.dtype) if isinstance(value, ReadableWeight) else value


class ReadableLinear(Linear):
    """Its `weight` has the type `dtype`, which follows the model's casts."""

    def __init__(
        self, weight: NVFP4Tensor, bias: torch.Tensor | None, dtype: torch.dtype, **options: Any
    ) -> None:
        super().__init__(weight, bias, **options)
        self._dtype = dtype

    @property
    def weight(self) -> NVFP4Tensor:
        return ReadableWeight(self.codes, self.block_scales, self.global_scale, self._dtype)


class Fp32Linear(ReadableLinear):
    """Replaces a layer that a 16-bit model keeps in fp32, since its results may overflow fp16.

    T5 casts the input of such a layer only if its weight is a real tensor, so the cast is done
    here.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.to(self._dtype))


def linear_for(
    module: Any, weight: NVFP4Tensor, is_read: bool, in_fp32: bool = False, **options: Any
) -> Linear:
    """Builds the layer that replaces `module`, a `torch.nn.Linear` or a `Conv1D`.

    `is_read` says that the model's code reads its weight. `options` go to `Linear`.
    """
    bias = None if module.bias is None else module.bias.to(weight.device)
    if is_read:
        kind = Fp32Linear if in_fp32 else ReadableLinear
        return kind(weight, bias, module.weight.dtype, **options)
    return Linear(weight, bias, **options)
