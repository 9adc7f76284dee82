// Barriers in shared memory that count arrivals and bytes, and the rings of buffers that they guard. sm_90 and later.
#pragma once

#include "primitives/integers.cuh"

namespace kg {

// All lanes of a warp call its functions together, and the warp counts as one arrival.
struct Mbarrier {
  static constexpr int kBytes = 8;

  u32 address;

  // By one thread, which then calls publish_barriers().
  void init(int warps) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(warps) : "memory");
  }

  void arrive() const {
    __syncwarp();
    asm volatile(
        "{ .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address)
        : "memory");
  }

  // The phase then also waits for this many bytes of bulk copies.
  void arrive_expecting(int bytes) const {
    asm volatile(
        "{ .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; }" ::"r"(
            address),
        "r"(bytes)
        : "memory");
    __syncwarp();
  }

  void wait(u32 phase_parity) const {
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra.uni again; }" ::
            "r"(address),
        "r"(phase_parity)
        : "memory");
  }
};

// A barrier of the block must follow.
inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// One warp's place in a ring of buffers, which some warps fill and others read. Each warp takes every stage in turn.
template <int kStages>
class Ring {
 public:
  static constexpr int kBytes = 2 * kStages * Mbarrier::kBytes;

  explicit Ring(u32 barriers) : barriers_(barriers) {}

  void init(int filling_warps, int reading_warps) const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      Mbarrier{barriers_ + stage * Mbarrier::kBytes}.init(filling_warps);
      Mbarrier{barriers_ + (kStages + stage) * Mbarrier::kBytes}.init(reading_warps);
    }
  }

  u32 stage() const { return turn_ % kStages; }
  Mbarrier filled() const { return {barriers_ + stage() * Mbarrier::kBytes}; }

  // On the first lap this asks for the phase before the first, which counts as over.
  void wait_until_free() const { freed().wait(lap() ^ 1); }
  void wait_until_filled() const { filled().wait(lap()); }
  void advance() { ++turn_; }

  void release() {
    freed().arrive();
    advance();
  }

 private:
  u32 lap() const { return turn_ / kStages % 2; }
  Mbarrier freed() const { return {barriers_ + (kStages + stage()) * Mbarrier::kBytes}; }

  u32 barriers_;
  u32 turn_ = 0;
};

}  // namespace kg
