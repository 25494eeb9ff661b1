"""What gets installed."""

import shutil
import tomllib
import zipfile

import pytest

from tests.support.helpers import ROOT, run_python

FOLDERS = ("hybrid_fp4", "dispatch", "ptx_kernels", "triton_kernels")


def installed_files():
    """Each source file's path in a wheel, and here."""
    for folder in FOLDERS:
        prefix = "" if folder == "hybrid_fp4" else "hybrid_fp4/"
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".cu", ".cuh", ".json", ".typed"):
                yield prefix + path.relative_to(ROOT).as_posix(), path


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {name.rpartition("/")[0] for name, path in installed_files() if path.suffix == ".py"}
    assert set(listed) == {folder.replace("/", ".") for folder in folders}


def test_importing_compiles_nothing(tmp_path):
    script = """
import sys, torch
before = set(sys.modules)
import hybrid_fp4
hybrid_fp4.explain("gemm", 1, 8, 32, arch="sm_90")
assert not torch.cuda.is_initialized()
print([name for name in set(sys.modules) - before if name.split(".")[0] in ("triton", "cuda")])
"""
    assert run_python("-c", script, HYBRID_FP4_CACHE=tmp_path) == "[]\n"
    assert not list(tmp_path.iterdir())


def test_a_checkout_with_no_symbolic_links(tmp_path):
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True)
    for folder in FOLDERS[1:]:
        link = tmp_path / "hybrid_fp4" / folder
        link.unlink()
        link.write_text(f"../{folder}")
    script = """
import sys
# An editable install would find the folders in its own checkout.
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
import hybrid_fp4 as fp4
card = "NVIDIA H100 80GB HBM3"
assert "measured" in fp4.explain("gemm", 128, 4096, 7168, arch="sm_90", gpu=card).reason
print(fp4.dispatch.__file__, fp4.ptx_kernels.__file__, fp4.triton_kernels.__file__)
"""
    files = run_python("-c", script, cwd=tmp_path).split()
    assert files == [str(tmp_path / folder / "__init__.py") for folder in FOLDERS[1:]]


@pytest.mark.parametrize("steps", [["--wheel"], []], ids=["from the tree", "from an sdist"])
def test_a_wheel_works_outside_the_checkout(tmp_path, steps):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    run_python("-m", "build", "--no-isolation", *steps, cwd=source)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert shipped == {name for name, _ in installed_files()}

    script = """
import hybrid_fp4
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch.plan import choose
problem, target = parse_shape("2048x2048x512"), ARCHITECTURES["sm_90"]
assert "wgmma" in choose(problem, target, "ptx").kernel.build(problem, target)[-1].ptx
print(hybrid_fp4.__file__)
"""
    assert run_python("-c", script, cwd=site).startswith(str(site))
