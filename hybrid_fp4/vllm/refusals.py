"""The settings of an engine that our layers cannot honour. All are refused as a model is built."""

from typing import Any, NoReturn

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.vllm.options import NAME

# vLLM prints only the messages of loggers that are named after it.
_logger = init_logger(f"vllm.{NAME}")

# These fill a model with tensors that another engine has already repacked for its own kernels.
_REPACKED_FORMATS = (
    "ipc_cache",
    "model_share",
    "modelexpress",
    "runai_streamer_sharded",
    "sharded_state",
    "tensorizer",
)
# These send a checkpoint's tensors whole. The others write into parameters, which we have freed.
_WHOLE_TRANSFERS = ("inproc", "ipc", "nccl")
_ALL_GATHER = "allgather_reducescatter"
# These too deliver one row for each token, with its picks. The others group rows by expert, move
# experts between ranks, or are for other GPUs.
_ROW_EXCHANGES = (
    "deepep_high_throughput",
    "flashinfer_all2allv",
    "flashinfer_nvlink_one_sided",
    "flashinfer_nvlink_two_sided",
)


def check_engine(engine: Any) -> None:
    """Checks a `VllmConfig`."""
    offload = engine.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        _refuse("cannot offload weights to the CPU")
    if envs.VLLM_BATCH_INVARIANT:
        _refuse("cannot honour VLLM_BATCH_INVARIANT: its order of summation depends on the batch")
    if (load_format := engine.load_config.load_format) in _REPACKED_FORMATS:
        _refuse(f"cannot use --load-format {load_format}; load the checkpoint itself")
    if envs.VLLM_RELOAD_MODE == "direct":
        _refuse("reloads weights layerwise, so unset VLLM_RELOAD_MODE=direct")
    if (transfer := engine.weight_transfer_config) and transfer.backend not in _WHOLE_TRANSFERS:
        _refuse(
            f"cannot use the {transfer.backend} back end of --weight-transfer-config; use one of "
            f"{', '.join(_WHOLE_TRANSFERS)}"
        )
    kernels = engine.kernel_config
    if kernels.monokernel:
        _refuse(
            "would be bypassed by a model's own decode kernels; leave out --monokernel and "
            "decode_backend=latency_specialized"
        )
    # This is no error, since the FP8 layers of a mixed checkpoint do follow the flag.
    if kernels.linear_backend != "auto" or kernels.linear_backend_per_quant:
        _logger.warning_once("--linear-backend does not apply to the FP4 layers that %s runs", NAME)


def check_experts(name: str, moe: Any) -> None:
    """Checks the `FusedMoEConfig` of the layer `name`."""
    if moe.moe_backend != "auto":
        _refuse(f"runs {name} on its own kernels, so leave out --moe-backend {moe.moe_backend}")
    if get_current_vllm_config().parallel_config.use_ubatching:
        _refuse(f"cannot overlap two batches in {name}; leave out --enable-dbo and --ubatch-size")
    parallel = moe.moe_parallel_config
    backend = parallel.all2all_backend
    if parallel.dp_size > 1 and not parallel.use_ep and backend != _ALL_GATHER:
        # vLLM would ask this back end to gather all tokens, and fail in the first forward.
        _refuse(f"needs --enable-expert-parallel with --all2all-backend {backend}")
    if parallel.use_all2all_kernels and backend != _ALL_GATHER:
        if backend not in _ROW_EXCHANGES:
            _refuse(
                f"cannot use --all2all-backend {backend}, which has its own layout of tokens or "
                f"experts; use {_ALL_GATHER} or one of {', '.join(_ROW_EXCHANGES)}"
            )
        if moe.in_dtype != torch.bfloat16:
            _refuse(f"needs --dtype bfloat16 with --all2all-backend {backend}")


def _refuse(reason: str) -> NoReturn:
    raise UnsupportedError(f"--quantization {NAME} {reason}")
