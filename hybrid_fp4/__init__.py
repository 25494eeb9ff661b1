"""NVFP4 block-scaled matrix products for PyTorch."""

import os as _os

# With core.symlinks=false, git writes the links to the three outer folders as plain files.
if _os.path.isfile(_os.path.join(__path__[0], "dispatch")):
    __path__.append(_os.path.dirname(__path__[0]))

from hybrid_fp4 import gpumode, nn, old_pickles  # noqa: F401
from hybrid_fp4.api.explain import explain
from hybrid_fp4.api.gemm import dual_gemm, gemm, grouped_dual_gemm, grouped_gemm
from hybrid_fp4.api.quantize import concat, quantize
from hybrid_fp4.convert import peft_hooks as _peft_hooks  # noqa: F401
from hybrid_fp4.convert.quantize_model import quantize_model
from hybrid_fp4.core.epilogue import ClampedSwiGLU
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.scale_layout import from_blocked, to_blocked
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.core.version import __version__
from hybrid_fp4.hf.dequantize import dequantize_model
from hybrid_fp4.hf.load import load_model, register_with_transformers
from hybrid_fp4.warming import warmup

__all__ = [
    "ClampedSwiGLU",
    "NVFP4Tensor",
    "UnsupportedError",
    "__version__",
    "concat",
    "dequantize_model",
    "dual_gemm",
    "explain",
    "from_blocked",
    "gemm",
    "gpumode",
    "grouped_dual_gemm",
    "grouped_gemm",
    "load_model",
    "nn",
    "quantize",
    "quantize_model",
    "register_with_transformers",
    "to_blocked",
    "warmup",
]
