"""What is to be computed, without the data. Kernels are chosen and cached by this."""

from typing import Any, NamedTuple

from hybrid_fp4.core.epilogue import Epilogue

Shape = tuple[int, int, int]
"""M, N, K."""

A_FORMATS = ("fp4", "fp16", "bf16")
OPS = {
    "gemm": (False, False),
    "dual_gemm": (False, True),
    "grouped_gemm": (True, False),
    "grouped_dual_gemm": (True, True),
}
"""Each public GEMM: whether it is grouped, and whether it is dual."""

# Within these limits, kernels may count rows, tiles and the bytes of a row with 32 bits.
MAX_ROWS = 1 << 30
"""The most rows in `a`, and the most in the weights, counted over all matrices of a stack."""
MAX_K = 1 << 20
MAX_VALUES = 1 << 37
"""The most values in each of `a`, the weights and the output."""
MAX_BATCH = 1 << 20
MAX_GROUPS = 4096


class Problem(NamedTuple):
    """A GEMM with no zero dimension. `form` says how rows of `a` meet weights:

    - "dense": `count` matrices on both sides, all of the one shape;
    - "list": one pair of matrices for each of `shapes`;
    - "experts": M rows in all, which device offsets share out among `count` weight matrices.
    """

    form: str
    shapes: tuple[Shape, ...]
    count: int = 1  # type: ignore[assignment]
    epilogue: Epilogue = Epilogue()
    a_format: str = "fp4"
    a_row_gap: int = 0
    """Unused rows of `a.data` after each matrix of a stack."""
    a_row_scales: bool = False
    """Whether `a`, or any `a` of a list, has a global scale per row."""
    allow_fp8: bool = False
    """Whether a kernel may round both operands to e4m3."""
    a_picks: int = 0
    """If not zero, the kernel gathers its tokens, each of which picked this many experts.

    `a` then holds each token only once, rather than once for each pick. After the experts' ends,
    `offsets` lists the token that each of the M rows comes from. See `dispatch/moe.py`.
    """
    quantizes_out: bool = False
    """Whether the result is wanted in NVFP4. The kernel is chosen as if it were not. See
    `dispatch/nvfp4_output.py`."""

    @property
    def a_gathered(self) -> bool:
        return self.a_picks > 0

    @property
    def dual(self) -> bool:
        return self.epilogue.gated

    @property
    def op(self) -> str:
        """The public function that computes this problem."""
        name = "dual_gemm" if self.dual else "gemm"
        return name if self.form == "dense" else f"grouped_{name}"

    @property
    def batches(self) -> int:
        """The number of matrices in `a`, and in the output."""
        return self.count if self.form == "dense" else 1

    @property
    def tokens_per_matrix(self) -> float:
        """The mean number of tokens that meet one weight matrix."""
        matrices = self.count if self.form == "experts" else len(self.shapes)
        return sum(m for m, _, _ in self.shapes) / max(matrices, 1)

    @property
    def flops(self) -> int:
        return 2 * (1 + self.dual) * self.batches * sum(m * n * k for m, n, k in self.shapes)

    @property
    def activation_values(self) -> int:
        return self.batches * sum(m * k for m, _, k in self.shapes)

    def with_epilogue(self, **changes: Any) -> "Problem":
        return self._replace(epilogue=self.epilogue._replace(**changes))

    def with_m(self, m: int) -> "Problem":
        """The same problem with another M. It must not be a list."""
        ((_, n, k),) = self.shapes
        return self._replace(shapes=((m, n, k),))

    def ungathered(self) -> "Problem":
        """The same GEMM, where `a` holds a copy of each token for each of its picks."""
        return self._replace(a_picks=0)

    def unquantized(self) -> "Problem":
        """The same GEMM, with a result of floats."""
        return self._replace(quantizes_out=False) if self.quantizes_out else self

    def __str__(self) -> str:
        """The op and sizes, such as `gemm 128x7168x2048` or `grouped_gemm [8,24]x512x256`."""
        sizes = "x".join(
            str(column[0]) if len(set(column)) == 1 else f"[{','.join(map(str, column))}]"
            for column in zip(*self.shapes, strict=True)
        )
        if self.form == "experts":
            sizes += f" E={self.count}"
        elif self.form == "list" and len(set(self.shapes)) == 1:
            sizes += f" G={len(self.shapes)}"
        elif self.count > 1:
            sizes += f" L={self.count}"
        return f"{self.op} {sizes}"


class MoeProblem(NamedTuple):
    """An MoE layer without its data. Both GEMMs have a row for each pick."""

    gate_up: Problem
    down: Problem
    top_k: int
