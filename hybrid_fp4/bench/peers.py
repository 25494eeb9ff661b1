"""The other libraries. Where one has several ways to run a problem, each is a contender.

Dequantization is free for them: cuBLAS gets both operands as 16-bit floats, and humming and
Marlin the activations. A dual GEMM is one GEMM on joined weights, then one fused SiLU-multiply.
"""

import copy
import functools
import importlib.util
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hybrid_fp4.bench.workload import Call, Contender, Workload
from hybrid_fp4.core.formats import BLOCK, E4M3_MAX, FLOAT_DTYPES
from hybrid_fp4.core.scale_layout import from_blocked
from hybrid_fp4.core.target import target_of
from hybrid_fp4.core.tensor import NVFP4Tensor, matrix_of

Maker = Callable[[Workload], Contender]


def torch_peers(workload: Workload) -> Iterator[tuple[str, Maker]]:
    """torch's own GEMMs, which use all that the card has."""
    problem = workload.problem
    yield "cuBLAS", _cublas_batched if problem.form == "dense" else _cublas_one_by_one
    if problem.form != "dense" and _has_one_weight_shape(workload):
        yield "cuBLAS", _grouped_mm
    has_fp4_cores = target_of(workload.groups[0].b.device).has_fp4_cores
    if has_fp4_cores and problem.a_format == "fp4" and problem.form != "experts":
        yield "_scaled_mm", _scaled_mm


def weight_only_peers(workload: Workload) -> Iterator[tuple[str, Maker]]:
    """The installed libraries that multiply 16-bit activations by NVFP4 weights."""
    several = len(workload.rows) > 1
    if _has_one_weight_shape(workload) and importlib.util.find_spec("humming"):
        for gemm_type in ("grouped_contiguous", "indexed") if several else ("dense",):
            yield "humming", functools.partial(_humming, gemm_type=gemm_type)
    if not several and importlib.util.find_spec("vllm"):
        yield "Marlin", _marlin


def _has_one_weight_shape(workload: Workload) -> bool:
    return len({shape[1:] for shape in workload.problem.shapes}) == 1


def _cublas_batched(workload: Workload) -> Contender:
    dtype = FLOAT_DTYPES[workload.problem.epilogue.out_format]
    a, b = _dequantized(workload.groups[0].a, dtype), _joined_dequantized(workload, dtype)
    weights = torch.stack(b) if len(b) > 1 else b[0]

    def fresh_call() -> Call:
        own_a, own_b = a.clone(), weights.clone()
        return lambda: [_gated(workload, own_a @ own_b.mT)]

    return Contender(fresh_call, workload.input_bytes(2, 2))


def cublas_in_fp8(workload: Workload) -> Contender:
    """One matrix of a model that is stored in e4m3, with its input quantized beforehand."""
    (b,) = _joined_dequantized(workload, torch.float32)
    a = _dequantized(workload.groups[0].a, torch.float32)
    a_scale, b_scale = (x.abs().amax() / E4M3_MAX for x in (a, b))
    a, b = (a / a_scale).to(torch.float8_e4m3fn), (b / b_scale).to(torch.float8_e4m3fn)
    options: dict[str, Any] = {"out_dtype": workload.groups[0].out.dtype, "use_fast_accum": True}

    def fresh_call() -> Call:
        operands = a.clone(), b.clone().T, a_scale, b_scale
        return lambda: [_gated(workload, torch._scaled_mm(*operands, **options))]

    return Contender(fresh_call, workload.input_bytes(1, 1))


def _cublas_one_by_one(workload: Workload) -> Contender:
    """The host is told the group sizes, and skips empty groups."""
    dtype = FLOAT_DTYPES[workload.problem.epilogue.out_format]
    all_a = [_dequantized(group.a, dtype) for group in workload.groups]
    all_b = _joined_dequantized(workload, dtype)
    if workload.problem.form == "experts":
        all_a = list(all_a[0].split(workload.rows))

    def fresh_call() -> Call:
        if workload.problem.form == "experts":
            results = [all_a[0].new_empty(sum(workload.rows), len(all_b[0]))]
            outs = list(results[0].split(workload.rows))
        else:
            results = outs = [torch.empty_like(group.out) for group in workload.groups]
        parts = zip(all_a, all_b, outs, strict=True)
        work = [(a.clone(), b.clone().T, out) for a, b, out in parts if len(a)]

        def call() -> list[torch.Tensor]:
            for a, b, out in work:
                torch.mm(a, b, out=out)
            return [_gated(workload, result) for result in results]

        return call

    return Contender(fresh_call, workload.input_bytes(2, 2))


def _grouped_mm(workload: Workload) -> Contender:
    """torch's one-launch kernel, which is for bf16."""
    a = _all_rows(workload, torch.bfloat16)
    b = torch.stack(_joined_dequantized(workload, torch.bfloat16))
    ends = torch.tensor(workload.rows, device=a.device).cumsum(0).int()

    def fresh_call() -> Call:
        own_a, own_b = a.clone(), b.clone().mT
        return lambda: [_gated(workload, torch._grouped_mm(own_a, own_b, offs=ends))]

    return Contender(fresh_call, workload.input_bytes(2, 2))


