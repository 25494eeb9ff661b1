"""`Linear`: the NVFP4 counterpart of `torch.nn.Linear`."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch

from hybrid_fp4.api import validate
from hybrid_fp4.api.gemm import gemm
from hybrid_fp4.core.tensor import GlobalScale, NVFP4Tensor
from hybrid_fp4.nn import training
from hybrid_fp4.nn.attributes import with_current_names
from hybrid_fp4.nn.inputs import as_autocast_asks, check_input, like_input, operand
from hybrid_fp4.nn.projection import Projection, as_parameter
from hybrid_fp4.nn.state_dict.save_load import StateDictLayer

if TYPE_CHECKING:
    # The types that torch declares for `weight` and `bias` are not ours.
    from torch.nn import Module as _TorchLinear
else:
    from torch.nn import Linear as _TorchLinear


class _PassesForTorchs(_TorchLinear):
    """A `torch.nn.Linear` with no float weight to create or to initialize."""

    # Without this mark, transformers would try to draw a weight when the layer joins a new model.
    _is_hf_initialized = True

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)

    def reset_parameters(self) -> None:
        pass


class Linear(StateDictLayer, Projection, _PassesForTorchs):
    """A linear layer with a frozen NVFP4 weight. It copies the tensors that it is given.

    It is a `torch.nn.Linear`, which is how peft finds the layers that can take an adapter.

    Args:
        weight: An `NVFP4Tensor` [N, K].
        bias: [N], in fp16, bf16 or fp32.
        input_scale: The global scale with which W4A4 quantizes inputs. Without one, each token
            gets a dynamic scale.
        activations: "16bit" for W4A16, or "fp4" for W4A4, which quantizes the input first.
        allow_fp8: As in `gemm`.

    Example:
        >>> layer = fp4.nn.Linear(fp4.quantize(torch.randn(32, 64)), activations="fp4")
        >>> layer
        Linear(in_features=64, out_features=32, bias=False, activations='fp4')
    """

    _assignable = (*Projection._assignable, "bias", "activations", "allow_fp8")
    _fixed = (*Projection._fixed, "in_features", "out_features")

    _name: str | None = None
    sum_gradient: Callable[[torch.Tensor], torch.Tensor] | None = None
    """In a column shard, the step that adds up the ranks' gradients of the input."""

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
        super().__init__(weight, input_scale)
        self.out_features, self.in_features = weight.shape
        self.bias = as_parameter(bias)
        self.allow_fp8 = allow_fp8
        self.activations = activations

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(with_current_names(state, allow_fp8=False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Compute `x @ weight.T + bias`.

        Args:
            x: [..., K], in fp16, bf16 or fp32. For W4A16, fp32 is first rounded to bf16.

        Returns:
            [..., N], in the type of `x`, or under autocast in autocast's type.

        Example:
            >>> layer = fp4.nn.Linear(fp4.quantize(torch.randn(32, 64)))
            >>> layer(torch.randn(2, 5, 64)).shape
            torch.Size([2, 5, 32])
        """
        # torch takes half a microsecond to find a parameter as an attribute.
        bias = self._parameters.get("bias")
        return self.multiply(x, self.bias if bias is None else bias)

    def multiply(
        self, x: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """As `forward`, but with this bias, and with `out_dtype` as the result's type if given."""
        weight, mode = self.current_weight(), self.activations
        if mode == "16bit" and out_dtype is None and getattr(x, "requires_grad", False):
            y = training.multiply(x, weight, bias, self.allow_fp8)
            if y is not None:
                return y
        check_input("x", x, weight)
        x = as_autocast_asks(x)
        a = operand(x, mode, self)
        y = gemm(a, weight, bias=bias, out_dtype=out_dtype or x.dtype, allow_fp8=self.allow_fp8)
        return y if mode == "16bit" else like_input(y, x)

    @property
    def float_type(self) -> torch.dtype | None:
        """The type of the float weight that the layer stands for. It follows the model's casts."""
        return self._dtype

    @float_type.setter
    def float_type(self, dtype: torch.dtype) -> None:
        self._dtype, self._weight = dtype, None

    def stand_in_for(self, name: str, dtype: torch.dtype) -> None:
        """Records the name of the layer that this one replaces, and the type of its weight."""
        self._name, self._dtype, self._weight = name, dtype, None

    def with_rows(self, weight: NVFP4Tensor, bias: torch.Tensor | None) -> Self:
        """Returns a copy of the layer with another weight and bias, of any number of rows."""
        # A shallow copy would share the module's tables of buffers, parameters and hooks.
        layer = copy.deepcopy(self)
        layer.replace_buffers(weight, self.input_scale)
        layer.bias = as_parameter(bias)
        vars(layer)["out_features"] = weight.shape[0]
        return layer

    def _title(self) -> str:
        return f"the NVFP4 layer {self._name}" if self._name else super()._title()

    def matrix_prefixes(self, prefix: str) -> dict[Projection, list[str]]:
        return {self: [prefix]}

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activations={self.activations!r}"
            + (", allow_fp8=True" if self.allow_fp8 else "")
        )
