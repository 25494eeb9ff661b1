"""Runs a `Program` through the CUDA driver, on torch's current stream."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from cuda.bindings import driver as cuda

from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.words import allocate_scratch, call_words
from hybrid_fp4.ptx_kernels.runtime.compiler import compile_source
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source, TensorMap
from hybrid_fp4.ptx_kernels.runtime.packing import TENSOR_MAP_BYTES, MapEncoder, Packer

_SWIZZLES = {
    0: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}


class LoadedProgram:
    """A `Runner`. Calls share no mutable state, so threads and streams may overlap."""

    def __init__(self, program: Program, capability: int, device: torch.device) -> None:
        _bind_context(device.index)
        self._device = device
        self._scratch_bytes = program.scratch_bytes
        self._launches = [
            _LoadedLaunch(launch, capability, device.index) for launch in program.launches
        ]

    def __call__(self, groups: Sequence[Operands]) -> None:
        index = self._device.index
        _bind_context(index)
        scratch = allocate_scratch(self._scratch_bytes, self._device)
        words = call_words(0 if scratch is None else scratch.data_ptr(), groups)
        stream = torch._C._cuda_getCurrentRawStream(index)
        for launch in self._launches:
            launch(words, stream)


class _LoadedLaunch:
    def __init__(self, launch: Launch, capability: int, device_index: int) -> None:
        self._function = _load(launch.source, launch.shared_bytes, capability, device_index)
        self._pack = Packer(launch.params, _encoder_for)
        self._geometry = (
            launch.blocks,
            launch.threads,
            launch.shared_bytes,
            launch.cluster,
            launch.starts_early,
        )

    def __call__(self, words: Sequence[int], stream: int) -> None:
        params = ctypes.c_char_p(self._pack(words))
        config = _launch_config(*self._geometry, stream)
        _checked(*cuda.cuLaunchKernelEx(config, self._function, ctypes.addressof(params), 0))


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        raise RuntimeError(f"the CUDA driver reported {status.name}")
    return result


def _bind_context(device_index: int) -> None:
    """A new thread has no context until the CUDA runtime happens to need one."""
    if not int(_checked(*cuda.cuCtxGetCurrent())):
        _checked(*cuda.cuCtxSetCurrent(_primary_context(device_index)))


@functools.cache
def _primary_context(device_index: int) -> Any:
    return _checked(*cuda.cuDevicePrimaryCtxRetain(_checked(*cuda.cuDeviceGet(device_index))))


@functools.cache
def _load(source: Source, shared_bytes: int, capability: int, device_index: int) -> Any:
    """Modules stay loaded, since a captured graph may point into one."""
    module = _checked(*cuda.cuModuleLoadData(compile_source(source, capability).cubin))
    function = _checked(*cuda.cuModuleGetFunction(module, source.entry.encode()))
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(*cuda.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


@functools.lru_cache(maxsize=4096)
def _launch_config(
    blocks: int, threads: int, shared_bytes: int, cluster: int, starts_early: bool, stream: int
) -> Any:
    attributes = []
    if cluster > 1:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        attributes.append(attribute)
    if starts_early:
        attribute = cuda.CUlaunchAttribute()
        kinds = cuda.CUlaunchAttributeID
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cuda.CUstream(stream)
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


def _encoder_for(layout: TensorMap) -> MapEncoder:
    return functools.partial(_encode_map, layout.dims, layout.strides, layout.box, layout.swizzle)


@functools.lru_cache(maxsize=16384)
def _encode_map(
    dims: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], swizzle: int, base: int
) -> bytes:
    """The key is all that a map holds, so memory reused for another tensor cannot hit wrongly."""
    encoded = _checked(
        *cuda.cuTensorMapEncodeTiled(
            cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(dims),
            base,
            [cuda.cuuint64_t(size) for size in dims],
            [cuda.cuuint64_t(stride) for stride in strides],
            [cuda.cuuint32_t(size) for size in box],
            [cuda.cuuint32_t(1) for _ in dims],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            _SWIZZLES[swizzle],
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
