"""A pytest plug-in that makes CUDA 12's bindings use NVRTC 12 beside a CUDA 13 build of torch.

Importing that torch loads NVRTC 13, and the bindings keep to the latest one that is loaded. So they
must choose before torch is imported. A CPU build loads none, which leaves the choice to the
library's own code.
"""

import ctypes
import importlib.metadata

from cuda.bindings import nvrtc

if not importlib.metadata.version("torch").endswith("+cpu"):
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    ctypes.CDLL(str(next(file for file in files if file.name == "libnvrtc.so.12").locate()))
    nvrtc.nvrtcVersion()