def _humming(workload: Workload, gemm_type: str) -> Contender:
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    a = _all_rows(workload, FLOAT_DTYPES[workload.problem.epilogue.out_format])
    layer = _humming_layer(workload, a.dtype)
    config = get_heuristics_config(layer.humming_config, shape_m=len(a), gemm_type=gemm_type)
    options: dict[str, Any] = {
        "weight_scale_2": layer.weight_scale_2,
        "locks": layer.locks,
        "compute_config": json.dumps({"gemm_type": gemm_type}),
        "tuning_config": json.dumps(config),
    }
    starts = [0, *itertools.accumulate(workload.rows)]
    if gemm_type == "grouped_contiguous":
        options["expert_layout"] = torch.tensor(starts, device=a.device)
    elif gemm_type == "indexed":
        block = config["block_shape"][0]
        rows, experts = [], []
        for expert, (begin, end) in enumerate(itertools.pairwise(starts)):
            padded = [*range(begin, end), *[len(a)] * ((begin - end) % block)]
            rows += padded
            experts += [expert] * (len(padded) // block)
        routing = {"sorted_ids": rows, "expert_ids": experts, "num_tokens_padded": len(rows)}
        for name, values in routing.items():
            options[name] = torch.tensor(values, dtype=torch.int32, device=a.device)

    def fresh_call() -> Call:
        inputs = a.clone(), layer.weight.clone(), layer.weight_scale.clone()
        return lambda: [_gated(workload, humming_forward(layer.humming_config, *inputs, **options))]

    return Contender(fresh_call, workload.input_bytes(per_activation=2))


def _humming_layer(workload: Workload, dtype: torch.dtype) -> Any:
    from humming.layer import HummingLayer

    matrices = [_joined_rowmajor(parts) for parts in _weight_matrices(workload)]
    data, scales = (torch.stack(tensors) for tensors in zip(*matrices, strict=True))
    layer = HummingLayer(
        shape_n=data.shape[1],
        shape_k=data.shape[2] * 2,
        torch_dtype=dtype,
        num_experts=len(matrices) if len(matrices) > 1 else None,
        weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
    ).to(data.device)
    layer.load_from_tensors(
        {
            "weight": data.squeeze(0),
            "weight_scale": scales.squeeze(0),
            "weight_scale_2": torch.ones_like(layer.weight_scale_2),
        }
    )
    layer.transform()
    return layer


def _marlin(workload: Workload) -> Contender:
    """vLLM's build of it, called as vLLM's NVFP4 layer does."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    a = _all_rows(workload, FLOAT_DTYPES[workload.problem.epilogue.out_format])
    data, scales = _joined_rowmajor(_weight_matrices(workload)[0])
    n, k = len(data), a.shape[1]
    layer: Any = torch.nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition = n, k
    layer.params_dtype = a.dtype
    layer.weight, layer.weight_scale, layer.weight_global_scale = (
        torch.nn.Parameter(tensor, requires_grad=False)
        for tensor in (data, scales, torch.ones(1, device=a.device))
    )
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    # Without it, each call would clear a new one.
    workspace = marlin_utils.marlin_make_workspace_new(a.device, max_blocks_per_sm=4)
    shared = layer.weight_global_scale, workspace, n, k

    def fresh_call() -> Call:
        own = a.clone(), layer.weight.clone(), layer.weight_scale.clone()
        return lambda: [_gated(workload, marlin_utils_fp4.apply_fp4_marlin_linear(*own, *shared))]

    return Contender(fresh_call, workload.input_bytes(per_activation=2))


def _scaled_mm(workload: Workload) -> Contender:
    dtype = FLOAT_DTYPES[workload.problem.epilogue.out_format]
    count = workload.problem.count
    all_a = [
        matrix_of(group.a, index)
        for group in workload.groups
        if isinstance(group.a, NVFP4Tensor)
        for index in range(count)
    ]
    all_b = [
        NVFP4Tensor.from_rowmajor(*_joined_rowmajor(parts)) for parts in _weight_matrices(workload)
    ]
    pairs = list(zip(all_a, all_b, strict=True))

    def multiply(a: NVFP4Tensor, b: NVFP4Tensor) -> torch.Tensor:
        a_codes, b_codes = (x.data.view(torch.float4_e2m1fn_x2) for x in (a, b))
        return torch._scaled_mm(a_codes, b_codes.T, a.scales, b.scales, out_dtype=dtype)

    def fresh_call() -> Call:
        own = copy.deepcopy(pairs)
        return lambda: [_gated(workload, multiply(a, b)) for a, b in own]

    return Contender(fresh_call, workload.input_bytes())


def _weight_matrices(workload: Workload) -> list[list[NVFP4Tensor]]:
    """Each weight matrix, with its up matrix beside it in a dual GEMM."""
    return [
        [matrix_of(b, index) for b in (group.b, group.b2) if b is not None]
        for group in workload.groups
        for index in range(workload.problem.count)
    ]


def _joined_rowmajor(parts: list[NVFP4Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the block scales, as a checkpoint holds them."""
    n, k = parts[0].shape
    scales = [from_blocked(b.scales, n, k // BLOCK) for b in parts]
    return torch.cat([b.data for b in parts]), torch.cat(scales)


def _joined_dequantized(workload: Workload, dtype: torch.dtype) -> list[torch.Tensor]:
    return [torch.cat([b.dequantize(dtype) for b in parts]) for parts in _weight_matrices(workload)]


def _dequantized(a: NVFP4Tensor | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return a.dequantize(dtype) if isinstance(a, NVFP4Tensor) else a.to(dtype)


def _all_rows(workload: Workload, dtype: torch.dtype) -> torch.Tensor:
    return torch.cat([_dequantized(group.a, dtype).flatten(0, -2) for group in workload.groups])


def _gated(workload: Workload, joined: torch.Tensor) -> torch.Tensor:
    if not workload.problem.dual:
        return joined
    from hybrid_fp4.bench.gate import silu_multiply

    return silu_multiply(joined)
