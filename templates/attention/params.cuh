// The argument of every attention kernel, and the layout of the workspace. Shared with the host's planner.
#pragma once

#include "primitives/head_tensor.cuh"

namespace kg::attention {

// One block's share of a query tile whose keys were split over several.
struct PartRecord {
  struct alignas(16) Split {
    int part_count;  // 0 if this slot holds no part
    int first_block;
    int reserved[2];
  } split;
  struct alignas(16) Tile {
    int first_token;  // of the sequence
    int kv_head;
    Span rows;
  } tile;
};

// A block's run of work can begin inside one query tile and end inside another, so it leaves two parts at most.
inline constexpr int kPartSlotsPerBlock = 2;

// A block's second slot is for a tile that starts in it, and its first for one that an earlier block started.
constexpr int part_slot(int first_block, int part) {
  return (first_block + part) * kPartSlotsPerBlock + (part == 0 ? 1 : 0);
}

// The fewest steps that are worth a block of their own in the split kernels.
inline constexpr int kMinBlockSteps = 2;

inline constexpr int kCombineThreads = 128;

// Arrays in the workspace, by slot.
struct Parts {
  u64 records;     // PartRecord
  u64 statistics;  // rows_per_slot x (reference, sum)
  u64 outputs;     // rows_per_slot x value_dim floats, not yet divided by the sum
  i64 rows_per_slot;
};

struct Params {
  HeadTensor q;
  HeadTensor out;
  HeadTensor lse;  // its address is 0 if the caller does not want it
  PagedTensor k;
  PagedTensor v;
  HeadScales k_scale;  // of an fp8 cache
  HeadScales v_scale;
  u64 cu_seqlens_q;
  u64 kv_extents;  // seq_lens if paged, else cu_seqlens_k
  u64 block_table;
  i64 block_table_stride;
  Parts parts;
  int sequence_count;
  int token_count;
  int key_capacity;  // of a row of block_table, or of the packed keys
  int page_count;
  // Sequences with no more query rows than this belong to the split kernel, and the others to the prefill kernel.
  int most_split_rows;
  int reserved;
};

}  // namespace kg::attention
