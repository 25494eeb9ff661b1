"""Tensor parallelism, on two gloo processes. It has not run on several GPUs."""

import copy
import io

import pytest
import torch
from torch import distributed

import hybrid_fp4 as fp4
from hybrid_fp4.replace.readable import ReadableLinear
from tests.support.helpers import relative_error
from tests.support.layers import (
    EXPERTS,
    HIDDEN,
    decoded,
    random_experts,
    random_linear,
    random_mlp,
    unusual_experts,
)


def test_two_ranks_give_the_whole_layers_result(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)


def run_rank(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    # 304 features are 19 blocks: 160 and 144, each beginning or ending inside a scale atom.
    own = slice(0, 160) if rank == 0 else slice(160, 304)
    for activations in ("16bit", "fp4"):
        layer = random_linear(activations, "cpu", 304, 304, bias=True, input_scale=0.002)
        x = torch.randn(2, 3, 304)
        column, row = fp4.nn.shard(layer, "column"), fp4.nn.shard(layer, "row")
        assert torch.equal(decoded(column), decoded(layer)[own])
        assert torch.equal(decoded(row), decoded(layer)[:, own])
        assert row.weight.data.untyped_storage().nbytes() < layer.weight.data.nbytes
        torch.testing.assert_close(column(x), layer(x)[..., own])
        torch.testing.assert_close(copy.deepcopy(row)(x[..., own]), layer(x))

        mlp, x = random_mlp(activations, "cpu", 304, input_scale=0.004), torch.randn(5, HIDDEN)
        part = fp4.nn.shard(mlp)
        torch.testing.assert_close(part(x), mlp(x))
        torch.testing.assert_close(
            torch.compile(part, fullgraph=True, backend="aot_eager")(x), mlp(x)
        )

        check_experts(rank, activations)
        check_gradients(activations)

    joined = fp4.nn.Linear(fp4.quantize(torch.randn(304, 304), per_row=True), allow_fp8=True)
    assert torch.equal(decoded(fp4.nn.shard(joined, "column")), decoded(joined)[own])
    assert torch.equal(decoded(fp4.nn.shard(joined, "row")), decoded(joined)[:, own])
    assert fp4.nn.shard(joined, "row").allow_fp8

    readable = ReadableLinear(joined.weight, None, torch.float16)
    assert torch.equal(decoded(fp4.nn.shard(readable, "row")), decoded(joined)[:, own])

    with pytest.raises(TypeError, match="RowParallelLinear"):
        fp4.nn.shard(row, "row")
    with pytest.raises(ValueError, match="1 experts are too few"):
        fp4.nn.shard(random_experts("16bit", "cpu", 1))
    with pytest.raises(ValueError, match="too few"):
        fp4.nn.shard(random_linear("16bit", "cpu", k=16), "row")
    with pytest.raises(ValueError, match="style"):
        fp4.nn.shard(layer)
    distributed.destroy_process_group()


def check_gradients(activations):
    """Each rank gets the whole gradient of an input that all ranks share."""

    def assert_same_gradients(part, whole, inputs):
        seed = torch.randn(whole.shape)
        pairs = zip(*(torch.autograd.grad(y, inputs, seed) for y in (part, whole)), strict=True)
        assert all(relative_error(*pair) < 0.01 for pair in pairs)

    x, weights = torch.randn(9, HIDDEN, requires_grad=True), torch.rand(9, 3, requires_grad=True)
    mlp = random_mlp(activations, "cpu", 304, input_scale=0.004)
    part = fp4.nn.shard(mlp)
    assert_same_gradients(part(x), mlp(x), [x])
    if activations == "16bit":
        compiled = torch.compile(part, fullgraph=True, backend="aot_eager")
        assert_same_gradients(compiled(x), mlp(x), [x])
    torch.save(part.up_proj, file := io.BytesIO())
    column = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_gradients(part.down_proj(column(x)), mlp.down_proj(mlp.up_proj(x)), [x])
    experts, index = random_experts(activations, "cpu"), torch.randint(EXPERTS, (9, 3))
    results = (layer(x, index, weights) for layer in (fp4.nn.shard(experts), experts))
    assert_same_gradients(*results, [x, weights])


def check_experts(rank, activations):
    scales = [torch.linspace(0.001, 0.004, EXPERTS)] * 3
    inputs = torch.randn(9, HIDDEN), torch.randint(-1, EXPERTS + 1, (9, 3)), torch.rand(9, 3)
    for whole in (
        random_experts(activations, "cpu", input_scales=scales),
        unusual_experts(activations, "cpu"),
        unusual_experts(activations, "cpu", gated=False),
    ):
        part = copy.deepcopy(fp4.nn.shard(whole))
        torch.testing.assert_close(part(*inputs), whole(*inputs))
        kept = [key for key in part.state_dict() if key.endswith("up_proj.weight")]
        assert kept == [f"{e}.up_proj.weight" for e in ([0, 1, 2], [3, 4])[rank]]
        assert all(torch.equal(part.state_dict()[key], whole.state_dict()[key]) for key in kept)
    if activations == "fp4":
        compiled = torch.compile(part, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(*inputs), whole(*inputs))
