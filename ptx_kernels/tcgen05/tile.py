"""A tile's shape, and the shared memory that it needs. `csrc/tcgen05/layout.cuh` asserts it."""

from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.scale_layout import ATOM_BYTES, ATOM_K, ATOM_ROWS
from hybrid_fp4.core.schedule import Schedule

BLOCK_K = 256
ROW_BYTES = BLOCK_K // 2
ATOM_ROW_BYTES = BLOCK_K // ATOM_K * ATOM_BYTES
TMEM_LANES = 128
EPILOGUE_WARPS = 4

_SPLIT_CHUNK_COLUMNS = 16
_BARRIER_BYTES = 8


class TileConfig(NamedTuple):
    """`block_m` tokens by `block_n` rows of each weight matrix."""

    block_m: int
    block_n: int
    swap_ab: bool = False
    """Whether the weights are the MMA's rows. The tokens are then its columns, and may be few."""

    @property
    def cta_group(self) -> int:
        """CTAs that share each MMA."""
        return (self.block_n if self.swap_ab else self.block_m) // TMEM_LANES

    @property
    def mma_n(self) -> int:
        return self.block_m if self.swap_ab else self.block_n

    @property
    def token_box_rows(self) -> int:
        """A CTA loads and multiplies its tokens in multiples of this."""
        return min(self.block_m, 32) if self.swap_ab else TMEM_LANES

    @property
    def splits(self) -> tuple[int, ...]:
        """How many CTAs may split K. Wider tiles have no room for the partial sums."""
        if self.swap_ab:
            return (1, 2, 3, 4, 6, 8) if self.block_m <= 64 else (1,)
        return {(128, 64): (1, 2, 4, 8), (128, 128): (1, 2, 3, 4)}.get(self[:2], (1,))

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.block_m, self.block_n, 1 if self.swap_ab else ATOM_ROWS)

    def weight_bytes(self, matrices: int) -> int:
        """The weights' bytes in one CTA's stage, with their scales."""
        codes = self.block_n // self.cta_group * ROW_BYTES
        return matrices * (codes + ceil_div(self.block_n, ATOM_ROWS) * ATOM_ROW_BYTES)

    def stage_bytes(self, matrices: int) -> int:
        tokens = self.block_m // self.cta_group
        # The scales of up to 64 tokens take half an atom for each MMA.
        scales = ATOM_ROW_BYTES // 2 * ceil_div(tokens, ATOM_ROWS // 2)
        return self.weight_bytes(matrices) + tokens * ROW_BYTES + scales

    def partial_slots(self, splits_k: bool) -> int:
        """Enough for every split, so that all of them share one binary."""
        chunks = EPILOGUE_WARPS * self.mma_n // _SPLIT_CHUNK_COLUMNS
        return splits_k * max(ceil_div(chunks, split) * (split - 1) for split in self.splits)

    def smem_bytes(self, matrices: int, splits_k: bool, stages: int) -> int:
        slot_bytes = matrices * _SPLIT_CHUNK_COLUMNS * 32 * 4
        # Two for each stage, four for tmem, one for each epilogue warp, and tmem's base address.
        barriers = 2 * stages + 4 + EPILOGUE_WARPS + 1
        return (
            stages * self.stage_bytes(matrices)
            + self.partial_slots(splits_k) * slot_bytes
            + barriers * _BARRIER_BYTES
        )

    def stages(self, matrices: int, splits_k: bool, room: int) -> int:
        fixed = self.smem_bytes(matrices, splits_k, 0)
        return (room - fixed) // (self.smem_bytes(matrices, splits_k, 1) - fixed)
