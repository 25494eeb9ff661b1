"""A tensor whose values are not at its address gives the plain tensor's result, in any place."""

import ctypes

import pytest
import torch
from torch import distributed
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves, tree_map_only

import hybrid_fp4 as fp4
from hybrid_fp4.api import eager
from hybrid_fp4.api.overlap import extent_of
from hybrid_fp4.core.tensor import tensors_of
from hybrid_fp4.dispatch import helper_kernels
from hybrid_fp4.gpumode import fast_path
from tests.support.helpers import bits
from tests.support.layers import random_routing


def at_its_address(value):
    """What a kernel would find, which knows nothing of a CPU tensor but its address and layout."""
    if isinstance(value, fp4.NVFP4Tensor):
        return fp4.NVFP4Tensor(*map(at_its_address, tensors_of(value)))
    if not isinstance(value, torch.Tensor) or not value.is_cpu or not value.numel():
        return value
    assert value.untyped_storage().data_ptr(), "a kernel was given a tensor with no memory"
    memory = (ctypes.c_char * extent_of(value)).from_address(value.data_ptr())
    memory.owner = value
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride())


def launch_by_address(monkeypatch):
    """Makes the reference as blind to wrappers as a kernel is. Returns the list of launches."""
    launches, runner_for, run_pass = [], eager.runner_for, helper_kernels._run

    def blind_runner_for(*key):
        def run(groups):
            launches.append(key)
            runner_for(*key)([type(group)(*map(at_its_address, group)) for group in groups])

        return run

    def blind_pass(kernel, reference, *arguments):
        launches.append(kernel)
        return run_pass(kernel, reference, *map(at_its_address, arguments))

    monkeypatch.setattr(eager, "runner_for", blind_runner_for)
    monkeypatch.setattr(helper_kernels, "_run", blind_pass)
    return launches


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    return launch_by_address(monkeypatch)


class Boxed(torch.Tensor):
    """A user's wrapper, whose results are wrappers too."""

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        box = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device, **layout
        )
        box.inner = inner
        return box

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), options=None):
        arguments, options = tree_map_only(cls, lambda box: box.inner, (arguments, options or {}))
        return tree_map_only(torch.Tensor, cls, op(*arguments, **options))


def negated_view(tensor):
    """e4m3 has no negation."""
    return tensor if tensor.dtype is torch.float8_e4m3fn else torch._neg_view(-tensor)


def at_an_offset(tensor):
    """Such a wrapper's address is not zero."""
    room = tensor.new_empty(16 + tensor.numel())
    room[16:].view(tensor.shape).copy_(tensor)
    return AsyncCollectiveTensor(room[16:].view(tensor.shape))


def left_by_a_transform(tensor):
    kept = []
    torch.func.jvp(lambda x: kept.append(tensor.detach()) or x, (torch.ones(1),), (torch.ones(1),))
    return kept[0]


WRAPPERS = {
    "collective": AsyncCollectiveTensor,
    "offset": at_an_offset,
    "boxed": Boxed,
    "negated": negated_view,
    "left by a transform": left_by_a_transform,
}


def unwrapped(tensor):
    return unwrapped(tensor.inner) if isinstance(tensor, Boxed) else tensor.clone()


def tensors_for_calls(device):
    torch.manual_seed(0)
    tensors = {
        "x": torch.randn(8, 64).bfloat16(),
        "bias": torch.randn(32),
        "bias2": torch.randn(32),
        "biases": torch.randn(4, 32),
        "out": torch.zeros(8, 32),
        "ends": torch.tensor([1, 1, 5, 7], dtype=torch.int32),
        "scale": torch.tensor(0.01),
        "importance": torch.rand(64),
    }
    tensors["index"], tensors["weights"] = random_routing(8, "cpu", 4)
    for name, shape in {"a": (8, 64), "w": (32, 64), "e": (4, 32, 64), "d": (4, 64, 32)}.items():
        parts = tensors_of(fp4.quantize(torch.randn(shape)))
        tensors |= dict(zip((name, f"{name}_scales", f"{name}_global"), parts, strict=True))
    tensors["rowmajor"] = fp4.from_blocked(tensors["w_scales"], 32, 4)
    return {name: tensor.to(device) for name, tensor in tensors.items()}


class Given(dict):
    """A call's tensors, which notes those that the call takes."""

    def __init__(self, tensors):
        super().__init__(tensors)
        self.used = {}

    def __getattr__(self, name):
        return self.used.setdefault(name, self[name])

    def nvfp4(self, name):
        return fp4.NVFP4Tensor(*(getattr(self, name + end) for end in ("", "_scales", "_global")))


def written(call):
    """The result is what `out` holds afterwards."""
    return lambda t: (call(t), t.out)[1]


