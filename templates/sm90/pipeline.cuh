// Producer-consumer pipelines on sm_90 and later: stages in shared memory, each guarded by a "full" and an "empty"
// mbarrier, as in the pipelines of CUTLASS.
#pragma once

#include "common/integers.cuh"
#include "common/shared_tile.cuh"
#include "sm90/warpgroup.cuh"

namespace kg {

// All lanes of a warp call its functions together, and the warp counts as one arrival.
struct Mbarrier {
  static constexpr int kBytes = 8;

  u32 address;

  // By one thread, which then calls fence_mbarrier_init().
  void init(int warps) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(warps) : "memory");
  }

  // By one thread, after the last use, if the memory is to be used again.
  void invalidate() const { asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address) : "memory"); }

  // This and wait() work from sm_80 on.
  void arrive() const {
    __syncwarp();
#if __CUDA_ARCH__ < 900
    if (lane_index() == 0)
      asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
#else
    asm volatile(
        "{ .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address)
        : "memory");
#endif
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

  // The phase then also waits for the warp's cp.async copies so far.
  void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    arrive();
  }

  void wait(u32 phase_parity) const {
#if __CUDA_ARCH__ < 900
    asm volatile(
        "{ .reg .pred over; again: mbarrier.test_wait.parity.shared.b64 over, [%0], %1; @!over nanosleep.u32 20; "
        "@!over bra.uni again; }" ::"r"(address),
        "r"(phase_parity)
        : "memory");
#else
    asm volatile(
        "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra.uni again; }" ::
            "r"(address),
        "r"(phase_parity)
        : "memory");
#endif
  }
};

// A barrier of the block must follow.
inline void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// One warp's place in a pipeline, whose stages producer warps fill and consumer warps read. Each takes them in order.
template <int kStages>
class Pipeline {
 public:
  static constexpr int kBytes = 2 * kStages * Mbarrier::kBytes;

  explicit Pipeline(u32 barriers) : barriers_(barriers) {}

  void init(int producer_warps, int consumer_warps) const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      Mbarrier{barriers_ + stage * Mbarrier::kBytes}.init(producer_warps);
      Mbarrier{barriers_ + (kStages + stage) * Mbarrier::kBytes}.init(consumer_warps);
    }
  }

  u32 stage() const { return count_ % kStages; }
  Mbarrier full() const { return {barriers_ + stage() * Mbarrier::kBytes}; }

  // The first time round, this asks for the phase before the first, which counts as over.
  void wait_empty() const { empty().wait(phase() ^ 1); }
  void wait_full() const { full().wait(phase()); }
  void advance() { ++count_; }

  void release() {
    empty().arrive();
    advance();
  }

 protected:
  u32 phase() const { return count_ / kStages % 2; }
  Mbarrier empty() const { return {barriers_ + (kStages + stage()) * Mbarrier::kBytes}; }

  u32 barriers_;
  u32 count_ = 0;
};

// A pipeline whose stages are shared tiles, which wgmma reads.
template <class TileType, int kStages, int kStageBytes = TileType::kBytes>
class TilePipeline : public Pipeline<kStages> {
 public:
  using Tile = TileType;

  // Both are offsets in shared memory.
  TilePipeline(int barriers, int tiles)
      : Pipeline<kStages>(aligned_shared_memory() + barriers), first_tile_(aligned_shared_memory() + tiles) {}

  Tile tile() const { return {first_tile_ + this->stage() * kStageBytes}; }

  // For a consumer that advances before it is done with a stage.
  TilePipeline previous() const {
    TilePipeline earlier = *this;
    --earlier.count_;
    return earlier;
  }

  // The same place in a pipeline with other barriers, which follow these. Each may guard its own part of the tiles.
  TilePipeline sibling(int index) const {
    TilePipeline other = *this;
    other.barriers_ += index * Pipeline<kStages>::kBytes;
    return other;
  }

  Tile wait_for_tile() const {
    this->wait_full();
    return tile();
  }

  // Says that this warp has filled its share, by stores or by copies that it has waited for.
  void commit() const {
    fence_proxy_async();
    this->full().arrive();
  }

 private:
  u32 first_tile_;
};

// wgmma sees what cp.async wrote only after a proxy fence, which must follow the copies' arrival. So that a producer
// need not wait for that, it may signal a third mbarrier, "landed", and another warp relays the signal to "full".
template <class Tile, int kStages, bool kRelays>
class RelayPipeline : public TilePipeline<Tile, kStages> {
  static constexpr int kLandedOffset = Pipeline<kStages>::kBytes;

 public:
  static constexpr int kBytes = kLandedOffset + (kRelays ? kStages * Mbarrier::kBytes : 0);

  using TilePipeline<Tile, kStages>::TilePipeline;

  void init(int producer_warps, int consumer_warps) const {
    Pipeline<kStages>::init(producer_warps, consumer_warps);
#pragma unroll
    for (int offset = kLandedOffset; offset < kBytes; offset += Mbarrier::kBytes) {
      Mbarrier{this->barriers_ + offset}.init(producer_warps);
    }
  }

  Mbarrier landed() const { return {this->full().address + kLandedOffset}; }

  void relay() {
    landed().wait(this->phase());
    this->commit();
    this->advance();
  }
};

}  // namespace kg
