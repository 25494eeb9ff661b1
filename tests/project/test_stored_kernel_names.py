"""Tuning tables store kernel names, so each name that a release had must still lead to a kernel."""

import pytest

from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import registry, tuning


def with_splits(names, *splits):
    return {name + suffix for name in names.split() for suffix in ("", *(f"_k{s}" for s in splits))}


TRITON_KERNELS = (
    with_splits("decode_16x64 decode_64x128", 4, 8)
    | with_splits("decode_128x128", 2, 4)
    | with_splits("scaled_16x128 scaled_64x128", 4)
    | {"decode_64x64", "decode_128x256", "scaled_128x128"}
)
HOPPER_KERNELS = (
    with_splits(
        """mma_8x128_fused mma_8x192_fused mma_8x256_fused
        mma_16x128_fused mma_16x192_fused mma_16x256_fused
        wgmma_32x128_fused wgmma_32x192_fused wgmma_64x128_fused
        wgmma_64x128 wgmma_96x128 wgmma_128x128 wgmma_192x128 wgmma_256x128
        wgmma_64x192 wgmma_96x192 wgmma_128x192 wgmma_96x256""",
        *(2, 3, 4, 6, 8),
    )
    | {f"direct_8x32_w{warps}" for warps in (2, 4, 8, 16)}
    | {f"direct_8x64_w{warps}" for warps in (2, 4, 8)}
    | {f"direct_16x32_w{warps}" for warps in (4, 8, 16)}
    | {f"direct_16x64_w{warps}" for warps in (4, 8)}
)
BLACKWELL_KERNELS = (
    with_splits("tcgen05_128x64", 2, 4, 8)
    | {"tcgen05_128x128", "tcgen05_128x256"}
    | {f"tcgen05_256x{n}_pair" for n in (64, 128, 256)}
)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120"])
def test_a_table_with_every_released_name(arch, monkeypatch, tmp_path):
    ptx = {"sm_90": HOPPER_KERNELS, "sm_100": BLACKWELL_KERNELS, "sm_103": BLACKWELL_KERNELS}
    names = TRITON_KERNELS | ptx.get(arch, set())
    monkeypatch.setenv("HYBRID_FP4_CACHE", str(tmp_path))
    tuning.update_table(tuning.user_table_path("Card"), "Card", {n: {n: 1.0} for n in names})
    entries = tuning.entries_for("Card")
    assert set(entries) == names
    known = registry.kernels_by_name(ARCHITECTURES[arch])
    assert [name for times in entries.values() for name in times if name not in known] == []
