// What the indexer's score kernels share: the copies of keys, the tile of queries, and the sum over heads.
// Keys are the left operand and heads the right one, so a key's sum over heads stays within a quad of lanes.
#pragma once

#include "dsa/quantise.cuh"
#include "sm80/cp_async.cuh"
#include "sm80/mma_fp8.cuh"

namespace kg::dsa {

template <class Config>
concept ScoreConfig = requires {
  typename Config::Element;
  Config::kHeads;
  Config::kHadamard;
  Config::kTopk;
  Config::kPageSize;
  Config::kCopyBytes;   // the alignment of a page
  Config::kTileTokens;  // that share the loads of a key
};

// A row of 128 fp8 values takes the place of 64 16-bit values.
struct KeyTile {
  SharedTile<kTileKeys, kHeadDim / 2> fp8;

  u32 scale_address(int key) const { return fp8.address + kTileKeys * kHeadDim + key * sizeof(float); }
};

// Copies a sequence's keys with cp.async. Each of the block's first kTileKeys threads finds one key of a tile and
// copies its scale, and its warp copies the values of those keys together.
template <class Config>
class KeyCopier {
  static constexpr bool kWarpHasOnePage = Config::kPageSize % kWarpSize == 0;

 public:
  KeyCopier(const Params& params, int sequence, int end_key)
      : params_(params), table_(params.block_table.row(sequence)), end_key_(end_key) {}

  u32 look_up(int first_key) const {
    const u32 key = first_key + (kWarpHasOnePage ? warp_key() : thread_);
    return key < end_key_ ? read_index(table_, key / Config::kPageSize) : -1;
  }

  // Otherwise the first few tiles would each wait for DRAM in turn.
  void prefetch_table(u32 first_key) const {
    constexpr int kSectorEntries = 8;
    const u32 entry = first_key / Config::kPageSize + thread_ * kSectorEntries;
    if (entry <= (end_key_ - 1U) / Config::kPageSize) prefetch_to_l2(table_ + u64{entry} * sizeof(int));
  }

  // A key with no page becomes zeros. Others past the end may hold anything, which reaches only their own scores.
  void copy(KeyTile tile, int first_key, u32 page) const {
    const u32 offset = (first_key + thread_) % Config::kPageSize;
    const bool exists = page < params_.page_count;
    const u64 start = params_.pages.row(page);
    cp_async<4>(tile.scale_address(thread_), start + (Config::kPageSize * kHeadDim + 4 * offset), exists);

    const u32 row = thread_ % kWarpSize / kPanelVecs;
    const u32 vec = thread_ % kPanelVecs;
    const auto cursor = tile.fp8.cursor(warp_key() + row, vec);
    const u64 first_source = start + ((first_key + warp_key()) % Config::kPageSize + row) * kHeadDim;
    const u64 own_source = exists ? start + offset * kHeadDim : 0;
#pragma unroll
    for (int step = 0; step < kWarpSize; step += kRowsPerCopy) {
      const u64 source = kWarpHasOnePage ? first_source + step * kHeadDim : from_lane(own_source, step + row);
#pragma unroll
      for (int byte = 0; byte < kVecBytes; byte += Config::kCopyBytes) {
        cp_async<Config::kCopyBytes>(cursor.step(step, 0) + byte, source + vec * kVecBytes + byte,
                                     kWarpHasOnePage ? exists : source != 0);
      }
    }
  }

 private:
  u32 warp_key() const { return thread_ / kWarpSize * kWarpSize; }

  const Params& params_;
  u64 table_;
  int end_key_;
  u32 thread_ = thread_index();
};

inline constexpr int kDepthSteps = kHeadDim / 32;

// Sixteen keys as a warp's left operand. A key's scale is applied after the ReLU, so its sign goes into the values.
struct KeyFragment {
  u32 fp8[kDepthSteps][4];
  float scales[2];  // of this thread's two rows, without their signs

  // Where this thread reads in any tile.
  struct Place {
    u32 values[kDepthSteps];
    u32 scale;

