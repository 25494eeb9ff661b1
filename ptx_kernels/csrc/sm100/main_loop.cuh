// The leader's warp that issues the MMAs: tokens are their rows, and weights their columns.
#pragma once

#include "ptx/control.cuh"
#include "ptx/pair.cuh"
#include "sm100/work.cuh"

// Copies and MMAs of one thread run in order, so every stage uses the same scale columns.
DEVICE void multiply_stage(uint32_t stage, Tensor tensor, uint32_t round, int first_column,
                           bool is_first) {
  const SharedDescriptor codes = SharedDescriptor::swizzled_tile(stage);
  const SharedDescriptor atoms = SharedDescriptor::scale_atom(stage);
  // A narrow tile may start halfway through its atom, whose columns hold 32 rows each.
  const uint32_t columns_into_atom = uint32_t(first_column) % kAtomRows / 32;
#pragma unroll
  for (int slice = 0; slice < kStageAtoms; ++slice) {
    const SharedDescriptor slice_atoms = atoms + slice * kAtomBytes;
    copy_scale_atom<kGroup>(tensor.token_scales(slice), slice_atoms + Stage::kTokenScalesAt);
#pragma unroll
    for (int index = 0; index < kMatrices * kWeightAtomRows; ++index) {
      const int which = index / kWeightAtomRows, atom_row = index % kWeightAtomRows;
      copy_scale_atom<kGroup>(tensor.weight_scales(slice, which, atom_row),
                              slice_atoms + Stage::weight_scales_at(which, atom_row));
    }
  }
#pragma unroll
  for (int slice = 0; slice < kStageAtoms; ++slice) {
    const SharedDescriptor slice_codes = codes + slice * kAtomDepth / 2;
#pragma unroll
    for (int which = 0; which < kMatrices; ++which) {
      multiply_nvfp4<kGroup, kColumns>(
          tensor.sums(round, which), slice_codes + Stage::kTokensAt,
          slice_codes + Stage::weights_at(which), tensor.token_scales(slice),
          tensor.weight_scales(slice, which) + columns_into_atom, slice > 0 || !is_first);
    }
  }
}

DEVICE void multiply(const Table& table, Shared shared, Tensor tensor) {
  WorkQueue queue(table);
  Ring ring;
  uint32_t round = 0;
  for (Work work; queue.next(work);) {
    if (!work.has_sums()) continue;
    const int k = table[work.tile.group].group.k;
    if (round >= Tensor::kLag) {
      const uint32_t earlier = round - Tensor::kLag;
      mbarrier_wait(shared.drained(earlier), Shared::parity_of(earlier));
    }
#pragma unroll 1
    for (int step = work.step_begin; step < work.step_end; ++step, ring.advance()) {
      mbarrier_wait(shared.full(ring.stage), ring.parity);
      // The wait acquires only within this block, and the peer wrote these scales itself.
      if (kGroup == 2 && has_padded_scales(k, step)) fence_cluster();
      tensor_fence_after_sync();
      if (elect_one()) {
        multiply_stage(shared.stage(ring.stage), tensor, round, work.tile.first_column,
                       step == work.step_begin);
        arrive_when_finished<kGroup>(shared.empty(ring.stage));
        if (step + 1 == work.step_end) arrive_when_finished<kGroup>(shared.summed(round));
      }
      __syncwarp();
    }
    ++round;
  }
}
