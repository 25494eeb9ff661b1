"""`Linear`."""

import copy
from typing import Any, Self

import torch

from hybrid_fp4.api import validate
from hybrid_fp4.api.gemm import gemm
from hybrid_fp4.core.errors import require_bool
from hybrid_fp4.core.tensor import GlobalScale, NVFP4Tensor
from hybrid_fp4.nn.inputs import as_autocast_asks, check_input, like_input, operand
from hybrid_fp4.nn.projection import Projection, as_parameter, check_mode
from hybrid_fp4.nn.state import StoredLayer


class Linear(StoredLayer, Projection):
    """`x @ weight.T + bias`, for `x` [..., K] and `weight` [N, K], in the type of `x`.

    Under autocast, `x` is first cast to autocast's type.

    With `activations="fp4"`, `x` is quantized first: with `input_scale`, or without one with a
    global scale that fits each token. `allow_fp8` is passed to the product.
    """

    _assignable = (*Projection._assignable, "bias", "allow_fp8")
    _fixed = (*Projection._fixed, "activations", "in_features", "out_features")

    _name: str | None = None
    allow_fp8 = False  # For a layer that was pickled before there was such an attribute.

    def __init__(
        self,
        weight: NVFP4Tensor,
        bias: torch.Tensor | None = None,
        *,
        input_scale: GlobalScale = None,
        activations: str = "16bit",
        allow_fp8: bool = False,
    ) -> None:
        validate.require_nvfp4("weight", weight)
        validate.check_rank("weight", weight, ("N", "K"))
        validate.check_operand("weight", weight.shape)
        if bias is not None:
            validate.check_bias(bias, weight)
        check_mode(activations)
        require_bool("allow_fp8", allow_fp8)
        super().__init__(weight, input_scale)
        self.out_features, self.in_features = weight.shape
        self.bias = as_parameter(bias)
        self.allow_fp8 = allow_fp8
        self._activations = activations

    @property
    def activations(self) -> str:
        return self._activations

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # torch takes half a microsecond to find a parameter as an attribute.
        bias = self._parameters.get("bias")
        return self._product(x, self.bias if bias is None else bias, None)

    def _product(
        self, x: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype | None
    ) -> torch.Tensor:
        weight = self.current_weight()
        check_input("x", x, weight)
        x = as_autocast_asks(x)
        a = operand(x, self._activations, self)
        y = gemm(a, weight, bias=bias, out_dtype=out_dtype or x.dtype, allow_fp8=self.allow_fp8)
        return like_input(y, x) if isinstance(a, NVFP4Tensor) else y

    def stand_in_for(self, name: str, dtype: torch.dtype) -> None:
        """Takes on the name of a model's layer, for errors, and the type of its float weight."""
        self._name, self._dtype, self._weight = name, dtype, None

    def with_rows(self, weight: NVFP4Tensor, bias: torch.Tensor | None) -> Self:
        """A layer that differs from this one only in its output features."""
        # A shallow copy would share the module's tables of buffers, parameters and hooks.
        layer = copy.deepcopy(self)
        layer.hold(weight, self.input_scale)
        layer.bias = as_parameter(bias)
        vars(layer)["out_features"] = weight.shape[0]
        return layer

    def _assign(self, name: str, value: Any) -> None:
        if name == "allow_fp8":
            require_bool(name, value)
        super()._assign(name, value)

    def _title(self) -> str:
        return f"the NVFP4 layer {self._name}" if self._name else super()._title()

    def matrix_prefixes(self, prefix: str) -> dict[Projection, list[str]]:
        return {self: [prefix]}

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activations={self._activations!r}"
            + (", allow_fp8=True" if self.allow_fp8 else "")
        )
