// Copies by the Tensor Memory Accelerator (TMA) of sm_90 and later.
#pragma once

#include "common/tensors.cuh"
#include "sm90/pipeline.cuh"

namespace kg {

inline void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Both are multiples of 16.
inline void bulk_prefetch_to_l2(u64 address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Copies one box of a tensor of rank 4, and counts its bytes at `arrival`. What lies outside the tensor becomes zeros.
inline void tma_load(u32 destination, const TensorMap& map, const int (&at)[4], Mbarrier arrival) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(destination),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(arrival.address)
      : "memory");
}

}  // namespace kg
