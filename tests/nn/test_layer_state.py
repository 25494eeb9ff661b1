"""A state is a view of its layer, as with torch's layers, and is saved as plain tensors."""

import copy
import gc
import io
import weakref

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import hybrid_fp4 as fp4
from hybrid_fp4.nn.state_dict import write_through
from hybrid_fp4.replace.readable import ReadableLinear
from tests.support.checkpoints import tiny_model
from tests.support.helpers import bits, captured
from tests.support.layers import (
    EXPERTS,
    HIDDEN,
    INNER,
    random_experts,
    random_linear,
    random_mlp,
    random_routing,
    random_weight,
    unusual_experts,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

KINDS = {
    "linear": lambda scale: random_linear("fp4", "cpu", 130, bias=True, input_scale=scale),
    "subclass": lambda scale: ReadableLinear(random_weight(INNER, HIDDEN), None, torch.half),
    "mlp": lambda scale: random_mlp("fp4", "cpu", input_scale=scale),
    "experts": lambda scale: random_experts("fp4", "cpu", input_scales=[scale] * 3),
    "biased experts": lambda scale: unusual_experts("16bit", "cpu"),
}
kinds = pytest.mark.parametrize("kind", KINDS)


def pair(kind, device="cpu", first_scale=0.0):
    """Two layers that differ in every tensor, and inputs. By default the first is uncalibrated."""
    inputs = [torch.randn(7, HIDDEN).bfloat16().to(device)]
    inputs += random_routing(7, device) if "experts" in kind else ()
    return KINDS[kind](first_scale).to(device), KINDS[kind](0.004).to(device), inputs


def assert_same_state(state, wanted):
    assert state.keys() == wanted.keys()
    for key, value in state.items():
        assert (value.dtype, value.shape) == (wanted[key].dtype, wanted[key].shape), key
        assert torch.equal(bits(value), bits(wanted[key])), key


def fill(state, source):
    for key, value in source.items():
        state[key].copy_(value)


def as_bytes(tensor):
    return tensor.view(-1).view(torch.uint8)


def in_pieces(tensor, value):
    for piece, part in zip(as_bytes(tensor).chunk(3), as_bytes(value).chunk(3), strict=True):
        piece[:] = part


WRITES = {
    "copy_": lambda tensor, value: tensor.copy_(value),
    "data": lambda tensor, value: tensor.data.copy_(value),
    "index": lambda tensor, value: tensor.detach().__setitem__(..., value),
    "pieces": in_pieces,
    "arithmetic": lambda tensor, value: as_bytes(tensor).mul_(0).add_(as_bytes(value)),
    "out": lambda tensor, value: torch.add(as_bytes(value), 0, out=as_bytes(tensor)),
    "foreach": lambda tensor, value: torch._foreach_copy_([as_bytes(tensor)], [as_bytes(value)]),
}


@kinds
@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_buffers_at_once(device, kind, write):
    layer, other, inputs = pair(kind, device)
    buffers, state = dict(layer.named_buffers()), layer.state_dict()
    for key, value in other.state_dict().items():
        WRITES[write](state[key], value)
    assert_same_state(buffers, dict(other.named_buffers()))
    assert torch.equal(layer(*inputs), other(*inputs))


@kinds
@pytest.mark.parametrize("built_so", [False, True])
@pytest.mark.parametrize("filled_so", [False, True])
def test_a_write_with_inference_mode(kind, built_so, filled_so):
    with torch.inference_mode(built_so):
        layer, other, inputs = pair(kind)
    with torch.inference_mode(filled_so):
        state = layer.state_dict()
    with torch.inference_mode(built_so or filled_so):
        for key, value in other.state_dict().items():
            in_pieces(state[key], value)
    assert torch.equal(layer(*inputs), other(*inputs))
    assert_same_state(state, other.state_dict())


@kinds
@pytest.mark.parametrize("then", ["run", "drop the state", "copy the layer", "save"])
def test_a_write_through_the_raw_memory(kind, then):
    layer, other, inputs = pair(kind)
    state = layer.state_dict()
    for key, value in other.state_dict().items():
        as_bytes(state[key]).numpy()[:] = as_bytes(value).numpy()
    if then == "drop the state":
        del state
        assert_same_state(dict(layer.named_buffers()), dict(other.named_buffers()))
    elif then == "copy the layer":
        layer = copy.deepcopy(layer)
    elif then == "save":
        assert_same_state(layer.state_dict(), other.state_dict())
    assert torch.equal(layer(*inputs), other(*inputs))


@kinds
def test_a_state_follows_its_layer_and_never_undoes_a_load(device, kind):
    layer, other, inputs = pair(kind, device)
    read, dropped = layer.state_dict(), layer.state_dict()
    safetensors.torch.save(read), safetensors.torch.save(dropped)
    layer.load_state_dict(other.state_dict())
    del dropped
    assert_same_state(safetensors.torch.load(safetensors.torch.save(read)), other.state_dict())
    assert torch.equal(layer(*inputs), other(*inputs))


@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_what_is_computed_from_a_state_is_current_and_plain(in_inference_mode):
    layer, other, _ = pair("linear")
    with torch.inference_mode(in_inference_mode):
        for compute in (
            lambda tensor: tensor.to(torch.float64),
            lambda tensor: tensor.t().clone().reshape(-1),
            lambda tensor: torch.tensor(tensor.tolist()),
        ):
            state = layer.state_dict()
            layer.load_state_dict(other.state_dict())
            for key, value in copy.deepcopy(other.state_dict()).items():
                result = compute(state[key])
                assert type(result) is torch.Tensor
                assert torch.equal(bits(result), bits(compute(value)))
            other = pair("linear")[1]


@kinds
def test_a_compiled_layer_follows(device, kind):
    torch.compiler.reset()
    layer, other, inputs = pair(kind, device)
    compiled, state = torch.compile(layer, fullgraph=True, backend="aot_eager"), layer.state_dict()
    compiled(*inputs)
    fill(state, other.state_dict())
    assert torch.equal(compiled(*inputs), other(*inputs))


@kinds
@pytest.mark.parametrize("saver", ["save", "async_save", "staged"])
def test_a_distributed_checkpoint(device, kind, saver, tmp_path):
    layer, other, inputs = pair(kind, device)
    if saver == "save":
        checkpoint.save(other.state_dict(), checkpoint_id=tmp_path)
    elif saver == "async_save":
        checkpoint.async_save(other.state_dict(), checkpoint_id=tmp_path).result()
    else:
        stager = DefaultStager(StagingOptions(False, False, False, False))
        checkpoint.save(stager.stage(other.state_dict()), checkpoint_id=tmp_path)
    checkpoint.load(layer.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(layer(*inputs), other(*inputs))


@kinds
def test_torchs_helpers_for_a_models_state(kind):
    layer, other, inputs = pair(kind)
    state = get_model_state_dict(torch.nn.Sequential(other))
    set_model_state_dict(torch.nn.Sequential(layer), state)
    assert torch.equal(layer(*inputs), other(*inputs))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_whole_model(family, tmp_path):
    model, other = (fp4.quantize_model(tiny_model(family)) for _ in range(2))
    for tensor in other.state_dict().values():
        tensor.copy_(
            as_bytes(tensor).view(-1, tensor.itemsize).flip(0).view(tensor.dtype).view_as(tensor)
        )
    tokens = torch.tensor([[1, 2, 3]])
    wanted = other(tokens).logits
    assert not torch.equal(model(tokens).logits, wanted)
    checkpoint.save(other.state_dict(), checkpoint_id=tmp_path / "parts")
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / "parts")
    assert torch.equal(model(tokens).logits, wanted)
    model.save_pretrained(tmp_path / "whole")
    assert torch.equal(fp4.load_model(tmp_path / "whole", device="cpu")(tokens).logits, wanted)


@kinds
def test_every_saver_writes_all_of_it_as_plain_tensors(device, kind, tmp_path):
    layer = pair(kind, device)[1]
    model = torch.nn.Sequential(layer, layer)
    state, file = model.state_dict(), io.BytesIO()
    torch.save(state, file)
    assert b"hybrid_fp4" not in file.getvalue()
    safetensors.torch.save_file(state, tmp_path / "file")
    safetensors.torch.save_model(model, tmp_path / "model")
    Accelerator(cpu=True).save(dict(state), tmp_path / "accelerate", safe_serialization=True)
    for saved in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        copy.deepcopy(state),
        {key: value.clone() for key, value in state.items()},
        *map(safetensors.torch.load_file, sorted(tmp_path.iterdir())),
    ):
        assert {type(value) for value in saved.values()} == {torch.Tensor}
        assert_same_state(saved, state)


