"""A GEMM on weights that keep their addresses, which costs the host little more than its launch."""

from typing import Any

import torch

from hybrid_fp4.api import eager
from hybrid_fp4.api.call import Call, Options
from hybrid_fp4.core import private
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.core.operands import ALIGNMENT, Field, Operands, is_dense
from hybrid_fp4.core.tensor import NVFP4Tensor, tensors_of
from hybrid_fp4.dispatch.plan import resolve_backend
from hybrid_fp4.dispatch.runners import runner_for

# A model's layers share entries, since in an engine each step may bring a new number of tokens.
_prepared: Memo[tuple[Any, ...], eager.Prepared] = Memo(capacity=1 << 16)
_kinds: dict[tuple[Any, ...], int] = {}


class BoundGemm:
    """A plain GEMM on the matrix `b`, or with `b2` a dual one. It has no bias.

    Weights that have moved, as those of a copy have, take the usual path.
    """

    def __init__(self, options: Options, b: NVFP4Tensor, b2: NVFP4Tensor | None) -> None:
        self._options, self._b, self._b2 = options, b, b2
        weights = [b] if b2 is None else [b, b2]
        are_dense = all(is_dense(w.data) and is_dense(w.scales) for w in weights)
        self._parts = [part for w in weights for part in tensors_of(w)]
        self._addresses = [part.data_ptr() for part in self._parts] if are_dense else None
        signature = options, *((w.shape, w.data.device, w.global_scale.ndim) for w in weights)
        self._kind = _kinds.setdefault(signature, len(_kinds))
        unused = torch.empty(0)
        words = Operands(unused, b, unused, b2).words()
        self._between_a_and_out = words[Field.A_SCALES : Field.OUT]

    def __call__(self, a: torch.Tensor) -> torch.Tensor:
        """As `eager.gemm`, for real 16-bit activations."""
        # This comes first, since a pickle's kind may be that of other weights in this process.
        if [*map(torch.Tensor.data_ptr, self._parts)] != self._addresses:
            return eager.gemm(self._call_with(a))
        key = self._kind, a.shape, a.dtype, a.device
        problem, device, (allocate,) = _prepared.get(key) or _prepared.store(
            key, eager.prepare(self._call_with(a)), 1
        )
        address = a.data_ptr()
        is_in_place = a.is_contiguous() and not address % ALIGNMENT
        is_elsewhere = a.is_cuda and device.index != private.current_device()
        if problem is None or not is_in_place or is_elsewhere:
            return eager.gemm(self._call_with(a))
        runner = runner_for(problem, device, resolve_backend(self._options.backend))
        out = allocate()
        if start := getattr(runner, "start", None):
            start([0, address, *self._between_a_and_out, out.data_ptr()])
        else:
            runner((Operands(a, self._b, out, self._b2),))
        return out

    def _call_with(self, a: torch.Tensor) -> Call:
        return Call(self._options, a, self._b, b2=self._b2)
