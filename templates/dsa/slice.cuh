// Exact top-k among scores that fit shared memory, so that global memory is read once.
//
// Two passes settle nearly all of them: one counts the scores into bins, and one marks those above and in the boundary
// bin. The bins divide a range that a sample gives, so scores that share their exponent still spread over all of them.
// Any bins that keep the order give the exact result, and a poor sample only leaves more for the radix select after.
#pragma once

#include "common/numbers.cuh"
#include "dsa/histogram.cuh"
#include "sm80/cp_async.cuh"

namespace kg::dsa {

inline constexpr u32 kNanBits = 0x7FFFFFFF;

// Bins of equal width, from the highest scores down. The first and the last also take all beyond them.
struct LinearBins {
  static constexpr float kLast = Histogram::kBins - 1;

  float scale;
  float offset;

  // One warp calls this, with four samples in each lane, to select this share of the scores.
  static LinearBins around(const float (&samples)[4], float share) {
    const float highest = fmaxf(fmaxf(fmaxf(samples[0], samples[1]), fmaxf(samples[2], samples[3])), minus_infinity());
    const float lowest = fminf(fminf(samples[0], samples[1]), fminf(samples[2], samples[3]));
    int rank = 0;
#pragma unroll 8
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const float other = from_lane(highest, lane);
      rank += other < highest || (other == highest && lane < lane_index());
    }
    const auto with_rank = [&](int wanted) { return from_lane(highest, __ffs(lanes_where(rank == wanted)) - 1); };
    // The higher the range starts, the more counts meet in the last bin, where they cause no bank conflicts. On
    // average 32 (1 - share)^4 lanes have no sample among the best, and 10 fewer is 3.5 standard deviations or more.
    const float neither = (1 - share) * (1 - share);
    const int surely_below = static_cast<int>(kWarpSize * neither * neither) - 10;
    const float low = surely_below > 0 ? with_rank(surely_below - 1) : -max_across<kWarpSize>(-lowest);
    // The second highest, so that one outlier cannot stretch the range.
    const float scale = fast_reciprocal(fabsf(with_rank(kWarpSize - 2) - low));
    return {scale, -low * scale};
  }

  // Floats from 2^23 on are whole numbers, which their low bits hold.
  u32 of(float score) const {
    constexpr float kWhole = 1 << 23;
    return __float_as_uint(__fmaf_rz(height(score), -kLast, kWhole + kLast)) - __float_as_uint(kWhole);
  }

  // Its sign bit is set just if of(score) < bin.
  u32 compared_with(float bin, float score) const { return __float_as_uint(fmaf(height(score), -kLast, kLast - bin)); }

 private:
  // NaN saturates to 0, so the order holds even if the scale or the offset is not finite.
  float height(float score) const { return __saturatef(fmaf(score, scale, offset)); }
};

// The whole block calls its functions together. Each thread owns a run of 32 scores, with a bit for each in its masks.
class Slice {
  static constexpr int kRun = kSliceScores / kSelectThreads;
  using Tile = SharedTile<kSelectThreads, kPanelColumns>;
  static_assert(kRun == 32 && kHistogramBytes % kPanelBytes == 0);

 public:
  // Finds the k best, of which there must be as many. Ties go to the lower index.
  // source_of(index) is the address of a score, and each four are an aligned vector.
  template <class SourceOf>
  Slice(int count, int k, SourceOf source_of) : count_(count) {
    load(k, source_of);
    const u32 best = own_best(k);
    u32 place = Histogram::sum_before_thread(__popc(best)) + __popc(best);
    for_each_own(best, [&](u32 index, u32) { store_shared(best_address(--place), static_cast<u16>(index)); });
    __syncthreads();
  }

  // Their indices ascend.
  u32 best(u32 place) const { return load_shared_short(best_address(place)); }
  float score(u32 index) const { return load_shared_float(address_of(index)); }

 private:
  static Tile tile() { return {dynamic_shared_memory() + kHistogramBytes}; }
  static u32 address_of(u32 index) {
    return tile().cursor(index / kRun, index / 4 % kPanelVecs).address + index % 4 * 4;
  }
  static u32 bins_address() { return tile().address + Tile::kBytes; }
  static u32 listed_address() { return bins_address() + sizeof(LinearBins); }
  static u32 list_address(int entry) { return listed_address() + (1 + entry) * sizeof(u64); }
  static u32 best_address(u32 place) { return Histogram::bin_address(0) + place * sizeof(u16); }

  // The first warp chooses the bins while the copies are on their way.
  template <class SourceOf>
  void load(int k, SourceOf source_of) const {
    const u32 thread = thread_index();
    __builtin_assume(thread < kSelectThreads);
    const bool takes_samples = warp_uniform(warp_index()) == 0;
    float samples[4] = {};
    if (takes_samples) {
#pragma unroll
      for (int own = 0; own < 4; ++own) {
        samples[own] = load_global<float>(source_of((8 * thread + 2 * own + 1) * count_ / (8 * kWarpSize)));
      }
    }
    __syncwarp();  // or ptxas would queue the samples behind the copies
    const auto cursor = tile().cursor(thread / kPanelVecs, thread % kPanelVecs);
#pragma unroll
    for (int first = 0; first < kSliceScores; first += 4 * kSelectThreads) {
      const u64 source = unhoisted_address(source_of(first + 4 * thread));
      if (first + 4 * thread < count_) cp_async_vec(cursor.step(first / kRun, 0), source, true);
    }
    Histogram::clear();
    if (takes_samples) {
      const LinearBins bins = LinearBins::around(samples, k * fast_reciprocal(count_));
      store_shared(bins_address(), Float4{bins.scale, bins.offset});  // and none is listed
    }
    cp_async_wait_all();
    __syncthreads();
    // The last run is filled up with NaN, which falls into the last bin.
    if (const u32 end = count_; thread / kWarpSize == end / kRun / kWarpSize && thread % kRun >= end % kRun) {
      store_shared(address_of(end / kRun * kRun + thread % kRun), kNanBits);
    }
    __syncwarp();
  }

  // Calls visit(index, bit) for this thread's scores in a mask, from the last.
  template <class Visit>
  static void for_each_own(u32 mask, Visit visit) {
    const u32 first = thread_index() * kRun;
#pragma unroll 1
    while (mask != 0) {
      const u32 highest = 31 - __clz(mask);
      visit(first + highest, 1U << highest);
      mask ^= 1U << highest;
    }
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

  // No two are equal, and the best is the least.
  u64 rank_key(u32 index) const { return u64{radix_key(score(index))} << 32 | index << 17; }

  u32 own_best(int k) const {
    const auto bins = __builtin_bit_cast(LinearBins, load_shared_pair(bins_address()));
    for_each_backwards([&](float score) { Histogram::count(bins.of(score)); });
    Boundary boundary = Histogram::find(k);

    u32 best = 0;
    u32 open = 0;
    for_each_backwards([&, bin = static_cast<float>(boundary.bin)](float score) {
      best = __funnelshift_l(bins.compared_with(bin, score), best, 1);
      open = __funnelshift_l(bins.compared_with(bin + 1, score), open, 1);
    });
    const int own_count = clamped<int>(count_ - thread_index() * kRun, 0, kRun);
    open &= ~best & static_cast<u32>((u64{1} << own_count) - 1);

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
      store_shared(list_address(take_ticket_in_shared(listed_address())), __builtin_bit_cast(Int2, rank_key(index)));
    });
    __syncthreads();
    const int listed = load_shared_ints(listed_address()).x;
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
