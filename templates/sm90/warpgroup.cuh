// Warpgroups on sm_90a: their registers, their named barriers, and ping-pong between them.
#pragma once

#include "common/tile_sizes.cuh"
#include "common/warp.cuh"

namespace kg {

// Swizzles follow the address itself, so tiles that wgmma or TMA touch need this base.
inline u32 aligned_shared_memory() {
  extern __shared__ __align__(kSwizzleBytes) char aligned_shared_bytes[];
  return static_cast<u32>(__cvta_generic_to_shared(aligned_shared_bytes));
}

inline int warpgroup_index() { return warp_uniform(warp_index() / kWarpgroupWarps); }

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
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True for any value that is not negative. ptxas cannot know that, so it must compute the value before whatever depends
// on the result. Left to itself it moves a softmax behind the wait for the wgmma that it should overlap.
inline bool once_computed(float never_negative) { return !any_lane(never_negative < 0); }

// A loop that never repeats, which ends a basic block. Within one, ptxas starts work early as if a role that gave up
// registers still had them, and then spills. The value is the same in all lanes.
inline void scheduling_barrier(u32 never_zero) {
  asm volatile("{ .reg .pred zero; again: setp.eq.u32 zero, %0, 0; @zero nanosleep.u32 0; @zero bra.uni again; }" ::"r"(
                   never_zero)
               : "memory");
}

// Ping-pong, as in FlashAttention-3 (Shah et al., 2024): warpgroups start their products in turn.
// Left alone they would fall into step, and all do their softmax at once.
// It uses the named barriers from 1 to kGroups.
template <int kGroups>
struct PingPong {
  int group;

  void begin() const {
    if (group == kGroups - 1) pass();
  }
  void wait() const {
    if constexpr (kGroups > 1) barrier_of(group).sync();
  }
  void pass() const {
    if constexpr (kGroups > 1) barrier_of(group == kGroups - 1 ? 0 : group + 1).arrive();
  }
  void end() const {
    if (group == 0) wait();
  }

 private:
  static NamedBarrier<2 * kWarpgroupThreads> barrier_of(int owner) { return {1 + owner}; }
};

}  // namespace kg
