"""Parameter packing and the kernel cache."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybrid_fp4.core.words import Word
from hybrid_fp4.ptx_kernels.runtime import compiler, disk_cache
from hybrid_fp4.ptx_kernels.runtime.launch import Source, Struct, TensorMap
from hybrid_fp4.ptx_kernels.runtime.packing import Packer
from tests.helpers import run_python

UPLOAD = Source("common/upload.cu", (("PAYLOAD_BYTES", 64),))


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def test_parameters_are_laid_out_as_in_c():
    tensor_map = TensorMap(Word(0, 16), (1,), (), (1,))
    params = Struct((-1, Word(1, 2), Struct((tensor_map, 7)), Struct((8,), size=12), 9))
    packed = Packer(params, lambda _: lambda base: bytes([base]) * 128)([1, 2**40])
    assert packed == struct.pack("<i4xq48x128si60xi8xi48x", -1, 2**40 + 2, b"\x11" * 128, 7, 8, 9)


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
