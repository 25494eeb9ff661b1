"""What is refused while vLLM builds a model, before any request can depend on it."""

from unittest import mock

import pytest
import torch
from vllm.config import LoRAConfig, WeightTransferConfig
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts, all2all_utils
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

import hybrid_fp4 as fp4
from hybrid_fp4.vllm import refusals, whole_model
from tests.in_vllm.layers import HIDDEN, build_experts, config_of, on_rank

pytestmark = pytest.mark.usefixtures("process_group")


def refused(words):
    return pytest.raises(fp4.UnsupportedError, match=words)


def build_linear():
    return linear.ReplicatedLinear(HIDDEN, 8, quant_config=config_of("modelopt"))


def test_sizes_and_options():
    config = config_of("modelopt")
    with on_rank(), pytest.raises(fp4.UnsupportedError, match="input size of o_proj is 24"):
        linear.RowParallelLinear(24, 8, quant_config=config, prefix="o_proj")
    with on_rank(0, 2), pytest.raises(fp4.UnsupportedError, match="enable-expert-parallel"):
        build_experts(config, 48, has_bias=True)
    with on_rank() as engine, pytest.raises(fp4.UnsupportedError, match="cannot offload"):
        engine.offload_config.uva.cpu_offload_gb = 1
        build_experts(config, 32)
    with pytest.raises(fp4.UnsupportedError, match="swap_weight_nibbles"):
        config_of("modelopt", swap_weight_nibbles=True)
    with on_rank() as engine, pytest.raises(NotImplementedError, match="EPLB"):
        engine.parallel_config.enable_eplb = True
        build_experts(config, 32, enable_eplb=True)
    config.online_quantization_config = object()
    with on_rank(), pytest.raises(fp4.UnsupportedError, match="no --quantization-config"):
        config.get_quant_method(linear.ReplicatedLinear(HIDDEN, 8), "o_proj")


def test_batch_invariance(monkeypatch):
    with on_rank(), refused("VLLM_BATCH_INVARIANT"):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        build_linear()


def test_a_models_own_decode_kernels():
    with on_rank() as engine, refused("leave out --monokernel"):
        engine.kernel_config.monokernel = True
        build_linear()


def test_a_load_format_of_repacked_tensors():
    with on_rank() as engine, refused("--load-format sharded_state"):
        engine.load_config.load_format = "sharded_state"
        build_linear()


@pytest.mark.parametrize("backend", ["sparse_nccl", "sparse_disk", "sharded_rdt", "nccl_m2n"])
def test_weight_transfers_that_write_into_parameters(backend):
    with on_rank() as engine, refused(f"the {backend} back end"):
        engine.weight_transfer_config = WeightTransferConfig(backend=backend)
        build_linear()


def test_direct_reloading(monkeypatch):
    with on_rank(), refused("VLLM_RELOAD_MODE=direct"):
        monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
        build_linear()


def test_flags_that_choose_other_kernels(monkeypatch):
    monkeypatch.setattr(refusals, "_logger", logger := mock.Mock())
    with on_rank() as engine:
        build_linear()
        assert not logger.warning_once.called
        engine.kernel_config.linear_backend = engine.kernel_config.moe_backend = "marlin"
        with refused("leave out --moe-backend marlin"):
            build_experts(config_of("modelopt"), 32)
    assert "--linear-backend does not apply" in logger.warning_once.call_args.args[0]


@pytest.mark.parametrize(
    "backend",
    ["deepep_low_latency", "deepep_v2", "nixl_ep", "mooncake_ep", "moonep", "alltoall_batched"],
)
def test_all_to_all_back_ends_with_other_layouts(backend):
    with on_rank(0, 2, True) as engine, refused(f"cannot use --all2all-backend {backend}"):
        engine.parallel_config.all2all_backend = backend
        build_experts(config_of("modelopt"), 32, dp_size=2)


@pytest.mark.parametrize("backend", ["deepep_high_throughput", "deepep_low_latency"])
def test_an_exchange_without_expert_parallelism(backend):
    with on_rank() as engine, refused(f"needs --enable-expert-parallel with .* {backend}"):
        engine.parallel_config.all2all_backend = backend
        build_experts(config_of("modelopt"), 32, dp_size=2)


def test_types_and_sizes_that_deepep_cannot_send(monkeypatch):
    # DeepEP is not installed, so vLLM's rule for it cannot be imported.
    monkeypatch.setattr(all2all_utils, "maybe_roundup_layer_hidden_size", lambda *_: 256)
    for dtype, words in ((torch.float16, "--dtype bfloat16"), (torch.bfloat16, "from 64 to 256")):
        with on_rank(0, 2, True) as engine, refused(words):
            engine.parallel_config.all2all_backend = "deepep_high_throughput"
            build_experts(config_of("modelopt"), 32, dp_size=2, params_dtype=dtype)


def test_overlapped_batches():
    with on_rank() as engine, refused("--enable-dbo"):
        engine.parallel_config.enable_dbo = True
        build_experts(config_of("modelopt"), 32)


def test_lora_on_experts_that_ranks_split_inside_a_block():
    with on_rank(0, 2) as engine, refused("has LoRA, so .* multiple of 16, got 24"):
        engine.lora_config = LoRAConfig()
        build_experts(config_of("modelopt"), 48)


def test_gpt_oss_in_the_nvfp4_of_compressed_tensors():
    with on_rank(), refused("uses swigluoai"):
        build_experts(config_of("compressed-tensors"), 32, activation="swigluoai", has_bias=True)


def test_experts_trained_for_another_format_of_inputs():
    with on_rank(), refused("was trained for inputs in"):
        build_experts(config_of("modelopt"), 32, qat_activation_key=kMxfp8Dynamic)


def test_weight_transfer_with_a_loader_that_a_layerwise_reload_cannot_use():
    """Inkling 2 has such a loader."""
    with on_rank() as engine, refused("loader of 1.weight does not work in a layerwise reload"):
        engine.weight_transfer_config = WeightTransferConfig(backend="ipc")
        model = torch.nn.Sequential(build_linear(), torch.nn.RMSNorm(8))
        model[1].weight.weight_loader = lambda target, source: target.data.copy_(source)
        whole_model.prepare(model, engine)


class ChoosesItsOwnMethod(RoutedExperts):
    """As the experts of Muse Spark and Nemotron Shortcut do, which need a GPU."""

    def _get_quant_method(self, prefix, quant_config, moe_config):
        with skip_checkpoint_backend_selection():
            return modelopt.ModelOptNvFp4FusedMoE(quant_config, moe_config)


def test_experts_that_would_not_reach_our_kernels():
    with on_rank() as engine, refused("routed_experts by its own ChoosesItsOwnMethod"):
        experts = build_experts(config_of("modelopt"), 32, routed_experts_cls=ChoosesItsOwnMethod)
        whole_model.prepare(torch.nn.Sequential(build_linear(), experts), engine)
