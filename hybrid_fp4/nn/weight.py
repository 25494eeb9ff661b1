"""A layer's `weight`, as seen by code that expects the weight of a `torch.nn.Linear`."""

import functools
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from hybrid_fp4.core.tensor import NVFP4Tensor, tensors_of


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class NVFP4LayerWeight(NVFP4Tensor):
    """Reports its size and device as a tensor does.

    Any other attribute of a tensor raises an error that names the layer.
    """

    layer: str = "an NVFP4 layer"
    float_type: torch.dtype | None = None
    """The type of the float weight that it replaced. It follows the model's casts."""

    @property
    def dtype(self) -> torch.dtype:
        return self.float_type or _refuse(self, "dtype")

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def requires_grad(self) -> bool:
        return False

    @property
    def is_cpu(self) -> bool:
        return self.data.is_cpu

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda

    @property
    def is_meta(self) -> bool:
        return self.data.is_meta

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.data.numel() * 2

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain `NVFP4Tensor`, so that files name only the public class."""
        return NVFP4Tensor, tensors_of(self)


def _refuse(weight: NVFP4LayerWeight, name: str) -> NoReturn:
    raise AttributeError(
        f"the weight of {weight.layer} is packed in 4 bits, and has no {name!r}. Use "
        "weight.dequantize() for its values, or leave the layer out of the conversion with `ignore`"
    )


def _refuse_assignment(weight: NVFP4LayerWeight, name: str, value: object) -> NoReturn:
    raise AttributeError(f"cannot assign {name!r} on the weight of {weight.layer}")


# A `__getattr__` would do the same, and slow down every access to the fields.
for _name in dir(torch.Tensor):
    if not _name.startswith("_") and not hasattr(NVFP4LayerWeight, _name):
        setattr(NVFP4LayerWeight, _name, property(functools.partial(_refuse, name=_name)))
# A frozen dataclass may not define this in its body.
NVFP4LayerWeight.__setattr__ = _refuse_assignment  # type: ignore[method-assign,assignment]
