"""Random matrices as a checkpoint stores them, and what a served layer should compute."""

import copy

import torch

import hybrid_fp4 as fp4
from hybrid_fp4.api import bound_gemm, eager
from hybrid_fp4.checkpoint.quant_config import read_scheme
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.dispatch import runners
from hybrid_fp4.nn.state_dict import modelopt
from hybrid_fp4.vllm.building import Builder
from hybrid_fp4.vllm.options import Options
from tests.support.layers import as_seen, random_weight

INPUT_SCALE = 0.004
MODELOPT = read_scheme({"quant_algo": "NVFP4"})


def as_stored(weight, scheme, input_scale=INPUT_SCALE):
    """By `stored.PARTS`."""
    matrix = copy.deepcopy(fp4.nn.Linear(weight, input_scale=input_scale).state_dict())
    scalars = (modelopt.GLOBAL_SCALE, modelopt.INPUT_SCALE) if scheme.divides else ()
    return {part: 1 / value if part in scalars else value for part, value in matrix.items()}


def builder(activations="16bit", scheme=MODELOPT, weight_only=False, allow_fp8=False):
    own = scheme.for_layer(["the.layer"], weight_only)
    return Builder("the.layer", own, Options(activations, allow_fp8))


def merged(parts, scheme=MODELOPT, device="cpu", input_scale=INPUT_SCALE):
    """As vLLM's loader leaves them. The last part has the largest input scale."""
    scales = [input_scale / 2] * (len(parts) - 1) + [input_scale]
    each = list(map(as_stored, parts, [scheme] * len(parts), scales))
    return {
        part: (torch.cat if tensor.ndim else torch.stack)([matrix[part] for matrix in each]).to(
            device
        )
        for part, tensor in each[0].items()
    }


def random_parts(widths, k):
    """Their global scales are far apart."""
    return [random_weight(width, k, gain=3.0**index) for index, width in enumerate(widths)]


def random_stacks(count, hidden, inner, gated=True):
    """A list of matrices for each of gate, up and down, every one with its own global scale."""
    sizes = [(inner, hidden, 2.0)] * gated + [(inner, hidden, 0.5), (hidden, inner, 1.0)]
    return [
        [random_weight(n, k, gain=gain * (1 + index / count)) for index in range(count)]
        for n, k, gain in sizes
    ]


def values(matrices):
    return torch.stack([matrix.dequantize(torch.float64) for matrix in matrices])


def linear_result(x, parts, mode="16bit", input_scale=INPUT_SCALE):
    weight = torch.cat([part.dequantize(torch.float64) for part in parts])
    return as_seen(x.cpu(), mode, input_scale) @ weight.T


def experts_result(
    x, index, weights, stacks, activation="silu", biases=(0, 0, 0), mode="16bit", on_input=False
):
    """In float64, but for the rounding of the hidden rows. An index of -1 adds nothing."""
    x, index, weights = x.cpu(), index.cpu().long(), weights.cpu() * (index.cpu() >= 0)
    picks = (x[:, None] * (weights[..., None] if on_input else 1)).to(x.dtype)

    def project(rows, which):
        rows = rows.expand(*index.shape, -1)
        seen = as_seen(rows.flatten(0, 1), mode, INPUT_SCALE).view(rows.shape)
        bias = biases[which][index] if torch.is_tensor(biases[which]) else 0
        return torch.einsum("tpk,tpnk->tpn", seen, values(stacks[which])[index]) + bias

    epilogue = Epilogue.of(len(stacks) == 3, activation)
    hidden = epilogue.activate(project(picks, -len(stacks)))
    if epilogue.gated:
        hidden = hidden * epilogue.up_factor(project(picks, -2))
    outputs = project(hidden.to(x.dtype), -1)
    return (outputs * ((index >= 0) if on_input else weights)[..., None]).sum(1)


def watch_gemms(monkeypatch, note):
    """Calls `note` with the problem of each GEMM that is launched."""

    def runner_for(problem, *others):
        note(problem)
        return runners.runner_for(problem, *others)

    for module in (eager, bound_gemm):
        monkeypatch.setattr(module, "runner_for", runner_for)


def watch(monkeypatch, module, name, note):
    """Calls `note` with the name, whenever that function has given a result."""
    function = getattr(module, name)

    def noting(*arguments):
        if (result := function(*arguments)) is not None:
            note(name)
        return result

    monkeypatch.setattr(module, name, noting)
