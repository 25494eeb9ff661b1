"""The fused SiLU-multiply that follows a peer's GEMM on joined gate and up weights."""

import torch
import triton
import triton.language as tl

_BLOCK = tl.constexpr(1024)


def silu_multiply(joined: torch.Tensor) -> torch.Tensor:
    """[..., 2N] -> [..., N]."""
    n = joined.shape[-1] // 2
    out = joined.new_empty(*joined.shape[:-1], n)
    _silu_multiply[(out.numel() // n, triton.cdiv(n, _BLOCK.value))](joined, out, n)
    return out


@triton.jit
def _silu_multiply(joined: tl.tensor, out: tl.tensor, n: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    gate = tl.load(joined + row * 2 * n + columns, columns < n).to(tl.float32)
    up = tl.load(joined + row * 2 * n + n + columns, columns < n).to(tl.float32)
    tl.store(out + row * n + columns, gate * tl.sigmoid(gate) * up, columns < n)
