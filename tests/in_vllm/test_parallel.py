"""Two real ranks that hold different tokens and different experts."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hybrid_fp4 as fp4
from tests.in_vllm.engines import PROMPTS, assert_matches, uneven_export
from tests.in_vllm.layers import EXPERTS, HIDDEN, build_experts, config_of, fill_experts
from tests.in_vllm.servers import serving
from tests.support import served
from tests.support.checkpoints import tiny_tokenizer
from tests.support.helpers import relative_error

pytestmark = pytest.mark.full_only


def test_a_server_with_data_and_expert_parallelism(monkeypatch, tmp_path):
    # Otherwise each rank would want a NUMA node of its own.
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "1")
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "auto")
    monkeypatch.setenv("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")
    folder = uneven_export("modelopt")[0].save(tmp_path)
    tiny_tokenizer().save_pretrained(folder)
    flags = "--data-parallel-size", "2", "--enable-expert-parallel", "--api-server-count", "1"
    with serving(folder, *flags) as server, ThreadPoolExecutor() as pool:

        def ask(rank):
            return server.complete(PROMPTS[rank], **{"X-data-parallel-rank": str(rank)})

        # First one rank is idle, and then both have tokens.
        answers = [ask(1), *pool.map(ask, range(2))]
    control = fp4.load_model(folder)
    control.model.layers[1].mlp.experts.down_proj.global_scale[EXPERTS // 2 :] = 0
    assert_matches(answers, fp4.load_model(folder), control, 0.005)


def run_context_parallel_rank(rank, store):
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.forward_context import set_forward_context

    import tests.in_vllm.worker  # noqa: F401

    torch.manual_seed(0)
    stacks = served.random_stacks(EXPERTS, HIDDEN, 32)
    x, logits = torch.randn(2, 7, HIDDEN).bfloat16()[rank], torch.randn(2, 7, EXPERTS)[rank]
    engine = VllmConfig()
    parallel = engine.parallel_config
    parallel.enable_expert_parallel, parallel.prefill_context_parallel_size = True, 2
    with set_current_vllm_config(engine):
        distributed.init_distributed_environment(2, rank, store, rank, "gloo")
        distributed.initialize_model_parallel(prefill_context_model_parallel_size=2)
        options = {"params_dtype": x.dtype, "custom_routing_function": top_picks}
        runner = build_experts(config_of("modelopt"), 32, **options)
        assert fill_experts(runner, stacks).nvfp4.experts.num_experts == EXPERTS // 2
    with set_forward_context(None, engine, num_tokens=len(x)):
        y = runner(x, logits)
    weights, index = top_picks(x, logits, 3)
    assert relative_error(y, served.experts_result(x, index, weights, stacks)) < 0.01


def top_picks(hidden_states, gating_output, topk, **_):
    top, index = gating_output.topk(topk)
    return top.softmax(-1), index.int()


def test_a_layer_with_context_and_expert_parallelism(tmp_path):
    """Each rank has half of the prompt, whose tokens must meet the other rank's experts too."""
    torch.multiprocessing.spawn(run_context_parallel_rank, ((tmp_path / "store").as_uri(),), 2)
