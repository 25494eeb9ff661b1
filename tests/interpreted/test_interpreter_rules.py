"""The interpreter itself, on kernels of a few lines: what it computes and what it reports."""

import numpy as np
import pytest
import torch

from tests.ptxsim import EARLY, LATE, Device, Fault, Rule, number_formats, shuffled
from tests.ptxsim.tensor_map import TiledMap
from tests.support.interpreter import aligned_bytes

_FRAME = """
.extern .shared .align 1024 .b8 room[];
.visible .entry small(.param .u64 buffer, .param .align 64 .b8 map[128]) {
.reg .b32 %r<9>, %thread, %room, %rank; .reg .b64 %rd<4>, %buffer, %map;
.reg .pred %p, %first, %second_warp;
ld.param.u64 %buffer, [buffer]; mov.u64 %map, map; cvta.param.u64 %map, %map;
mov.u32 %thread, %tid.x; mov.u32 %room, room; mov.u32 %rank, %cluster_ctarank;
setp.eq.u32 %first, %thread, 0; setp.ge.u32 %second_warp, %thread, 32;
BODY
ret;
}"""
_BARRIER = "@%first mbarrier.init.shared.b64 [%room+2048], 1; bar.sync 0;"
_WAIT = "{ AGAIN: mbarrier.try_wait.parity.shared.b64 %p, [%room+2048], 0; @!%p bra AGAIN; }"
_LOAD_BOX = """@%first mbarrier.arrive.expect_tx.shared.b64 _, [%room+2048], 1024;
@%first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
[%room], [%map, {0, 1}], [%room+2048];"""
_COPY = """shl.b32 %r0, %thread, 4; add.u32 %r0, %room, %r0;
cp.async.cg.shared.global [%r0], [%buffer], 16;
cp.async.cg.shared.global [%r0+512], [%buffer], 16; cp.async.commit_group;"""
_AWAIT_COPY, _PROXY_FENCE = "cp.async.wait_group 0;", "fence.proxy.async;"
_STORE_BOX = """bar.sync 0;
@%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, 0}], [%room];
cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
_STORE_WORD = "st.shared.u32 [%room], %thread;"
_STORE_AND_LOAD = _STORE_WORD + _PROXY_FENCE + "ld.shared.u32 %r0, [%room];"
_REFILL = _BARRIER + _LOAD_BOX + _WAIT
_ALLOCATE = """tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%room], 32;
ld.shared.u32 %r0, [%room];"""


def execute(body, threads=32, blocks=1, cluster=1, schedule=LATE, initialized=True, **options):
    """Runs `body` on a buffer of 1024 bytes, which a map describes as 8 rows of 96."""
    buffer = aligned_bytes(1024)
    buffer.view(torch.int32).copy_(torch.arange(256))
    layout = TiledMap(buffer.data_ptr(), (96, 8), (128,), (128, 8), swizzle=128)
    device = Device(schedule, **options)
    device.map("buffer", buffer, initialized)
    arguments = [buffer.data_ptr(), layout.encode()]
    device.launch(_FRAME.replace("BODY", body), blocks, threads, arguments, 4096, cluster)
    return buffer.view(torch.int32).numpy().view(np.uint32), device.findings


BREACHES = {
    "opcode": (Rule.UNKNOWN, "@%p frobnicate.b32 %r0, %r1;", {}),
    "qualifier": (Rule.UNKNOWN, "add.sat.s32 %r0, %r1, 1;", {}),
    "type": (Rule.UNKNOWN, "add.u24 %r0, %r1, 1;", {}),
    "special register": (Rule.UNKNOWN, "mov.u32 %r0, %clock;", {}),
    "trap": (Rule.TRAP, "trap;", {}),
    "past a buffer": (Rule.BOUNDS, "ld.global.u8 %r0, [%buffer+1024];", {}),
    "before a buffer": (Rule.BOUNDS, "st.global.u8 [%buffer+-1], %r0;", {}),
    "past shared memory": (Rule.BOUNDS, "st.shared.u32 [%room+4096], %r0;", {}),
    "misaligned": (Rule.ALIGNMENT, "ld.global.v2.u32 {%r0, %r1}, [%buffer+4];", {}),
    "fresh global": (Rule.UNINITIALIZED, "ld.global.u32 %r0, [%buffer];", {"initialized": False}),
    "fresh shared": (Rule.UNINITIALIZED, "ld.shared.u32 %r0, [%room];", {}),
    "fresh mbarrier": (Rule.UNINITIALIZED, _WAIT, {}),
    "no arrival": (Rule.DEADLOCK, _BARRIER + _WAIT, {}),
    "two barriers": (
        Rule.DEADLOCK,
        "@%second_warp bar.sync 1; @!%second_warp bar.sync 2;",
        {"threads": 64},
    ),
    "part of a warp": (Rule.DEADLOCK, "@%first bar.sync 0;", {}),
    "two writers": (Rule.IN_USE, "st.shared.u32 [%room], %r0;", {"threads": 64}),
    "two clusters": (Rule.IN_USE, "st.global.u32 [%buffer], %r0;", {"blocks": 2}),
    "box not awaited": (
        Rule.MISSING_WAIT,
        _BARRIER + _LOAD_BOX + "ld.shared.u32 %r0, [%room];",
        {},
    ),
    "copy not awaited": (
        Rule.MISSING_WAIT,
        """@%first cp.async.ca.shared.global [%room], [%buffer], 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.u32 %r0, [%room];""",
        {},
    ),
    "copy not fenced": (Rule.PROXY_FENCE, _COPY + _AWAIT_COPY + _STORE_BOX, {}),
    "copy fenced in flight": (
        Rule.PROXY_FENCE,
        _COPY + _PROXY_FENCE + _AWAIT_COPY + _STORE_BOX,
        {},
    ),
    "box over an unfenced load": (Rule.UNFENCED_REFILL, _STORE_AND_LOAD + _REFILL, {}),
    "box over an unfenced store": (Rule.UNFENCED_REFILL, _STORE_WORD + _REFILL, {}),
    "exit under a copy": (Rule.EXITED, _BARRIER + _LOAD_BOX, {}),
    "exit under a peer": (
        Rule.EXITED,
        "xor.b32 %r0, %rank, 1; mapa.shared::cluster.u32 %r0, %room, %r0;"
        "st.shared::cluster.u32 [%r0], %r0;",
        {"blocks": 2, "cluster": 2},
    ),
    "columns": (
        Rule.TMEM_COLUMNS,
        _ALLOCATE + "xor.b32 %r0, %r0, 32; tcgen05.st.sync.aligned.32x32b.x1.b32 [%r0], {%r0};",
        {},
    ),
    "fresh columns": (
        Rule.UNINITIALIZED,
        _ALLOCATE + "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r1}, [%r0];",
        {},
    ),
    "store not awaited": (
        Rule.MISSING_WAIT,
        _ALLOCATE + "tcgen05.st.sync.aligned.32x32b.x1.b32 [%r0], {%r0};"
        "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r1}, [%r0];",
        {},
    ),
    "permit": (
        Rule.TMEM_ALLOCATION,
        "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" + _ALLOCATE,
        {},
    ),
    "partial cluster": (Rule.ILLEGAL, "", {"blocks": 3, "cluster": 2}),
}


@pytest.mark.parametrize("schedule", [EARLY, LATE, shuffled(0)], ids=str)
@pytest.mark.parametrize("name", BREACHES)
def test_breach_is_reported_under_every_schedule(name, schedule):
    rule, body, options = BREACHES[name]
    with pytest.raises(Fault) as caught:
        execute(body, schedule=schedule, **options)
    assert caught.value.rule is rule


def test_a_base_assumed_to_be_zero_is_exposed_and_can_be_tolerated():
    body = _ALLOCATE + "tcgen05.dealloc.cta_group::1.sync.aligned.b32 0, 32;"
    assert execute(body, schedule=EARLY, tolerate=Rule)[1] == {}
    assert set(execute(body, schedule=LATE, tolerate=Rule)[1]) == {Rule.TMEM_ALLOCATION}


@pytest.mark.parametrize("schedule", [EARLY, LATE, shuffled(0)], ids=str)
def test_a_copy_reaches_the_async_proxy_after_a_wait_and_a_fence(schedule):
    words, _ = execute(_COPY + _AWAIT_COPY + _PROXY_FENCE + _STORE_BOX, schedule=schedule)
    assert (words.reshape(8, 8, 4)[:, :6] == np.arange(4)).all()


def test_a_box_may_follow_a_load_after_a_fence():
    assert execute(_STORE_AND_LOAD + _PROXY_FENCE + _REFILL, tolerate=Rule)[1] == {}


def test_a_box_is_clipped_and_swizzled():
    copy_out = """shl.b32 %r0, %thread, 2; add.u32 %r1, %room, %r0; ld.shared.u32 %r1, [%r1];
    cvt.u64.u32 %rd0, %r0; add.u64 %rd0, %buffer, %rd0; st.global.u32 [%rd0], %r1;"""
    words, _ = execute(_BARRIER + _LOAD_BOX + _WAIT + copy_out, threads=256)
    for row, piece in np.ndindex(8, 8):
        inside = row < 7 and piece < 6
        expected = ((row + 1) * 32 + piece * 4 + np.arange(4)) * inside
        assert (words.reshape(8, 8, 4)[row, piece ^ row] == expected).all()


@pytest.mark.parametrize(
    "change",
    [
        {"base": 8},
        {"dims": (0, 8)},
        {"strides": (24,)},
        {"box": (128, 257)},
        {"box": (24, 8), "swizzle": 0},
        {"swizzle": 64},
    ],
    ids=str,
)
def test_illegal_tensor_maps_are_refused(change):
    legal = TiledMap(16, (96, 8), (128,), (128, 8), swizzle=128)
    assert len(legal.encode()) == 128
    with pytest.raises(Fault, match=Rule.TENSOR_MAP.value):
        legal._replace(**change).encode()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r0, -7, 2;", -3),
        ("rem.s32 %r0, -7, 2;", -1),
        ("shr.s32 %r0, -8, 40;", -1),
        ("shl.b32 %r0, 1, 32;", 0),
        ("mul.hi.u32 %r0, 0x80000000, 6;", 3),
        ("bfe.s32 %r0, 0xF00, 8, 4;", -1),
        ("bfi.b32 %r0, 0xAB, 0x1111, 4, 4;", 0x11B1),
        ("prmt.b32 %r0, 0x83020100, 0x07060504, 0xB741;", 0xFF070401),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0xE4;", 0xE4),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;", 0x3F803F82),
        ("mul.rn.f16x2 %r0, 0x00014000, 0x58004200;", 0x00804600),
        ("max.s16x2 %r0, 0xFFFF0005, 0x00010002;", 0x00010005),
        ("min.f32 %r0, 0f40000000, 0f7FFFFFFF, 0f3F800000;", 0x3F800000),
        ("mul.ftz.f32 %r0, 0f00000001, 0f7F000000;", 0),
        ("shfl.sync.bfly.b32 %r0, %thread, 5, 31, -1;", 5),
        ("activemask.b32 %r0;", -1),
        ("setp.ge.u32 %p, %thread, 3; @%p bra ON; activemask.b32 %r0; ON:", 7),
        ("shfl.sync.up.b32 %r0, %thread, 1, 0, -1;", 0),
        ("setp.lt.u32 %p, %thread, 3; vote.sync.ballot.b32 %r0, %p, -1;", 7),
        (
            "mov.u32 %r0, 0; @%first bra ON; mov.u32 %r0, 1; ON: redux.sync.add.u32 %r0, %r0, -1;",
            31,
        ),
    ],
)
def test_corner_values(body, expected):
    words, _ = execute(body + "@%first st.global.u32 [%buffer], %r0;")
    assert words[0] == expected % 2**32


def test_narrow_formats_agree_with_torch():
    codes = torch.arange(256, dtype=torch.uint8)
    np.testing.assert_array_equal(number_formats.E4M3, codes.view(torch.float8_e4m3fn).float())
    values = torch.linspace(-448, 448, 2**16 + 1) * torch.tensor([[1], [2**-12]])
    for kind, dtype in (("e4m3", torch.float8_e4m3fn), ("bf16", torch.bfloat16)):
        rounded = number_formats.widen(number_formats.narrow(values.numpy(), kind), kind)
        np.testing.assert_array_equal(rounded, values.to(dtype).float())