@kinds
@pytest.mark.parametrize("name", ["0.", "1."])
def test_a_layer_under_two_names_is_reached_by_either(kind, name):
    layer, other, inputs = pair(kind)
    state = torch.nn.Sequential(layer, layer).state_dict()
    fill(state, other.state_dict(prefix=name))
    assert torch.equal(layer(*inputs), other(*inputs))
    assert_same_state(state, torch.nn.Sequential(other, other).state_dict())


def test_a_state_copies_only_block_scales_and_the_layer_keeps_none_of_it():
    layer = pair("experts")[0]
    state = layer.state_dict()
    assert state["3.up_proj.weight"].data_ptr() == layer.up_proj.weight.data[3].data_ptr()
    safetensors.torch.save(state)
    copied = weakref.ref(write_through._links[state["3.up_proj.weight_scale"]].values)
    gc.disable()
    try:
        del state
        assert copied() is None
        state, projection = layer.state_dict(), weakref.ref(layer.up_proj)
        del layer
        assert projection() is None
        assert state["3.up_proj.weight_scale"].float().isfinite().all()
    finally:
        gc.enable()


def test_a_state_outlives_its_layers_move_to_shared_memory():
    layer = fp4.nn.Experts(*(random_weight(EXPERTS, 512, 512) for _ in range(3)))
    wanted, states = copy.deepcopy(layer.state_dict()), [layer.state_dict() for _ in range(2)]
    layer.share_memory()
    litter = [torch.ones_like(layer.up_proj.weight.data) for _ in range(8)]
    for state in (*states, layer.state_dict()):
        assert_same_state(state, wanted)
    del litter


