"""`warmup`."""

import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator

import torch
from tqdm import tqdm

from hybrid_fp4.api import moe
from hybrid_fp4.core.errors import describe, require_bool
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.problem import MAX_ROWS, MoeProblem, Problem
from hybrid_fp4.core.target import OLDEST_CAPABILITY, target_of
from hybrid_fp4.dispatch import helper_kernels, precompile, registry, runners, tuning
from hybrid_fp4.dispatch.moe import MoePlan
from hybrid_fp4.nn import Experts, GatedMLP, Linear
from hybrid_fp4.nn.inputs import as_autocast_asks

Layer = Linear | GatedMLP | Experts

_MOST_PICKS = 16
_CANDIDATES = 4


def warmup(
    module: torch.nn.Module,
    max_tokens: int,
    tune: bool = False,
    *,
    dtype: torch.dtype | None = None,
    top_k: int | None = None,
) -> None:
    """Compile all that a module's layers need, so that no later call stalls.

    Each layer is called once, so all ranks of a sharded module must call this.

    Args:
        module: A module that holds layers of `hybrid_fp4.nn`, already on its GPU.
        max_tokens: The most tokens that a call will have.
        tune: First time both back ends on this GPU, and store the winners in the user's table.
        dtype: The type of the layers' inputs. By default that of the module's other parameters,
            or both 16-bit types if it has none.
        top_k: The experts that a token picks. By default what `module.config` says, or up to 16.

    Example:
        >>> layer = fp4.nn.Linear(fp4.quantize(torch.randn(32, 64)))
        >>> fp4.warmup(layer, max_tokens=8, dtype=torch.bfloat16)
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {describe(module)}")
    if top_k is None:
        top_k = _picks_in(getattr(module, "config", None))
    for name, count in (("max_tokens", max_tokens), ("top_k", top_k)):
        if isinstance(count, bool) or not isinstance(count, int):
            raise TypeError(f"{name} must be an int, got {describe(count)}")
        if not 0 < count <= MAX_ROWS:
            raise ValueError(f"{name} must be from 1 to {MAX_ROWS}, got {count}")
    require_bool("tune", tune)
    if dtype not in (None, *FLOAT_NAMES):
        raise TypeError(f"dtype must be None or one of {tuple(FLOAT_NAMES)}, got {dtype!r}")
    layers = list(_layers_in(module))
    if not layers:
        raise ValueError("module must hold a layer of hybrid_fp4.nn: quantize or load it first")

    most_rows: dict[torch.device, dict[Problem, int]] = defaultdict(dict)
    moe_layers: dict[torch.device, set[MoeProblem]] = defaultdict(set)
    for layer, input_dtype in itertools.product(
        layers, [dtype] if dtype else _dtypes(module, layers)
    ):
        for problem, device in _problems_of(layer, input_dtype, top_k):
            picks = top_k if problem.form == "experts" else 1
            most_rows[device][problem] = min(max_tokens * picks, MAX_ROWS)
        if isinstance(layer, Experts):
            x = _one_token(layer, input_dtype)
            moe_layers[x.device].add(_pose(layer, x, top_k))
    for device, problems in most_rows.items():
        if target_of(device).capability >= OLDEST_CAPABILITY:
            with torch.cuda.device(device):
                if tune:
                    _tune(problems, device)
                precompile.prepare(problems, device)
                for moe_layer in moe_layers[device]:
                    precompile.prepare_gemvs(moe_layer, max_tokens, device)


def _picks_in(config: object) -> int:
    """Hunyuan gives a number for each layer."""
    picks = getattr(getattr(config, "text_config", config), "num_experts_per_tok", None)
    return (max(picks) if isinstance(picks, list) else picks) or _MOST_PICKS


def _layers_in(module: torch.nn.Module) -> Iterator[Layer]:
    """Leaves out a layer's own sublayers, which it may never call separately."""
    if isinstance(module, Layer):
        yield module
    else:
        for child in module.children():
            yield from _layers_in(child)


def _dtypes(module: torch.nn.Module, layers: list[Layer]) -> list[torch.dtype]:
    biases = {parameter for layer in layers for parameter in layer.parameters()}
    sizes: Counter[torch.dtype] = Counter()
    for parameter in module.parameters():
        if parameter not in biases and parameter.dtype in FLOAT_NAMES:
            sizes[parameter.dtype] += parameter.numel()
    return [sizes.most_common()[0][0]] if sizes else [torch.bfloat16, torch.float16]


