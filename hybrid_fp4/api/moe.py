"""An MoE layer on real tensors: sort the picks, run gate and up, run down, and sum for each token.

A pick is one token's choice of one expert. No result requires grad: `autograd.py` adds the
backward pass.
"""

import contextlib
from collections.abc import Sequence

import torch

from hybrid_fp4.api import eager, validate
from hybrid_fp4.api.call import Activations, Call, MoeCall
from hybrid_fp4.api.signatures import once_per_signature
from hybrid_fp4.core import private
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import MoeProblem, Problem
from hybrid_fp4.core.target import target_of
from hybrid_fp4.dispatch import helper_kernels, moe, runners
from hybrid_fp4.dispatch.plan import resolve_backend
from hybrid_fp4.ptx_kernels.moe_gemv.kernel import MOST_TOKENS
from hybrid_fp4.ptx_kernels.moe_gemv.operands import MoeOperands

_Hidden = tuple[Activations, torch.Tensor, torch.Tensor]
"""Each pick's row as down reads it, sorted by expert; the experts' ends; and each pick's place."""


@torch.no_grad()
def experts(call: MoeCall) -> torch.Tensor:
    """For each token, the weighted sum of the outputs of the experts that it picks."""
    if finished := run_gemvs(call):
        return finished.down.out
    weights = call.weights
    if call.weights_on_input:
        a, ends, places = gate_and_up(_with_weighted_inputs(call))
        places, weights = places.view(weights.shape), torch.ones_like(weights)
    else:
        a, ends, places = gate_and_up(call)
    options = call.options._replace(activation=None)
    rows = eager.gemm(Call(options, a, call.down, None, call.down_bias, ends))
    return helper_kernels.combine(rows, places, weights)


def run_gemvs(call: MoeCall) -> MoeOperands | None:
    """The whole layer in two launches. None if it has too many tokens, or they cannot run here."""
    x, picks, weights = call.x, call.picks, call.weights
    if len(x) > MOST_TOKENS or not x.is_cuda:
        return None
    problem, backend = pose(call, picks.shape[1]), resolve_backend(call.options.backend)
    if not moe.should_run_gemvs(problem, target_of(x.device), backend):
        return None
    if x.device.index != private.current_device():
        with torch.cuda.device(x.device):
            return run_gemvs(call)
    hidden = x.new_empty(problem.gate_up.shapes[0][:2])
    out = x.new_empty(len(x), call.down.data.shape[1], dtype=call.options.out_dtype)
    _check(call)
    if call.weights_on_input:
        x, weights = _with_weighted_inputs(call).x, torch.ones_like(weights)
    first = Operands(x, call.b, hidden, call.b2, call.bias, picks, call.bias2)
    second = Operands(hidden, call.down, out, None, call.down_bias, picks)
    _, (first, second) = eager.stage(problem.gate_up, (first, second))
    scales, down_scales = (
        helper_kernels.as_kernels_read(own, x.device)
        for own in (call.input_scales, call.down_input_scales)
    )
    operands = MoeOperands(first, second, weights.contiguous(), (scales, down_scales))
    if not (start := runners.moe_gemv_for(problem, operands.routing, x.device, backend)):
        return None
    start(operands.words())
    return operands


def _check(call: MoeCall) -> None:
    """A layer's biases and projections may have been replaced or moved since it was made."""
    tensors = call.x, call.picks, call.b, call.b2, call.down, call.bias, call.bias2, call.down_bias
    once_per_signature(_check_gemms, call, tensors)


def _check_gemms(call: MoeCall) -> bool:
    linear = call.options._replace(activation=None)
    for options, b, bias, b2, bias2 in (
        (call.options, call.b, call.bias, call.b2, call.bias2),
        (linear, call.down, call.down_bias, None, None),
    ):
        rows = call.x.new_empty((), dtype=torch.bfloat16).expand(call.picks.numel(), b.shape[-1])
        ends = call.picks.new_empty(b.shape[0], dtype=torch.int32)
        validate.check_call(Call(options, rows, b, None, bias, ends, b2, bias2))
    return True


