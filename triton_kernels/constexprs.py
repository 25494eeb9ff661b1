"""`Spec`, the one `tl.constexpr` argument of every kernel. Each value gets a binary of its own."""

from dataclasses import dataclass

from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.schedule import Schedule

_NO_EPILOGUE = Epilogue()


@dataclass(frozen=True)
class Spec:
    """Leave a field that a kernel ignores at its default, so that more calls share a binary."""

    form: str = "dense"
    a_format: str = "fp4"
    a_row_scales: bool = False
    epilogue: Epilogue = _NO_EPILOGUE
    block_m: int = 0
    """A tile's rows of `a` and of the output."""
    block_n: int = 0
    """A tile's columns of the output."""
    weight_rows: int = 0
    """`block_n`, or twice that in a dual GEMM, whose tile alternates 8 rows of `b` and of `b2`."""
    block_k: int = 0
    """Values of K in one step of the main loop."""
    split_k: int = 1
    expert_slots: int = 0
    """A power of two above the number of experts."""
    k_multiple: int = 16
    """A number that divides every K of the problem. A larger one allows wider loads."""
    n_multiple: int = 1
    """A number that divides every N of the problem. A larger one allows wider stores."""
    in_fp8: bool = False
    use_tma: bool = False
    """Whether operands are loaded through tensor descriptors."""
    flatten: bool = False
    """Whether programs are persistent, with one pipeline over all of their tiles' steps."""
    use_assembly: bool = True
    """False in Triton's interpreter, which cannot run inline PTX."""

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.block_m, self.block_n)

    def partial_bytes(self, problem: Problem) -> int:
        """The scratch memory that split-K needs for its partial sums, which are fp32."""
        if self.split_k == 1:
            return 0
        tiles = sum(self.schedule.tiles(problem, group) for group in range(len(problem.shapes)))
        return tiles * self.split_k * self.block_m * self.weight_rows * 4


def takes_whole_atoms(problem: Problem, block_m: int) -> bool:
    """Whether a tile's tokens are exactly an atom's 128 rows, so that TMA can load their scales."""
    return problem.form == "dense" and block_m == ATOM_ROWS
