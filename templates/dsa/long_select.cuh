// Exact top-k for a k too large for shared memory: a radix select that reads the row again for each digit.
#pragma once

#include "dsa/histogram.cuh"

namespace kg::dsa {

// Calls visit(position, radix key) for the four from `first` on, as far as they exist.
template <class Visit>
void visit_four(u64 scores, u32 count, u32 first, Visit visit) {
  if (first >= count) return;
  const Float4 four = load_global<Float4>(scores, first / 4);
  const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
  for (int offset = 0; offset < 4; ++offset) {
    if (first + offset < count) visit(first + offset, radix_key(values[offset]));
  }
}

// The whole block calls this. There must be at least k scores.
inline void select_from_global(u64 scores, u32 count, int k, u64 indices) {
  constexpr int kStride = 4 * kSelectThreads;
  // The best are those whose leading digits are below `digits`, and the first of those that have them.
  Boundary boundary{.wanted = k};
  u32 digits = 0;
  int shift = 32;
  const auto leading = [&](u32 key) { return static_cast<u32>(u64{key} >> shift); };
#pragma unroll 1
  while (shift != 0 && !boundary.is_settled()) {
    const int bits = smaller(kRadixBits, shift);
    Histogram::clear();
    __syncthreads();
#pragma unroll 4
    for (u32 first = 4 * thread_index(); first < count; first += kStride) {
      visit_four(scores, count, first, [&](u32, u32 key) {
        if (leading(key) == digits) Histogram::count(key >> (shift - bits) & ((1U << bits) - 1));
      });
    }
    boundary = Histogram::find(boundary.wanted);
    digits = digits << bits | boundary.bin;
    shift -= bits;
  }

  // Each thread takes one run: it counts it, learns its first place, and goes through it again.
  const u32 run = round_up<u32>(ceil_div<u32>(count, kSelectThreads), 8);
  const auto for_each_own = [&](auto visit) {
#pragma unroll 2
    for (u32 offset = 0; offset < run; offset += 4) visit_four(scores, count, thread_index() * run + offset, visit);
  };
  int better = 0;
  int tied = 0;
  const auto tally = [&](u32, u32 key) {
    better += leading(key) < digits;
    tied += leading(key) == digits;
  };
  for_each_own(tally);
  better = Histogram::sum_before_thread(better);
  __syncthreads();
  tied = Histogram::sum_before_thread(tied);
  for_each_own([&](u32 position, u32 key) {
    if (leading(key) < digits || (leading(key) == digits && tied < boundary.wanted)) {
      store_global<int>(indices, better + smaller(tied, boundary.wanted), position);
    }
    tally(position, key);
  });
}

}  // namespace kg::dsa
