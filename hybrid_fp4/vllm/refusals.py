"""The settings of an engine that our layers cannot honour. All are refused as a model is built."""

from typing import Any, NoReturn

from vllm import envs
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


def check_engine(engine: Any) -> None:
    """Checks a `VllmConfig`."""
    offload = engine.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        _refuse("cannot offload weights to the CPU")
    if envs.VLLM_BATCH_INVARIANT:
        _refuse("cannot honour VLLM_BATCH_INVARIANT: its order of summation depends on the batch")
    if (load_format := engine.load_config.load_format) in _REPACKED_FORMATS:
        _refuse(f"cannot use --load-format {load_format}; load the checkpoint itself")
    if engine.weight_transfer_config is not None:
        _refuse("takes no --weight-transfer-config")
    kernels = engine.kernel_config
    # This is no error, since the FP8 layers of a mixed checkpoint do follow the flag.
    if kernels.linear_backend != "auto" or kernels.linear_backend_per_quant:
        _logger.warning_once("--linear-backend does not apply to the FP4 layers that %s runs", NAME)


def check_experts(name: str, moe: Any) -> None:
    """Checks the `FusedMoEConfig` of the layer `name`."""
    if moe.moe_backend != "auto":
        _refuse(f"runs {name} on its own kernels, so leave out --moe-backend {moe.moe_backend}")
    if moe.is_lora_enabled:
        _refuse(f"cannot run LoRA on a model with experts, such as {name}")
    parallel = moe.moe_parallel_config
    if parallel.use_all2all_kernels:
        if parallel.pcp_size > 1:
            _refuse("cannot combine prefill context parallelism with expert parallelism")
        if parallel.all2all_backend != "allgather_reducescatter":
            _refuse(
                f"cannot use --all2all-backend {parallel.all2all_backend}; "
                "use allgather_reducescatter"
            )


def _refuse(reason: str) -> NoReturn:
    raise UnsupportedError(f"--quantization {NAME} {reason}")
