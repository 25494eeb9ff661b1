"""The steps of a backward pass, in plain torch.

The derivatives are written out, since these functions also run inside ops, where autograd is off.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.formats import BLOCK, FLOAT_DTYPES, unpack_e2m1
from hybrid_fp4.core.scale_layout import ATOM_ROWS, blocked_size, from_blocked
from hybrid_fp4.core.tensor import NVFP4Tensor, global_scale_of, row_slices

_aten = torch.ops.aten
# Each takes the gradient of an activation's result, and the activation's input.
_BACKWARD: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "silu": _aten.silu_backward,
    "gelu": _aten.gelu_backward,
    "gelu_tanh": functools.partial(_aten.gelu_backward, approximate="tanh"),
    "relu": lambda gradient, x: gradient * (x > 0),
    "relu2": lambda gradient, x: gradient * 2 * x.relu(),
}


def dequantize_columns(matrix: NVFP4Tensor, first: int, out: torch.Tensor) -> None:
    """Fills `out` [N, width] with the matrix's columns from `first` on. Both are whole blocks."""
    (n, width), blocks = out.shape, matrix.shape[1] // BLOCK
    end = first + width
    for rows in row_slices(0, n, matrix.shape[1]):
        assert rows.start % ATOM_ROWS == 0
        atoms = matrix.scales[blocked_size(rows.start, blocks) : blocked_size(rows.stop, blocks)]
        scales = from_blocked(atoms, rows.stop - rows.start, blocks)
        values = unpack_e2m1(matrix.data[rows, first // 2 : end // 2]).unflatten(1, (-1, BLOCK))
        values *= scales[:, first // BLOCK : end // BLOCK, None].float()
        out[rows] = values.flatten(1).mul_(global_scale_of(matrix, rows))


def apply_gate(epilogue: Epilogue, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """The epilogue's result, in fp32 arithmetic, for one input or for a gate and an up value."""
    result = epilogue.activate(inputs[0].float())
    if epilogue.gated:
        result = result * epilogue.up_factor(inputs[1].float())
    return result.to(FLOAT_DTYPES[epilogue.out_format])


def gate_gradients(
    epilogue: Epilogue, inputs: Sequence[torch.Tensor], gradient: torch.Tensor
) -> list[torch.Tensor]:
    """The gradient of each input of `apply_gate`, in the epilogue's `out_format`."""
    gate, gradient, dtype = inputs[0].float(), gradient.float(), FLOAT_DTYPES[epilogue.out_format]
    if not epilogue.gated:
        return [_BACKWARD[epilogue.activation](gradient, gate).to(dtype)]
    up = inputs[1].float()
    of_gate, of_up = gradient * epilogue.up_factor(up), gradient * epilogue.activate(gate)
    if epilogue.activation == "clamped_swiglu":
        limit, alpha, _ = epilogue.parameters
        of_gate = _aten.silu_backward(of_gate, alpha * gate).masked_fill_(gate > limit, 0)
        of_up.masked_fill_(up.abs() > limit, 0)
    else:
        of_gate = _BACKWARD[epilogue.activation](of_gate, gate)
    return [of_gate.to(dtype), of_up.to(dtype)]
