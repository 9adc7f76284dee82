// Exact top-k among scores that fit shared memory, so that global memory is read once.
//
// Two passes settle nearly all of them: one counts the scores into bins, and one marks those above and in the boundary
// bin. The bins divide the range of a sample evenly, so scores that share their exponent still spread over all of them.
// Any bins that keep the order give the exact result, and a poor sample only leaves more for the radix select after.
#pragma once

#include "common/numbers.cuh"
#include "dsa/histogram.cuh"
#include "sm80/cp_async.cuh"

namespace kg::dsa {

inline constexpr u32 kNanBits = 0x7FFFFFFF;

// The whole block calls its functions together. Each thread owns a run of 32 scores, with a bit for each in its masks.
class Slice {
  static constexpr int kRun = kSliceScores / kSelectThreads;
  using Tile = SharedTile<kSelectThreads, kPanelColumns>;
  static_assert(kRun == 32 && kHistogramBytes % kPanelBytes == 0);

 public:
  // source_of(index) is the address of four scores.
  template <class SourceOf>
  Slice(int count, SourceOf source_of) : count_(count) {
    const u32 thread = thread_index();
    __builtin_assume(thread < kSelectThreads);
    const auto cursor = tile().cursor(thread / kPanelVecs, thread % kPanelVecs);
#pragma unroll
    for (int first = 0; first < kSliceScores; first += 4 * kSelectThreads) {
      const u32 index = first + 4 * thread;
      if (first < count) cp_async_vec(cursor.step(first / kRun, 0), source_of(index), index < count);
    }
    Histogram::clear();
    if (thread_index() == 0) store_shared(list_address(-1), Int2{});
    cp_async_wait_all();
    __syncthreads();
    // The last run is filled up with NaN, which falls into the last bin.
    if (warp_index() == count / kRun / kWarpSize && lane_index() >= count % kRun) {
      store_shared(address_of(count / kRun * kRun + lane_index()), kNanBits);
    }
    __syncwarp();
  }

  float score(u32 index) const { return load_shared_float(address_of(index)); }

  // Finds the k best, of which there must be as many. Ties go to the lower index.
  void select(int k) const {
    const u32 best = own_best(k);
    u32 place = Histogram::sum_before_thread(__popc(best));
    for_each_own(best, [&](u32 index, u32) { store_shared(best_address(place++), static_cast<u16>(index)); });
    __syncthreads();
  }

  // After select(): their indices, which ascend.
  u32 best(u32 place) const {
    return __float_as_uint(load_shared_float(best_address(place & ~1U))) >> place % 2 * 16 & 0xFFFF;
  }

 private:
  // Floats from 2^23 on are whole numbers, so a bin's number is the low bits of its float.
  struct LinearBins {
    static constexpr float kFirst = 1 << 23;
    static constexpr float kLast = Histogram::kBins - 1;

    float scale;
    float offset;

    // It saturates NaN to 0. So the order holds even if the scale or the offset is not finite.
    float of(float score) const { return fmaf(__saturatef(fmaf(score, scale, offset)), -kLast, kFirst + kLast); }
  };

  static Tile tile() { return {dynamic_shared_memory() + kHistogramBytes}; }
  static u32 address_of(u32 index) {
    return tile().cursor(index / kRun, index / 4 % kPanelVecs).address + index % 4 * 4;
  }
  static u32 list_address(int entry) { return tile().address + Tile::kBytes + (1 + entry) * sizeof(u64); }
  static u32 best_address(u32 place) { return Histogram::bin_address(0) + place * sizeof(u16); }

  // Calls visit(index, bit) for this thread's scores in a mask, in order.
  template <class Visit>
  static void for_each_own(u32 mask, Visit visit) {
    const u32 first = thread_index() * kRun;
#pragma unroll 1
    for (; mask != 0; mask &= mask - 1) visit(first + __ffs(mask) - 1, mask & -mask);
  }

