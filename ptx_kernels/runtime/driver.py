"""Runs a `Program` through the CUDA driver, on torch's current stream."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda

from hybrid_fp4.core import private
from hybrid_fp4.core.errors import ClusterTooLargeError, UnsupportedError
from hybrid_fp4.core.launch_args import call_words
from hybrid_fp4.core.locks import cache_once
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.ptx_kernels.runtime.compiler import compile_source, nvrtc_version
from hybrid_fp4.ptx_kernels.runtime.launch import Program, Source
from hybrid_fp4.ptx_kernels.runtime.packing import Packer
from hybrid_fp4.ptx_kernels.runtime.structs import TENSOR_MAP_BYTES, TensorMap

_SWIZZLES = {
    0: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_FIRST_DRIVERS = {12: 530, 13: 580}
_LAST_FAULTY_DRIVER = 13030
_SMALL_TENSOR_BYTES = 128 << 10
_FAULTY_BIT = 85

_BYTES = cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8
_NOT_INTERLEAVED = cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE
_L2_256B = cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B
_ZERO_FILL = cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE

# Making these wrappers would be most of the cost of encoding a tensor map.
_uint64 = functools.lru_cache(maxsize=4096)(cuda.cuuint64_t)
_uint32 = functools.cache(cuda.cuuint32_t)


class _ReadyLaunch(NamedTuple):
    config: Any
    function: Any
    params_address: int
    params: ctypes.c_char_p
    """Keeps the memory at that address alive."""


# A model's calls recur with the same addresses. The key is all that the launches depend on, so
# memory reused for another tensor cannot hit wrongly.
_ready: Memo[tuple[Any, ...], list[_ReadyLaunch]] = Memo(capacity=1 << 17)


class LoadedProgram:
    """A `Runner`. Calls share no mutable state, so threads and streams may overlap."""

    def __init__(self, program: Program, capability: int, device: torch.device) -> None:
        _require_driver()
        _bind_context(device.index)
        self._device_index = device.index
        self._scratch_bytes = program.scratch_bytes
        self._launches = [
            (
                _load(
                    launch.source,
                    launch.smem_bytes,
                    launch.smem_carveout,
                    capability,
                    device.index,
                ),
                (launch.blocks, launch.threads, launch.smem_bytes, launch.cluster),
                launch.use_pdl,
                Packer(launch.params, _encode_map),
            )
            for launch in program.launches
        ]

    def __call__(self, groups: Sequence[Operands]) -> None:
        self.start(call_words(0, groups))

    def start(self, words: list[int]) -> None:
        """Launches on the current stream of the current device. Word 0 is filled in here."""
        context = _bind_context(self._device_index)
        stream = private.current_stream(self._device_index)
        if not self._scratch_bytes:
            return self._launch(words, context, stream)
        # From torch's allocator, without the cost of a tensor. It may be returned as soon as the
        # launches are queued, since torch reuses it only on the same stream.
        words[0] = private.allocate(self._scratch_bytes, stream)
        try:
            self._launch(words, context, stream)
        finally:
            torch.cuda.caching_allocator_delete(words[0])

    def _launch(self, words: Sequence[int], context: int, stream: int) -> None:
        key = (self, context, stream, *words)
        launches = _ready.get(key)
        if launches is None:
            launches = _ready.store(key, self._prepare(words, context, stream), len(key))
        for config, function, params_address, _ in launches:
            (status,) = cuda.cuLaunchKernelEx(config, function, params_address, 0)
            if status:
                _checked(status)

    def _prepare(self, words: Sequence[int], context: int, stream: int) -> list[_ReadyLaunch]:
        launches = []
        for function, geometry, use_pdl, pack in self._launches:
            _, threads, smem_bytes, cluster = geometry
            if cluster > 1 and not _fits(function, threads, smem_bytes, cluster, context, stream):
                raise ClusterTooLargeError(f"these SMs cannot hold a cluster of {cluster} CTAs")
            config = _launch_config(*geometry, use_pdl, stream)
            params = ctypes.c_char_p(pack(words))
            launches.append(_ReadyLaunch(config, function, ctypes.addressof(params), params))
        return launches


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        raise RuntimeError(f"the CUDA driver reported {status.name}")
    return result


def _driver_version() -> int:
    """The latest CUDA that the driver supports, such as 12080 for 12.8."""
    return _checked(*cuda.cuDriverGetVersion())


def _require_driver() -> None:
    """A driver loads the cubins of any NVRTC whose major version is no later than its own."""
    needed, present = nvrtc_version()[0], _driver_version() // 1000
    if present < needed:
        raise UnsupportedError(
            f"NVRTC compiles for CUDA {needed}, and the driver has {present}: install driver "
            f"{_FIRST_DRIVERS[needed]} or later, or a build of torch for CUDA {present}"
        )


def _bind_context(device_index: int) -> int:
    """Returns the current context. A new thread has none until the CUDA runtime needs one."""
    status, context = cuda.cuCtxGetCurrent()
    if status or not (handle := int(context)):
        _checked(*cuda.cuCtxSetCurrent(_primary_context(device_index)))
        return int(_primary_context(device_index))
    return handle


@functools.cache
def _primary_context(device_index: int) -> Any:
    return _checked(*cuda.cuDevicePrimaryCtxRetain(_checked(*cuda.cuDeviceGet(device_index))))


@cache_once()
def _load(
    source: Source,
    smem_bytes: int,
    smem_carveout: int | None,
    capability: int,
    device_index: int,
) -> Any:
    """Modules stay loaded, since a captured graph may point into one."""
    module = _checked(*cuda.cuModuleLoadData(compile_source(source, capability).cubin))
    function = _checked(*cuda.cuModuleGetFunction(module, source.entry.encode()))
    attributes = cuda.CUfunction_attribute
    limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(*cuda.cuFuncSetAttribute(function, limit, smem_bytes))
    if smem_carveout is not None:
        carve_out = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _checked(*cuda.cuFuncSetAttribute(function, carve_out, smem_carveout))
    return function


@functools.lru_cache(maxsize=4096)
def _launch_config(
    blocks: int, threads: int, smem_bytes: int, cluster: int, use_pdl: bool, stream: int
) -> Any:
    attributes = []
    if cluster > 1:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        attributes.append(attribute)
    if use_pdl:
        attribute = cuda.CUlaunchAttribute()
        kinds = cuda.CUlaunchAttributeID
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = smem_bytes
    config.hStream = cuda.CUstream(stream)
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


@functools.lru_cache(maxsize=4096)
def _fits(
    function: Any, threads: int, smem_bytes: int, cluster: int, context: int, stream: int
) -> bool:
    """Whether the stream's SMs can hold a cluster. The default stream has the context's SMs."""
    config = _launch_config(cluster, threads, smem_bytes, cluster, False, stream)
    return _checked(*cuda.cuOccupancyMaxActiveClusters(function, config)) > 0


def _encode_map(tensor_map: TensorMap, base: int) -> bytes:
    # Which word holds the address is no part of a map, so it stays out of the caches' keys.
    return _encoded(tensor_map[1:], base)


@functools.lru_cache(maxsize=16384)
def _encoded(tiling: tuple[Any, ...], base: int) -> bytes:
    """A weight's map outlasts the other addresses of its calls. The key covers all its fields."""
    rank, arguments, span = _map_arguments(*tiling)
    encoded = _checked(*cuda.cuTensorMapEncodeTiled(_BYTES, rank, base, *arguments))
    return _mended(ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES), span)


@functools.lru_cache(maxsize=4096)
def _map_arguments(
    dims: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...], swizzle: int
) -> tuple[int, tuple[Any, ...], int]:
    """The rank, the driver's arguments after the address, and the bytes that the tensor spans."""
    arguments = (
        list(map(_uint64, dims)),
        list(map(_uint64, strides)),
        list(map(_uint32, box)),
        [_uint32(1)] * len(dims),
        _NOT_INTERLEAVED,
        _SWIZZLES[swizzle],
        _L2_256B,
        _ZERO_FILL,
    )
    steps = zip(dims, (1, *strides), strict=True)
    return len(dims), arguments, 1 + sum((size - 1) * stride for size, stride in steps)


def _mended(encoded: bytes, span: int) -> bytes:
    """The driver may set a bit that is wrong for a small tensor with gaps, and Blackwell then
    faults. CUTLASS clears it up to CUDA 13.1, but the fault is also reported for 13.2 and 13.3."""
    if span >= _SMALL_TENSOR_BYTES or _driver_version() > _LAST_FAULTY_DRIVER:
        return encoded
    mended = bytearray(encoded)
    mended[_FAULTY_BIT // 8] &= ~(1 << _FAULTY_BIT % 8)
    return bytes(mended)
