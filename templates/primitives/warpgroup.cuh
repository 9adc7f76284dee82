// Groups of four warps on sm_90a: their registers, their barriers, and the order of their asynchronous work.
#pragma once

#include "primitives/tile_sizes.cuh"
#include "primitives/warp.cuh"

namespace kg {

// Swizzles follow the address itself, so tiles that wgmma or TMA touch need this base.
inline u32 aligned_shared_memory() {
  extern __shared__ __align__(kSwizzleBytes) char aligned_shared_bytes[];
  return static_cast<u32>(__cvta_generic_to_shared(aligned_shared_bytes));
}

inline int warpgroup_index() { return warp_uniform(warp_index() / kGroupWarps); }

// Warpgroups trade registers: some give theirs up, and others wait to take them.
template <int kCount>
void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Number 0 is that of __syncthreads.
template <int kThreads>
struct NamedBarrier {
  int number;

  void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory"); }
  void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory"); }
};

// wgmma and TMA see a thread's own writes to shared memory only after this.
inline void publish_to_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Products may read their registers only after this.
inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Emits nothing. The compiler does not know that products are asynchronous, and would move arithmetic on their sums
// across the calls above and below.
template <class Sum>
void pin(Sum& sum) {
  sum.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

template <int kSteps>
void pin_operand(u32 (&fragments)[kSteps][4]) {
#pragma unroll
  for (int word = 0; word < 4 * kSteps; ++word) asm volatile("" : "+r"(fragments[word / 4][word % 4]));
}

template <int kGroupsLeftInFlight, class Sum>
void await_products(Sum& finished) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeftInFlight) : "memory");
  pin(finished);
}

}  // namespace kg
