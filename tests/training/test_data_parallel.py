"""LoRA under `DistributedDataParallel`, on two gloo processes. It has not run on several GPUs."""

import peft
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from tests.support.layers import HIDDEN, random_linear, random_mlp


def test_two_ranks_train_as_one_would(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)


def adapted(seed, input_scale):
    torch.manual_seed(seed)
    layers = random_mlp("16bit", "cpu"), random_linear("fp4", "cpu", input_scale=input_scale)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(torch.nn.Sequential(*layers), config)


def has_the_buffers_of(model, other):
    pairs = zip(model.buffers(), other.buffers(), strict=True)
    return all(torch.equal(own.float(), wanted.float()) for own, wanted in pairs)


def run_rank(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    alone, model = adapted(0, 0.01), adapted(rank, 0.01 + rank)
    for option in ("init_sync", "broadcast_buffers"):
        other = adapted(rank, 0.01 + rank)
        DistributedDataParallel(other, **{option: False})
        assert has_the_buffers_of(other, model)

    parallel = DistributedDataParallel(model)
    assert has_the_buffers_of(model, alone)
    torch.manual_seed(2)
    for batches in torch.randn(2, 2, 5, HIDDEN):
        # A broadcast before the second pass would overwrite the weights that the first has saved.
        sum(parallel(part).square().sum() for part in batches[rank].split(3)).backward()
        for batch in batches:
            (sum(alone(part).square().sum() for part in batch.split(3)) / 2).backward()
        for own, wanted in zip(model.parameters(), alone.parameters(), strict=True):
            assert own.grad.any()
            torch.testing.assert_close(own.grad, wanted.grad, rtol=1e-4, atol=1e-4)
    distributed.destroy_process_group()