def experts(t, **options):
    stacks = t.nvfp4("e"), t.nvfp4("e"), t.nvfp4("d")
    layer = fp4.nn.Experts(*stacks, biases=(t.biases, t.bias, None), **options)
    return layer(t.x, t.index, t.weights)


def replaced_biases(t):
    stacks = t.nvfp4("e"), t.nvfp4("e"), t.nvfp4("d")
    layer, gate = fp4.nn.Experts(*stacks), fp4.nn.Linear(t.nvfp4("w"))
    mlp = fp4.nn.GatedMLP(gate, gate, fp4.nn.Linear(fp4.quantize(torch.ones(8, 32).to(t["x"]))))
    # This is how `torch.func.functional_call` replaces a parameter.
    layer._parameters["up_proj_bias"], gate.bias = t.biases, t.bias
    return layer(t["x"], t["index"], t["weights"]), gate(t["x"]), mlp(t["x"])


def loaded(t):
    layer = fp4.nn.Linear(fp4.quantize(torch.ones(32, 64).to(t["x"])), activations="fp4")
    parts = {"weight": t.w, "weight_scale": t.rowmajor, "weight_scale_2": t.w_global}
    layer.load_state_dict(parts | {"input_scale": t.scale})
    return layer(t["x"])


CALLS = {
    "gemm": lambda t: fp4.gemm(t.x, t.nvfp4("w"), bias=t.bias),
    "gemm, out": written(lambda t: fp4.gemm(t.nvfp4("a"), t.nvfp4("w"), out=t.out)),
    "dual": written(
        lambda t: fp4.dual_gemm(t.x, t.nvfp4("w"), t.nvfp4("w"), bias=(t.bias, t.bias2), out=t.out)
    ),
    "offsets": written(
        lambda t: fp4.grouped_gemm(t.x, t.nvfp4("e"), offsets=t.ends, bias=t.biases, out=t.out)
    ),
    "offsets, dual": lambda t: fp4.grouped_dual_gemm(
        t.x, t.nvfp4("e"), t.nvfp4("e"), offsets=t.ends, bias=[None, t.biases]
    ),
    "list": written(
        lambda t: fp4.grouped_gemm(
            [torch.ones(8, 64, dtype=torch.bfloat16, device=t["x"].device), t.x],
            [t.nvfp4("w")] * 2,
            bias=[None, t.bias],
            out=[torch.empty(8, 32, device=t["x"].device), t.out],
        )
    ),
    "quantize": lambda t: tensors_of(fp4.quantize(t.x, t.scale)),
    "mse": lambda t: tensors_of(fp4.quantize(t.x, t.scale, method="mse", importance=t.importance)),
    "from_rowmajor": lambda t: fp4.gemm(
        t["x"], fp4.NVFP4Tensor.from_rowmajor(t.w, t.rowmajor, t.w_global)
    ),
    "from_blocked": lambda t: fp4.gemm(
        t["x"], fp4.NVFP4Tensor.from_blocked(t.w, t.w_scales, t.w_global)
    ),
    "dequantize": lambda t: t.nvfp4("e").dequantize(),
    "concat": lambda t: fp4.gemm(t["x"], fp4.concat([t.nvfp4("a"), t.nvfp4("w")])),
    "Linear": lambda t: fp4.nn.Linear(t.nvfp4("w"), t.bias, input_scale=t.scale, activations="fp4")(
        t.x
    ),
    "Experts": experts,
    "Experts, W4A4": lambda t: experts(
        t, input_scales=[t.scale] * 3, activations="fp4", weights_on_input=True
    ),
    "replaced biases": replaced_biases,
    "loaded": loaded,
}
every_call = pytest.mark.parametrize("name", CALLS)


def assert_same(results, wanted, place):
    for result, plain in zip(tree_leaves(results), tree_leaves(wanted), strict=True):
        result = result.full_tensor() if isinstance(result, DTensor) else unwrapped(result)
        assert (result.shape, result.dtype) == (plain.shape, plain.dtype), place
        assert torch.equal(bits(result), bits(plain)), place


def check_every_place(call, wrap, device):
    plain = Given(tensors_for_calls(device))
    wanted = call(plain)
    for place in plain.used:
        given = tensors_for_calls(device)
        assert_same(call(Given(given | {place: wrap(given[place])})), wanted, place)


@every_call
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_in_each_place(device, name, wrapper):
    check_every_place(CALLS[name], WRAPPERS[wrapper], device)


def test_dtensors_in_each_place(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)