  // Calls visit(score) for this thread's whole run, from its end.
  template <class Visit>
  void for_each_backwards(Visit visit) const {
    if (thread_index() * kRun >= count_) return;
    const u32 run = tile().cursor(thread_index(), 0).address;
    // In halves, since the compiler would load all at once and spill.
#pragma unroll 1
    for (int first = kPanelVecs / 2; first >= 0; first -= kPanelVecs / 2) {
      Float4 fours[kPanelVecs / 2];
#pragma unroll
      for (int vec = 0; vec < kPanelVecs / 2; ++vec) {
        fours[vec] = load_shared_float4(run ^ first * kVecBytes ^ (kPanelVecs / 2 - 1 - vec) * kVecBytes);
      }
#pragma unroll
      for (const Float4& four : fours) {
        visit(four.w);
        visit(four.z);
        visit(four.y);
        visit(four.x);
      }
    }
  }

  // Every warp takes the same 128 samples. Each end of the range is the nearer of those that their halves give, so that
  // one outlier cannot stretch it.
  LinearBins sample_bins() const {
    float highest = minus_infinity();
    float lowest_negated = minus_infinity();
#pragma unroll
    for (int turn = 0; turn < 4; ++turn) {
      const float sample = score((16 * (lane_index() % 16) + 4 * turn + lane_index() / 16 * 2 + 1) * count_ / 256U);
      highest = fmaxf(highest, sample);
      lowest_negated = fmaxf(lowest_negated, -sample);
    }
    const auto nearer = [](float own) {
      const float of_half = max_across<kWarpSize / 2>(own);
      return fminf(of_half, from_partner(of_half, kWarpSize / 2));
    };
    lowest_negated = nearer(lowest_negated);
    const float scale = fast_reciprocal(fabsf(nearer(highest) + lowest_negated));
    return {scale, lowest_negated * scale};
  }

  // No two are equal, and the best is the least.
  u64 rank_key(u32 index) const { return u64{radix_key(score(index))} << 32 | index << 17; }

  u32 own_best(int k) const {
    const LinearBins bins = sample_bins();
    for_each_backwards(
        [&](float score) { Histogram::count(__float_as_uint(bins.of(score)) - __float_as_uint(bins.kFirst)); });
    Boundary boundary = Histogram::find(k);

    // The signs of the differences are shifted into the masks.
    const float boundary_bin = __uint_as_float(__float_as_uint(bins.kFirst) + boundary.bin);
    u32 best = 0;
    u32 worse = 0;
    for_each_backwards([&](float score) {
      best = __funnelshift_l(__float_as_uint(bins.of(score) - boundary_bin), best, 1);
      worse = __funnelshift_l(__float_as_uint(boundary_bin - bins.of(score)), worse, 1);
    });
    const int own_count = clamped<int>(count_ - thread_index() * kRun, 0, kRun);
    u32 open = ~(best | worse) & static_cast<u32>((u64{1} << own_count) - 1);

    // Radix select among the open scores, while they are many.
#pragma unroll 1
    for (int shift = 64 - kRadixBits; !boundary.is_settled() && boundary.count > kMostListed; shift -= kRadixBits) {
      const auto digit_of = [&](u32 index) { return static_cast<u32>(rank_key(index) >> shift) % (1 << kRadixBits); };
      Histogram::clear();
      __syncthreads();
      for_each_own(open, [&](u32 index, u32) { Histogram::count(digit_of(index)); });
      boundary = Histogram::find(boundary.wanted);
      for_each_own(open, [&](u32 index, u32 bit) {
        const int digit = digit_of(index);
        if (digit < boundary.bin) best |= bit;
        if (digit != boundary.bin) open &= ~bit;
      });
    }
    return best | (boundary.is_settled() ? open : best_of_few(open, boundary.wanted));
  }

  // Lists the open scores, and ranks each by counting those that are better.
  u32 best_of_few(u32 open, int wanted) const {
    for_each_own(open, [&](u32 index, u32) {
      store_shared(list_address(take_ticket_in_shared(list_address(-1))), __builtin_bit_cast(Int2, rank_key(index)));
    });
    __syncthreads();
    const int listed = load_shared_ints(list_address(-1)).x;
    u32 best = 0;
    for_each_own(open, [&](u32 index, u32 bit) {
      const u64 own = rank_key(index);
      int better = 0;
#pragma unroll 4
      for (int entry = 0; entry < listed; ++entry) better += load_shared_long(list_address(entry)) < own;
      if (better < wanted) best |= bit;
    });
    return best;
  }

  int count_;
};

}  // namespace kg::dsa
