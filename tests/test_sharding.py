"""Tensor parallelism, on two gloo processes. It has not run on several GPUs."""

import copy

import pytest
import torch
from torch import distributed

import hybrid_fp4 as fp4
from tests.layers import HIDDEN, decoded, random_linear, random_mlp


def test_two_ranks_give_the_whole_layers_result(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)


def run_rank(rank, store):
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

    with pytest.raises(ValueError, match="too few"):
        fp4.nn.shard(random_linear("16bit", "cpu", k=16), "row")
    with pytest.raises(ValueError, match="style"):
        fp4.nn.shard(layer)
    distributed.destroy_process_group()