    explicit Place(int first_key) : scale(KeyTile{}.scale_address(first_key + lane_index() / kQuadSize)) {
      const auto cursor = KeyTile{}.fp8.cursor(first_key + lane_index() % 16, lane_index() / 16);
#pragma unroll
      for (int depth = 0; depth < kDepthSteps; ++depth) values[depth] = cursor.step(0, 2 * depth);
    }
  };

  // `skipped` keys after the place, which is a multiple of 8.
  KeyFragment(KeyTile tile, const Place& place, int skipped) {
    u32 signs[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = load_shared_float(place.scale + (tile.fp8.address + (skipped + 8 * half) * sizeof(float)));
      signs[half] = scale < 0 ? 0x80808080U : 0;
      scales[half] = fabsf(scale);
    }
#pragma unroll
    for (int depth = 0; depth < kDepthSteps; ++depth) {
      ldmatrix(fp8[depth], place.values[depth] + (tile.fp8.address + skipped * kHeadDim));
#pragma unroll
      for (int word = 0; word < 4; ++word) fp8[depth][word] ^= signs[word % 2];
    }
  }
};

struct QueryHead {
  int token;
  int head;
};

// The quantised queries of a tile of tokens, in shared memory. Each row has one head's fp8 values, and a factor: the
// head's weight times its scale.
template <class Config, int kRows>
struct QueryTile {
  SharedTile<kRows, kHeadDim / 2> fp8;

  // The factors of this thread's two columns among eight rows.
  Float2 factors(int first_row) const {
    return load_shared_pair(factor_address(first_row + lane_index() % kQuadSize * 2));
  }

  // kWarps warps call this. Rows whose head_of(row) is past the last token or head get a weight of zero.
  template <int kWarps, class HeadOf>
  void fill(const Params& params, int warp, int rows, int end_token, HeadOf head_of) const {
    constexpr Transform kTransform = Config::kHadamard ? Transform::kHadamardByMma : Transform::kNone;
    struct Loaded {
      StoredHead head;
      float weight;
    };
    const auto load = [&](int row) {
      const auto [token, head] = head_of(row);
      const bool exists = row < rows && token < end_token && head < Config::kHeads;
      return Loaded{{params.q.at(token, head), exists},
                    exists ? read_constant<float>(params.weights.row(token), head) : 0};
    };
    const int quad = lane_index() / kQuadSize;
    Loaded next = load(warp * 8 + quad);
#pragma unroll 1
    for (int first = warp * 8; first < rows; first += kWarps * 8) {
      const int row = first + quad;
      const auto [head, weight] = next;
      next = load(row + kWarps * 8);
      const QuantisedHead quantised = quantise_head<typename Config::Element, kTransform>(head);
#pragma unroll
      for (int vec = 0; vec < QuantisedHead::kVecs; ++vec) {
        const int channel = QuantisedHead::first_channel(vec);
        store_shared(fp8.cursor(row, channel / kVecBytes).address + channel % kVecBytes,
                     __builtin_bit_cast(Float2, quantised.vecs[vec]));
      }
      if (lane_index() % kQuadSize == 0) {
        store_shared(factor_address(row), __float_as_uint(weight * quantised.scale * Fp8Product::kUnit));
      }
    }
  }

 private:
  u32 factor_address(int row) const { return fp8.address + fp8.kBytes + row * sizeof(float); }
};

// score += factor * relu(dot), over eight heads, for a thread's two keys.
inline void add_heads(float& upper, float& lower, const float (&dots)[4], Float2 factors) {
  upper = fmaf(factors.y, fmaxf(dots[1], 0), fmaf(factors.x, fmaxf(dots[0], 0), upper));
  lower = fmaf(factors.y, fmaxf(dots[3], 0), fmaf(factors.x, fmaxf(dots[2], 0), lower));
}

// Later passes add to the scores of the first.
inline void write_score(u64 address, float score, int first_head, bool writes) {
  if (first_head != 0 && writes) score += load_global<float>(address);
  store_global_if(writes, address, score);
}

}  // namespace kg::dsa
