"""Parameter packing and the kernel cache."""

import functools
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybrid_fp4.core.launch_args import Word
from hybrid_fp4.ptx_kernels.runtime import compiler, disk_cache, driver
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Source
from hybrid_fp4.ptx_kernels.runtime.packing import Packer
from hybrid_fp4.ptx_kernels.runtime.structs import Array, Bytes, Struct, TensorMap, Words
from tests.support.helpers import run_python

UPLOAD = Source("common/upload.cu", (("PAYLOAD_BYTES", 64),))


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def test_parameters_are_laid_out_as_in_c():
    tensor_map = TensorMap(Word(0, 16), (1,), (), (1,))
    params = Struct(
        Words(0, ("first", "second")),
        count=-1,
        address=Word(1, 2),
        inner=Struct(map=tensor_map, last=7),
        array=Array([8], length=3),
        number=0.5,
    )
    packed = Packer(params, lambda _, base: bytes([base]) * 128)([1, 2**40])
    wanted = 1, 2**40, -1, 2**40 + 2, b"\x11" * 128, 7, 8, 0.5
    assert packed == struct.pack("<qqi4xq32x128si60xi8xf48x", *wanted)


def test_a_packer_keeps_nothing_of_an_earlier_call():
    records = [Struct(Words(first, ("x", "y")), z=Word(0, first), n=first) for first in (3, 1)]
    pack = Packer(Struct(records=Array(records)), driver._encode_map)
    for base, x, y, u, v in ([10, 11, 12, 13, 14], [20, 21, 22, 23, 24]):
        wanted = struct.pack("<" + "qqqi4x" * 2, u, v, base + 3, 3, x, y, base + 1, 1)
        assert pack([base, x, y, u, v]) == wanted


def test_a_tensor_map_is_encoded_once_for_each_address_and_tiling(monkeypatch):
    calls = []

    def encode(kind, rank, base, dims, strides, box, steps, interleave, swizzle, *others):
        lists = (tuple(map(int, sizes)) for sizes in (dims, strides, box, steps))
        calls.append((rank, base, *lists, swizzle))
        return 0, driver.cuda.CUtensorMap()

    monkeypatch.setattr(driver.cuda, "cuTensorMapEncodeTiled", encode)
    monkeypatch.setattr(driver.cuda, "cuDriverGetVersion", lambda: (0, 13000))
    # A cache of its own keeps these maps from the tests that launch.
    monkeypatch.setattr(driver, "_encoded", functools.cache(driver._encoded.__wrapped__))
    first = TensorMap(Word(1), (64, 8), (64,), (32, 8))
    changes = {"dims": (64, 9), "strides": (80,), "box": (32, 4), "swizzle": 32}
    distinct = [(first, 256), (first, 512)]
    distinct += [(first._replace(**{name: value}), 256) for name, value in changes.items()]
    for tensor_map, base in [*distinct, (first._replace(base=Word(24)), 256)]:
        driver._encode_map(tensor_map, base)
    assert calls == [
        (2, base, dims, strides, box, (1, 1), driver._SWIZZLES[swizzle])
        for (_, dims, strides, box, swizzle), base in distinct
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"words": 1, "destination": Word(0)}, "the host lays out words otherwise"),
        ({"destination": Word(0), "words": Word(0)}, "the host lays out words otherwise"),
        ({"destination": Word(0), "count": 1}, 'no member "count"'),
    ],
)
def test_parameters_that_the_kernel_declares_otherwise_do_not_compile(fields, message):
    launch = Launch(UPLOAD, 1, 32, Struct(payload=Bytes(Array([0], length=16)), **fields))
    with pytest.raises(RuntimeError, match=message):
        compiler.compile_source(launch.source, 90)


def test_an_entry_is_made_once(cache):
    assert disk_cache.cached("key", lambda: b"first") == b"first"
    assert disk_cache.cached("key", lambda: b"second") == b"first"
    assert disk_cache.cached("other key", lambda: b"second") == b"second"


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_a_cut_off_entry_is_replaced(cache, kept):
    disk_cache.cached("key", lambda: b"first")
    (path,) = cache.iterdir()
    path.write_bytes(path.read_bytes()[:kept])
    assert disk_cache.cached("key", lambda: b"second") == b"second"
    assert disk_cache.cached("key", lambda: b"third") == b"second"


def test_a_folder_that_cannot_be_written_is_no_error(cache):
    cache.write_text("a file in the folder's place stops even root")
    assert disk_cache.cached("key", lambda: b"first") == b"first"


def test_a_changed_header_is_compiled_again(cache, monkeypatch):
    compile_anew = compiler.compile_source.__wrapped__
    compile_anew(UPLOAD, 90)
    changed = compiler._headers() | {"common/base.cuh": "#error changed"}
    monkeypatch.setattr(compiler, "_headers", lambda: changed)
    with pytest.raises(RuntimeError, match="#error directive: changed"):
        compile_anew(UPLOAD, 90)


def test_eight_processes_at_once(cache):
    script = f"""
from hybrid_fp4.ptx_kernels.runtime.compiler import Source, compile_source
print(compile_source({UPLOAD!r}, 90).cubin.hex())
"""
    with ThreadPoolExecutor(8) as pool:
        cubins = set(pool.map(lambda _: run_python("-c", script), range(8)))
    assert len(cubins) == 1
    assert len(list(cache.iterdir())) == 1
