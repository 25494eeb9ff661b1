"""Finds what the library remembers within a process, for the `fresh_caches` fixture to clear.

Compiled and loaded binaries stay, since they depend on nothing that a test patches.
"""

import importlib
import pkgutil

from hybrid_fp4 import dispatch
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.dispatch import notices, runners, verdicts
from hybrid_fp4.gpumode import fast_path
from hybrid_fp4.ptx_kernels.runtime import compiler
from hybrid_fp4.triton_kernels import versions


def _clearers_in(module):
    for value in vars(module).values():
        if isinstance(value, Memo):
            yield value.clear
        elif hasattr(value, "cache_clear") and value.__module__ == module.__name__:
            yield value.cache_clear


_DISPATCH_MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.iter_modules(dispatch.__path__, f"{dispatch.__name__}.")
]
# These are looked up once, before any test runs, so that no patch can hide a cache.
_CLEARERS = [
    *(clear for module in _DISPATCH_MODULES for clear in _clearers_in(module)),
    *_clearers_in(fast_path),
    *_clearers_in(versions),
    compiler.nvrtc_version.cache_clear,
    # Plain dicts and sets must be named, since they look just like constant tables.
    compiler._refused.clear,
    runners._uncheckable.clear,
    notices._warned.clear,
    verdicts._known.clear,
]


def clear_caches():
    for clear in _CLEARERS:
        clear()