def pose(call: MoeCall, top_k: int) -> MoeProblem:
    """The layer's problem, if each of the call's tokens picks `top_k` experts."""
    activation, out_dtype, allow_fp8, _ = call.options
    (count, n, half_k), (_, down_n, _) = call.b.data.shape, call.down.data.shape
    picks, x_format = len(call.x) * top_k, FLOAT_NAMES[call.x.dtype]
    a_format = "fp4" if call.quantizes else "fp16" if x_format == "fp16" else "bf16"

    def gemm(n: int, k: int, epilogue: Epilogue, scales: Sequence[torch.Tensor]) -> Problem:
        per_row = call.quantizes and not scales
        return Problem(
            "experts", ((picks, n, k),), count, epilogue, a_format, 0, per_row, allow_fp8
        )

    gate = Epilogue.of(call.b2 is not None, activation, x_format)
    linear = Epilogue(out_format=FLOAT_NAMES[out_dtype or call.x.dtype])
    return MoeProblem(
        gemm(n, 2 * half_k, gate, call.input_scales),
        gemm(down_n, n, linear, call.down_input_scales),
        top_k,
    )


def gate_and_up(call: MoeCall) -> _Hidden:
    x, index, count = call.x, call.picks, call.b.data.shape[0]
    backend = resolve_backend(call.options.backend)
    plan = moe.plan(pose(call, index.shape[1]), target_of(x.device), backend)
    if plan.gate_up.a_gathered and (gathered := _with_gather(call, plan.gate_up, backend)):
        return gathered
    # Rounding before the copy halves what it moves.
    rows, ends, places = helper_kernels.spread(
        x if call.quantizes else _in_16_bits(x), index, count
    )
    a = _as_operand(rows, call.quantizes, call.input_scales)
    options = call.options._replace(out_dtype=x.dtype)
    gemm = Call(options, a, call.b, None, call.bias, ends, call.b2, call.bias2)
    if call.quantizes:
        return eager.gemm_to_nvfp4(gemm, call.down_input_scales), ends, places
    return _in_16_bits(eager.gemm(gemm)), ends, places


def _with_gather(call: MoeCall, problem: Problem, backend: str) -> _Hidden | None:
    """None if no kernel that gathers can be loaded.

    No row's quantization depends on another row, so tokens are quantized once, before the gather.
    """
    x, index, ((picks, n, _),) = call.x, call.picks, problem.shapes
    offsets = index.new_empty(problem.count + picks, dtype=torch.int32)
    ends, places = offsets[: problem.count], offsets.new_empty(index.shape)
    a, out = _as_operand(x, call.quantizes, call.input_scales), x.new_empty(picks, n)
    group = Operands(a, call.b, out, call.b2, call.bias, offsets, call.bias2)
    _check(call)
    if helper_kernels.sort_picks(index, offsets, places):
        with contextlib.suppress(UnsupportedError):
            if call.quantizes:
                scales = call.down_input_scales
                return eager.launch_to_nvfp4(problem, group, scales, backend), ends, places
            eager.launch(problem, (group,), x.device, backend)
            return _in_16_bits(out), ends, places
    return None


def _with_weighted_inputs(call: MoeCall) -> MoeCall:
    """Each pick then has an input of its own, so it travels as a token with one pick."""
    inputs = (call.x.unsqueeze(1) * call.weights.unsqueeze(2)).to(call.x.dtype)
    return call._replace(x=inputs.flatten(0, 1), picks=call.picks.flatten().unsqueeze(1))


def _as_operand(rows: torch.Tensor, quantizes: bool, scales: Sequence[torch.Tensor]) -> Activations:
    return helper_kernels.quantize_shared(rows, scales) if quantizes else _in_16_bits(rows)


def _in_16_bits(rows: torch.Tensor) -> torch.Tensor:
    return rows.bfloat16() if rows.dtype is torch.float32 else rows
