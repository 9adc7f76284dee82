// The argument of the kernels that write, read and copy a paged cache. Shared with the host's planner.
#pragma once

#include "common/fault_record.cuh"
#include "common/tensors.cuh"

namespace kg::kv {

// One int32 or int64 for each token.
struct Indices {
  u64 address;
  i64 element_bytes;
};

struct Params {
  HeadTensor q;
  HeadTensor q_out;
  HeadTensor k;
  HeadTensor v;
  PagedTensor k_cache;  // kv_copy_pages has its pages here
  PagedTensor v_cache;
  KvScales scales;
  Indices slots;
  Indices positions;
  Matrix cos_sin;
  u64 sources;  // of page copies
  u64 targets;
  FaultSink faults;
  int page_count;
  int position_count;
};

// A token's heads, those of q, k and v in turn, are cut into vectors of eight values and divided among blocks.
struct TokenTiling {
  int q_heads;
  int kv_heads;
  int head_dim;
  int value_dim;

  static constexpr int kMostThreads = 256;
  static constexpr int kMostOwnVecs = 4;

  constexpr int heads() const { return q_heads + 2 * kv_heads; }
  constexpr int head_vecs() const { return larger(head_dim, value_dim) / 8; }
  constexpr int blocks() const { return ceil_div(heads(), kMostThreads * kMostOwnVecs / head_vecs()); }
  constexpr int block_heads() const { return ceil_div(heads(), blocks()); }
  constexpr int block_vecs() const { return block_heads() * head_vecs(); }
  constexpr int threads() const { return smaller(kMostThreads, round_up(block_vecs(), kWarpSize)); }
  constexpr int own_vecs() const { return ceil_div(block_vecs(), threads()); }
};

inline constexpr int kCopyThreads = 256;
inline constexpr int kCopyBlockBytes = 16 << 10;

struct PackParams {
  Matrix pages;
  Matrix entries;
  Matrix parts;
  u64 task;
  u64 packed;
  u64 checksum;
  FaultSink faults;
  i64 page_bytes;
  int page_count;
  int entry_count;
  int part_count;
  int packed_vecs;
};

inline constexpr int kPackThreads = 128;
inline constexpr int kPackWarpVecs = 256;
inline constexpr int kPackBlockVecs = kPackThreads / kWarpSize * kPackWarpVecs;

}  // namespace kg::kv
