"""The GPU MODE tuples, and the shortcut that a repeated layout takes."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.api import eager
from hybrid_fp4.core import operands
from hybrid_fp4.core.launch_args import call_words
from hybrid_fp4.gpumode import fast_path
from tests.support.helpers import CODE_VALUES

SHAPES = {
    "gemm": [(128, 7168, 16384, 1), (128, 4096, 7168, 1), (128, 7168, 2048, 1)],
    "gemv": [(7168, 1, 16384, 1), (4096, 1, 7168, 8), (7168, 1, 2048, 4)],
    "dual_gemm": [
        (256, 4096, 7168, 1),
        (512, 4096, 7168, 1),
        (256, 3072, 4096, 1),
        (512, 3072, 7168, 1),
    ],
}
GROUPS = [
    [(m, 4096, 7168, 1) for m in (80, 176, 128, 72, 64, 248, 96, 160)],
    [(m, 7168, 2048, 1) for m in (40, 76, 168, 72, 164, 148, 196, 160)],
    [(m, 3072, 4096, 1) for m in (192, 320)],
    [(m, 4096, 1536, 1) for m in (128, 384)],
]


def task_operand(rows, k, batch, device, whole_scales):
    """Codes, row-major scales and permuted scales as the tasks lay them out, and the values."""
    data = torch.randint(256, (batch, rows, k // 2), dtype=torch.uint8, device=device)
    size = (batch, rows, k // 16)
    scales = (
        torch.randint(4, size, device=device)
        if whole_scales
        else torch.rand(size, device=device) / 4
    )
    scales = scales.to(torch.float8_e4m3fn)
    atoms = torch.full(
        (batch, -(-rows // 128), k // 64, 32, 4, 4), 0x7F, dtype=torch.uint8, device=device
    )
    r, c = torch.arange(rows, device=device)[:, None], torch.arange(k // 16, device=device)
    atoms[:, r // 128, c // 4, r % 32, r // 32 % 4, c % 4] = scales.view(torch.uint8)
    codes = torch.stack((data & 15, data >> 4), -1).flatten(-2).long()
    values = torch.tensor(CODE_VALUES, device=device)[codes] * scales.float().repeat_interleave(
        16, -1
    )
    return (
        data.view(torch.float4_e2m1fn_x2).permute(1, 2, 0),
        scales.permute(1, 2, 0).cpu(),
        atoms.view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0),
        values.double(),
    )


def task(kind, m, n, k, batch, device):
    """The input tuple and the wanted `c`."""
    rows = {"gemm": [m, n], "gemv": [m, 128], "dual_gemm": [m, n, n]}[kind]
    sides = [task_operand(count, k, batch, device, kind != "dual_gemm") for count in rows]
    codes, scales, permuted, (a, *weights) = zip(*sides, strict=True)
    wanted, *up = (a @ b[:, :n].mT for b in weights)
    if up:
        wanted = torch.nn.functional.silu(wanted) * up[0]
    c = torch.full((batch, m, n), torch.nan, dtype=torch.float16, device=device).permute(1, 2, 0)
    return (*codes, *scales, *permuted, c), wanted.permute(1, 2, 0).half()


@pytest.fixture(autouse=True)
def nothing_is_copied(monkeypatch):
    original = operands.is_dense

    def is_dense(tensor):
        assert original(tensor), "an operand would be copied"
        return True

    def for_kernels(group, a_has_gaps, stage=eager._for_kernels):
        staged = stage(group, a_has_gaps)
        assert staged.out is group.out, "the output would be copied"
        return staged

    monkeypatch.setattr(operands, "is_dense", is_dense)
    monkeypatch.setattr(eager, "_for_kernels", for_kernels)


def check_single(backend, kind, shape):
    data, wanted = task(kind, *shape, backend.device)
    assert getattr(fp4.gpumode, kind)(data, backend=backend.name) is data[-1]
    torch.testing.assert_close(data[-1], wanted, rtol=1e-3, atol=1e-3)


def check_grouped(backend, shapes):
    tuples, wanted = zip(*(task("gemm", *shape, backend.device) for shape in shapes), strict=True)
    tensors = [(a, b, c) for a, b, *_, c in tuples]
    data = tensors, [group[2:4] for group in tuples], [group[4:6] for group in tuples], shapes
    results = fp4.gpumode.grouped_gemm(data, backend=backend.name)
    assert all(result is c for result, (_, _, c) in zip(results, tensors, strict=True))
    torch.testing.assert_close(results, list(wanted), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(("kind", "n"), [("gemm", 136), ("gemv", 1), ("dual_gemm", 136)])
def test_small(backend, kind, n, batch):
    check_single(backend, kind, (200, n, 256, batch))


def test_small_groups(backend):
    check_grouped(backend, [(40, 136, 256, 1), (130, 64, 128, 2)])


@pytest.mark.parametrize(
    ("kind", "shape"),
    [(kind, shape) for kind, shapes in SHAPES.items() for shape in shapes],
    ids=str,
)
def test_benchmark_shapes(gpu_backend, kind, shape):
    check_single(gpu_backend, kind, shape)


@pytest.mark.parametrize("shapes", GROUPS, ids=range(4))
def test_benchmark_groups(gpu_backend, shapes):
    check_grouped(gpu_backend, shapes)


class WordRecorder:
    """Stands in for a GPU kernel, and notes how it was started and with which words."""

    def __init__(self):
        self.calls = []

    def __call__(self, groups):
        self.calls.append(("groups", call_words(0, groups)))

    def start(self, words):
        self.calls.append(("words", words))


@pytest.fixture
def recorder(monkeypatch, fresh_caches):
    recorder = WordRecorder()
    for module in (eager, fast_path):
        monkeypatch.setattr(module, "runner_for", lambda *_: recorder)
    return recorder


def small_task(kind, device="cpu"):
    if kind != "grouped_gemm":
        return task(kind, 200, 1 if kind == "gemv" else 136, 128, 3, device)
    shapes = (40, 136, 128, 2), (130, 64, 64, 1)
    tuples, wanted = zip(*(task("gemm", *shape, device) for shape in shapes), strict=True)
    tensors = [(a, b, c) for a, b, *_, c in tuples]
    return (tensors, None, [group[4:6] for group in tuples], None), list(wanted)


every_kind = pytest.mark.parametrize("kind", fp4.gpumode.__all__)


@every_kind
def test_a_known_layout_gets_the_same_words_from_addresses_alone(recorder, kind, fresh_caches):
    call, (first, _), (second, _) = getattr(fp4.gpumode, kind), small_task(kind), small_task(kind)
    call(second)
    fresh_caches()
    call(first)
    call(second)
    ways, words = zip(*recorder.calls, strict=True)
    assert ways == ("groups", "groups", "words")
    assert words[2] == words[0] != words[1]


@every_kind
def test_later_calls_on_other_tensors(backend, kind):
    for data, wanted in [small_task(kind, backend.device) for _ in range(3)]:
        result = getattr(fp4.gpumode, kind)(data, backend=backend.name)
        torch.testing.assert_close(result, wanted, rtol=1e-3, atol=1e-3)


def test_a_known_layout_is_still_checked_for_what_it_leaves_out(recorder):
    (*inputs, c), _ = task("gemm", 8, 8, 64, 1, "cpu")
    fp4.gpumode.gemm((*inputs, c))
    over_a = inputs[0].permute(2, 0, 1).view(torch.half).as_strided(c.shape, c.stride())
    for message, bad in {"overlap a": over_a, "require grad": c.detach().requires_grad_()}.items():
        with pytest.raises(ValueError, match=message):
            fp4.gpumode.gemm((*inputs, bad))
    misaligned = c.new_empty(65).as_strided(c.shape, c.stride(), 1)
    with pytest.raises(AssertionError, match="would be copied"):
        fp4.gpumode.gemm((*inputs, misaligned))
    with pytest.raises(ValueError, match="backend must be"):
        fp4.gpumode.gemm((*inputs, c), backend="cuda")
    version = c._version
    fp4.gpumode.gemm((*inputs, c))
    assert c._version > version
    assert [way for way, _ in recorder.calls] == ["groups", "words"]


def test_a_layout_that_needs_a_copy_gets_no_shortcut(recorder):
    data, _ = task("gemm", 8, 8, 128, 1, "cpu")
    for _ in range(2):
        fp4.gpumode.gemm((*data[:4], data[4].contiguous(), *data[5:]))
    assert [way for way, _ in recorder.calls] == ["groups"] * 2


def test_a_wrong_tuple_is_named():
    data, _ = task("gemm", 8, 8, 64, 1, "cpu")
    with pytest.raises(ValueError, match="data must be a tuple of 10 items, got 7"):
        fp4.gpumode.dual_gemm(data)
    with pytest.raises(ValueError, match="sfa_p must have 6 dimensions"):
        fp4.gpumode.gemm((*data[:4], data[2], *data[5:]))
    with pytest.raises(ValueError, match="c must have 3 dimensions"):
        fp4.gpumode.gemm((*data[:6], None))
    with pytest.raises(ValueError, match="must have one L, got 1, 1 and 2"):
        fp4.gpumode.grouped_gemm(([(*data[:2], data[6].repeat(1, 1, 2))], None, [data[4:6]], None))
