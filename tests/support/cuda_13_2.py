"""A pytest plug-in that loads NVRTC 13.2, whose ptxas needs another main loop for wgmma's groups.

The bindings keep to an NVRTC that is loaded already, so this must come before torch is imported.
"""

import ctypes
import importlib.metadata

from cuda.bindings import nvrtc

files = importlib.metadata.files("nvidia-cuda-nvrtc")
ctypes.CDLL(str(next(file for file in files if file.name == "libnvrtc.so.13").locate()))
assert nvrtc.nvrtcVersion()[1:] == (13, 2)