@torch.no_grad()
def _problems_of(
    layer: Layer, dtype: torch.dtype, top_k: int
) -> list[tuple[Problem, torch.device]]:
    """Calls the layer on one token. Its GEMMs are only noted, but the helper kernels do run."""
    x = _one_token(layer, dtype)
    with runners.noting_problems() as noted:
        if isinstance(layer, Experts):
            problems = _warm_routing(layer, x, top_k).gemms
        else:
            layer.forward(x)
            problems = [problem for problem, _ in noted]
            # No GEMM quantizes its output in a call that is compiled, or needs a gradient.
            problems += [problem.unquantized() for problem in problems if problem.quantizes_out]
            if any(problem.a_format == "fp4" and not problem.a_row_scales for problem in problems):
                # A compiled call passes one global scale, which takes another quantizer binary.
                helper_kernels.quantize(as_autocast_asks(x), x.new_ones((), dtype=torch.float32))
    return [(problem, x.device) for problem in problems if all(problem.shapes[0])]


def _one_token(layer: Layer, dtype: torch.dtype) -> torch.Tensor:
    codes = next(part for name, part in layer.named_buffers() if name.endswith("codes"))
    return torch.zeros(1, 2 * codes.shape[-1], dtype=dtype, device=codes.device)


def _pose(layer: Experts, x: torch.Tensor, top_k: int) -> MoeProblem:
    index = x.new_zeros(1, 1, dtype=torch.int32)
    return moe.pose(layer.as_call(as_autocast_asks(x), index, index.float()), top_k)


def _warm_routing(layer: Experts, x: torch.Tensor, top_k: int) -> MoePlan:
    """Routes with each type of index and of weight, and by both ways to sort the picks."""
    for index_type, weight_type in ((torch.int64, x.dtype), (torch.int32, torch.float32)):
        index = x.new_zeros(1, 1, dtype=index_type)
        layer.forward(x, index, index.to(weight_type))
        _, ends, places = helper_kernels.spread(x, index, layer.num_experts)
        helper_kernels.sort_picks(index, ends.new_empty(layer.num_experts + 1), places)
    # Where the router's weights multiply the inputs, each pick travels as a token of its own.
    plan = MoePlan.gathering(_pose(layer, x, 1 if layer.weights_on_input else top_k))
    has_input_scale = plan.down.a_format == "fp4" and not plan.down.a_row_scales
    return plan._replace(gate_up=plan.gate_up._replace(quantizes_out=has_input_scale))


def _tune(most_rows: dict[Problem, int], device: torch.device) -> None:
    """Leaves alone what the user's table holds already."""
    from hybrid_fp4.bench import suites, tuner

    target = target_of(device)
    path = tuning.user_table_path(target.name)
    known = tuning.read_table_to_extend(path)
    sized = (
        problem.with_m(m).ungathered().unquantized()
        for problem, limit in most_rows.items()
        for m in _timed_rows(limit)
    )
    shortlists = {
        problem: tuner.shortlist(problem, target, _CANDIDATES, registry.GPU_BACKENDS)
        for key, problem in {tuning.key_of(posed): posed for posed in sized}.items()
        if key not in known
    }
    shortlists = tuner.keep_usable(shortlists, target, device, path)
    for problem, kernels in tqdm(shortlists.items(), "tuning", leave=False, disable=None):
        try:
            times = tuner.time_kernels(suites.Job("warmup", problem), kernels, target, device)
        except torch.OutOfMemoryError:
            warnings.warn(f"hybrid_fp4 has too little GPU memory to tune {problem}", stacklevel=3)
            continue
        tuning.update_table(path, target.name, {tuning.key_of(problem): tuner.table_entry(times)})
        runners.forget()


def _timed_rows(limit: int) -> list[int]:
    """Powers of two, and from 16 the points halfway between them, which is where tiles end."""
    powers = [1 << bit for bit in range(limit.bit_length())]
    halfway = [power * 3 // 2 for power in powers if power >= 16]
    return sorted({min(m, limit) for m in (*powers, *halfway, limit)})