@kinds
def test_a_layer_on_the_meta_device(kind):
    layer, other, inputs = pair(kind)
    assert all(value.is_meta for value in layer.to("meta").state_dict().values())
    fill(layer.to_empty(device="cpu").state_dict(), other.state_dict())
    assert torch.equal(layer(*inputs), other(*inputs))


def test_transfers_between_ranks_and_sharded_layers(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)


def send_or_receive(tensor):
    (distributed.recv if distributed.get_rank() else distributed.send)(
        tensor, 1 - distributed.get_rank()
    )


def receive_ahead(tensor):
    """Hangs if `irecv` waits for the sender."""
    work = distributed.irecv(tensor, 0) if distributed.get_rank() else None
    distributed.barrier()
    (work or distributed.isend(tensor, 1)).wait()


def run_rank(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for transfer in (
        lambda tensor: distributed.broadcast(tensor, 0),
        lambda tensor: distributed.broadcast(tensor, 0, async_op=True).wait(),
        lambda tensor: distributed.all_reduce(tensor.mul_(1 - rank)),
        send_or_receive,
        receive_ahead,
    ):
        for kind in ("linear", "experts"):
            torch.manual_seed(0)
            layer, other, inputs = pair(kind)
            state = (layer if rank else other).state_dict()
            for tensor in state.values():
                transfer(as_bytes(tensor))
            if rank:
                assert_same_state(dict(layer.named_buffers()), dict(other.named_buffers()))
                assert torch.equal(layer(*inputs), other(*inputs))

    for kind, style in [("linear", "column"), ("mlp", None), ("experts", None)]:
        *wholes, inputs = pair(kind, first_scale=0.002)
        layer, other = (fp4.nn.shard(whole, style) for whole in wholes)
        fill(layer.state_dict(), other.state_dict())
        assert torch.equal(layer(*inputs), other(*inputs))
    distributed.destroy_process_group()


@pytest.mark.gpu
def test_a_broadcast_over_nccl(tmp_path):
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        layer, other, inputs = pair("linear", "cuda")
        state = layer.state_dict()
        for is_async, (key, value) in enumerate(other.state_dict().items()):
            distributed.all_gather_into_tensor(as_bytes(state[key]), as_bytes(value))
            if work := distributed.broadcast(as_bytes(state[key]), 0, async_op=bool(is_async)):
                work.wait()
            if work := distributed.broadcast(as_bytes(state[key]), 0):
                work.wait()
        assert_same_state(dict(layer.named_buffers()), dict(other.named_buffers()))
        assert torch.equal(layer(*inputs), other(*inputs))
    finally:
        distributed.destroy_process_group()


@pytest.mark.gpu
@kinds
def test_a_captured_graph_follows_a_write(kind):
    layer, other, inputs = pair(kind, "cuda", first_scale=0.002)
    state = layer.state_dict()
    graph, result = captured(lambda: layer(*inputs))
    fill(state, other.state_dict())
    graph.replay()
    assert torch.equal(result, other(*inputs))


@pytest.fixture
def capture(device, monkeypatch):
    """Captures a call. On the CPU, the layer is only made to believe so."""

    def pretend(call):
        with monkeypatch.context() as patch:
            patch.setattr("hybrid_fp4.nn.projection.is_captured", lambda tensor: True)
            call()

    return captured if device.type == "cuda" else pretend


@pytest.mark.parametrize("kind", ["linear", "mlp", "experts", "by row"])
def test_a_load_that_a_graph_could_not_follow_is_refused(device, kind, capture):
    layer, other, inputs = pair(kind.replace("by row", "subclass"), device)
    if kind == "by row":
        other = fp4.nn.Linear(fp4.quantize(torch.randn(INNER, HIDDEN), per_row=True)).to(device)
    before = layer(*inputs)
    capture(lambda: layer(*inputs))
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    with pytest.raises(RuntimeError, match="assign=True, and capture again"):
        layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(*inputs), before)
    layer.load_state_dict(other.state_dict(), assign=True)
    assert torch.equal(layer(*inputs), other(*inputs))


@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
def test_one_capture_of_an_mlp_guards_the_input_scale_of_each_part(name, monkeypatch):
    layer = random_mlp("fp4", "cpu", input_scale=0.002)
    with monkeypatch.context() as patch:
        patch.setattr("hybrid_fp4.nn.projection.is_captured", lambda tensor: True)
        layer(torch.randn(7, HIDDEN).bfloat16())
    with pytest.warns(UserWarning, match="captured again"):
        getattr(layer, name).input_scale.fill_(0)


def test_a_write_that_a_graph_could_not_follow_warns(device, capture):
    layer, other, inputs = pair("linear", device)
    capture(lambda: layer(*inputs))
    with pytest.warns(UserWarning, match="captured again"):
        fill(layer.state_dict(), other.state_dict())
    assert torch.equal(layer(*inputs), other(*inputs))
