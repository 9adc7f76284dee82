// One step of a radix select (Alabi et al., 2012): count scores into bins, and find the bin that holds the k-th best.
#pragma once

#include "common/memory.cuh"
#include "common/warp.cuh"
#include "dsa/params.cuh"

namespace kg::dsa {

inline constexpr int kRadixBits = 11;

// Integers that ascend from the best score to the worst. NaN comes last, and the two zeros are one.
inline u32 radix_key(float score) {
  const u32 bits = __float_as_uint(__fadd_rn(score, 0));
  return score != score ? ~0U : bits ^ ((bits >> 31) != 0 ? 0 : ~0U >> 1);
}

// The best are all of the earlier bins, and `wanted` of this one's `count`.
struct alignas(16) Boundary {
  int bin;
  int wanted;
  int count;

  bool is_settled() const { return wanted == count; }
};

// It lies at the start of shared memory. The first bin is for the best scores.
class Histogram {
  static constexpr int kWarps = kSelectThreads / kWarpSize;

 public:
  static constexpr int kBins = 4 * kSelectThreads;
  static_assert(kBins >= 1 << kRadixBits && 4 * kBins + sizeof(Boundary) + 4 * kWarps <= kHistogramBytes);

  static u32 bin_address(u32 bin) { return dynamic_shared_memory() + bin * sizeof(int); }
  static void count(u32 bin) { count_in_shared(bin_address(bin)); }

  // The whole block calls the rest. A barrier must follow this one.
  static void clear() { store_shared(bin_address(4 * thread_index()), Vec16{}); }

  static Boundary find(int wanted) {
    __syncthreads();
    const u32 first_bin = 4 * thread_index();
    const Vec16 counts = load_shared_vec(bin_address(first_bin));
    wanted -= sum_before_thread(counts.words[0] + counts.words[1] + counts.words[2] + counts.words[3]);
#pragma unroll
    for (int bin = 0; bin < 4; ++bin) {
      const u32 count = counts.words[bin];
      if (wanted - 1U < count)
        store_shared(boundary_address(), Vec16{first_bin + bin, static_cast<u32>(wanted), count});
      wanted -= count;
    }
    __syncthreads();
    return load_shared_as<Boundary>(boundary_address());
  }

  // Another barrier must come before the next call.
  static int sum_before_thread(int own) {
    const int in_warp = running_sum(own);
    if (lane_index() == kWarpSize - 1) store_shared(total_address(warp_index()), static_cast<u32>(in_warp));
    __syncthreads();
    const int earlier =
        lane_index() < warp_index() ? __float_as_int(load_shared_float(total_address(lane_index()))) : 0;
    return __reduce_add_sync(kAllLanes, earlier) + in_warp - own;
  }

 private:
  static u32 boundary_address() { return bin_address(kBins); }
  static u32 total_address(int warp) { return boundary_address() + sizeof(Boundary) + warp * sizeof(int); }
};

}  // namespace kg::dsa
