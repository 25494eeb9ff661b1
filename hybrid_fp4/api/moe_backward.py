"""The backward pass of an MoE layer, on real tensors, with no host synchronization.

Each pick has a row of every width, which would be many times the size of the layer's input. So the
forward pass keeps none of them, and they are computed again here.
"""

from collections.abc import Collection, Sequence

import torch

from hybrid_fp4.api import backward, eager
from hybrid_fp4.api.backward import Gradients
from hybrid_fp4.api.call import Activations, Call, MoeCall
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.dispatch import backward as steps
from hybrid_fp4.dispatch import helper_kernels


def experts(call: MoeCall, gradient: torch.Tensor, wanted: Collection[str]) -> Gradients:
    if not call.picks.numel():
        return {name: _zeros_like(getattr(call, name)) for name in wanted}
    if not call.weights_on_input:
        return _with_weights_on_output(call, gradient, wanted)
    # As in the forward pass, each pick travels as a token with one pick, whose weight is 1.
    x, weights, top_k = call.x.unsqueeze(1), call.weights.unsqueeze(2), call.picks.shape[1]
    picks = call.picks.reshape(-1, 1)
    inputs = (x * weights).to(x.dtype).flatten(0, 1)
    inner = call._replace(x=inputs, picks=picks, weights=weights.new_ones(picks.shape))
    inner_wanted = {"x" if name == "weights" else name for name in wanted}
    found = _with_weights_on_output(inner, gradient.repeat_interleave(top_k, 0), inner_wanted)
    if "x" in found:
        of_inputs = found["x"].unflatten(0, (-1, top_k)).float()
        found["x"] = (of_inputs * weights).sum(1).to(x.dtype)
        found["weights"] = (of_inputs * x).sum(2).to(weights.dtype)
    return found


def _with_weights_on_output(
    call: MoeCall, gradient: torch.Tensor, wanted: Collection[str]
) -> Gradients:
    x, weights, options = call.x, call.weights, call.options
    half = torch.float16 if x.dtype is torch.float16 else torch.bfloat16
    plain = options._replace(activation=None, out_dtype=half)
    rows, ends, places = helper_kernels.spread(x, call.picks, len(call.b.data))
    a = _as_operand(call, rows, call.input_scales, half)
    before = backward.pre_activations(
        Call(options, a, call.b, None, call.bias, ends, call.b2, call.bias2)
    )
    del rows, a
    epilogue = Epilogue.of(call.b2 is not None, options.activation, FLOAT_NAMES[x.dtype])
    picks = _pick_of_each_row(places)
    of_rows = gradient[picks // places.shape[1]]

    found: Gradients = {}
    if "weights" in wanted:
        hidden = steps.apply_gate(epilogue, before, options.backend)
        a = _as_operand(call, hidden, call.down_input_scales, half)
        wide = plain._replace(out_dtype=torch.float32)
        outputs = eager.gemm(Call(wide, a, call.down, None, call.down_bias, ends))
        sums = outputs.mul_(of_rows).sum(1)
        found["weights"] = sums[places].masked_fill_(places < 0, 0).to(weights.dtype)
        del hidden, a, outputs

    of_rows = (of_rows * weights.flatten()[picks].float().unsqueeze(1)).to(half)
    down = Call(plain, of_rows, call.down, None, call.down_bias, ends)
    of_down = backward.gemm(down, of_rows, ("a", "bias") if "down_bias" in wanted else ("a",))
    if "down_bias" in wanted:
        found["down_bias"] = of_down["bias"]

    epilogue = epilogue._replace(out_format=FLOAT_NAMES[half])
    of_before = [of_down["a"]]
    if options.activation is not None:
        of_before = steps.gate_gradients(epilogue, before, of_down["a"], options.backend)
    del before, of_down
    of_x = None
    for own, b, name in zip(of_before, (call.b, call.b2), ("bias", "bias2"), strict=False):
        assert b is not None
        asked = ["a"] * ("x" in wanted) + ["bias"] * (name in wanted)
        side = backward.gemm(Call(plain, own, b, None, getattr(call, name), ends), own, asked)
        if name in wanted:
            found[name] = side["bias"]
        if "x" in wanted:
            of_x = side["a"] if of_x is None else of_x.add_(side["a"])
    if of_x is not None:
        ones = weights.new_ones(weights.shape)
        found["x"] = helper_kernels.combine(of_x.to(x.dtype), places, ones)
    return found


def _pick_of_each_row(places: torch.Tensor) -> torch.Tensor:
    """Inverts `places`. A row of no expert gets pick 0, and nothing is taken from such a row."""
    count = places.numel()
    picks = places.new_zeros(count + 1, dtype=torch.int64)
    # The place -1 goes to the extra entry.
    targets = places.flatten().long() % (count + 1)
    return picks.scatter_(0, targets, torch.arange(count, device=places.device))[:count]


def _as_operand(
    call: MoeCall, rows: torch.Tensor, scales: Sequence[torch.Tensor], half: torch.dtype
) -> Activations:
    """The rows as the forward pass gave them to a GEMM."""
    return helper_kernels.quantize_shared(rows, scales) if call.quantizes else rows.to(half)


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_zeros(tensor.shape)