def run_rank(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    launch_by_address(pytest.MonkeyPatch())

    def replicated(tensor):
        return DTensor.from_local(tensor, mesh, [Replicate()])

    def sharded(tensor):
        # gloo cannot gather e4m3.
        if not tensor.ndim or tensor.dtype is torch.float8_e4m3fn:
            return replicated(tensor)
        return DTensor.from_local(tensor.chunk(2)[rank].clone(), mesh, [Shard(0)])

    for call in CALLS.values():
        for wrap in (replicated, sharded):
            check_every_place(call, wrap, "cpu")
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("gemm", "x"),
        ("gemm", "bias"),
        ("gemm", "w"),
        ("gemm", "w_global"),
        ("offsets, dual", "ends"),
        ("quantize", "scale"),
        ("mse", "importance"),
        ("dequantize", "e_global"),
        ("Experts", "index"),
        ("Experts", "weights"),
    ],
)
def test_vmap(device, name, place):
    if name in ("quantize", "mse") and torch.__version__ < "2.13":
        pytest.skip("this torch cannot view a batch of bytes as e4m3")
    tensors = tensors_for_calls(device)

    def call(tensor):
        return CALLS[name](Given(tensors | {place: tensor}))

    batch = torch.stack([tensors[place], tensors[place] + 1])
    results = torch.vmap(call)(batch)
    for index, entry in enumerate(batch):
        assert_same([result[index] for result in tree_leaves(results)], call(entry), place)
    if name != "mse":  # It is made of torch's ops, some of which take no empty batch.
        assert {len(result) for result in tree_leaves(torch.vmap(call)(batch[:0]))} == {0}


def test_a_functional_tensor_and_implicit_zeros(device):
    t = Given(tensors_for_calls(device))
    w = t.nvfp4("w")
    result = fp4.gemm(t.x, w, bias=torch._to_functional_tensor(t.bias))
    assert torch.equal(torch._from_functional_tensor(result), fp4.gemm(t.x, w, bias=t.bias))
    zeros = torch._efficientzerotensor(9, 64, dtype=torch.bfloat16, device=device)[1:]
    assert torch.equal(fp4.gemm(zeros, w, bias=t.bias), t.bias.bfloat16().expand(8, -1))


def test_the_imaginary_part_of_a_conjugate_is_a_negated_view(device):
    t = Given(tensors_for_calls(device))
    scale = torch.complex(t.scale, -t.scale).conj().imag
    assert_same(tensors_of(fp4.quantize(t.x, scale)), tensors_of(fp4.quantize(t.x, t.scale)), "")


@pytest.mark.parametrize("place", ["bias", "w", "w_scales", "w_global"])
def test_a_fake_tensor_launches_nothing(device, place, launches):
    tensors = tensors_for_calls(device)
    launches.clear()
    fake = FakeTensorMode(allow_non_fake_inputs=True).from_tensor(tensors[place])
    result = CALLS["gemm"](Given(tensors | {place: fake}))
    assert (type(result), result.shape, launches) == (type(fake), (8, 32), [])


def test_tensors_that_hold_no_dense_values_are_refused(device, launches):
    t = Given(tensors_for_calls(device))
    w = t.nvfp4("w")
    fp4.gemm(t.x, w)
    launches.clear()
    with pytest.raises(TypeError, match="must be dense"):
        fp4.gemm(AsyncCollectiveTensor(t.x), w, bias=t.bias.to_sparse())
    row = t.biases[1]
    row.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        fp4.gemm(t.x, w, bias=row)
    w.data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        fp4.gemm(t.x, w)
    assert not launches


def test_a_wrappers_values_are_checked_too():
    x = torch.ones(2, 16)
    with pytest.raises(ValueError, match="global_scale must not be negative"):
        fp4.quantize(x, AsyncCollectiveTensor(torch.tensor(-1.0)))
    with pytest.raises(ValueError, match="importance must be finite"):
        fp4.quantize(x, method="mse", importance=AsyncCollectiveTensor(-x[0]))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("place", [0, 1, 4, 5, 6])
def test_a_gpumode_tuple_of_a_known_layout(device, wrapper, place, monkeypatch, fresh_caches):
    def task():
        torch.manual_seed(0)
        sides = [fp4.quantize(torch.randn(128, 64).to(device), 1.0) for _ in range(2)]
        codes = [side.data[None].permute(1, 2, 0) for side in sides]
        atoms = [side.scales.view(1, 1, 1, 32, 4, 4).permute(3, 4, 1, 5, 2, 0) for side in sides]
        c = torch.zeros(1, 128, 128, dtype=torch.float16, device=device).permute(1, 2, 0)
        return [*codes, None, None, *atoms, c]

    wanted = fp4.gpumode.gemm(task())
    # To ask for a runner is the last step before a launch from addresses alone.
    monkeypatch.delattr(fast_path, "runner_for")
    data = task()
    plain, data[place] = data[place], WRAPPERS[wrapper](data[place])
    if data[place] is plain:
        monkeypatch.undo()
    for _ in range(2):
        fp4.gpumode.gemm(data)
        assert_same(data[-1], wanted, place)
