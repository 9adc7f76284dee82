// Reads a batch's metadata. Every value is clamped to its tensor here, so wrong metadata cannot make a kernel stray.
#pragma once

#include "attention/params.cuh"
#include "attention/tiling.cuh"
#include "primitives/memory.cuh"

namespace kg::attention {

template <class Config>
struct Sequence {
  int index;
  int first_token;
  int q_len;
  int first_key;  // among the packed keys
  int kv_len;

  static Sequence read(const Params& params, int index) {
    const int first_token = read_offset(params.cu_seqlens_q, index, params.token_count);
    const int end_token = read_offset(params.cu_seqlens_q, index + 1, params.token_count);
    const bool paged = Config::kPageSize != 0;
    const int first_key = paged ? 0 : read_offset(params.kv_extents, index, params.key_capacity);
    const int end_key = read_offset(params.kv_extents, paged ? index : index + 1, params.key_capacity);
    return {index, first_token, larger(end_token - first_token, 0), first_key, larger(end_key - first_key, 0)};
  }

  int row_count() const { return q_len * Config::kGroupSize; }

  // Queries are the sequence's last tokens. With fewer keys than queries, the first positions are negative.
  int position_of(int row) const {
    return kv_len - q_len + static_cast<int>(static_cast<u32>(row) / Config::kGroupSize);
  }
  Span positions_of(Span rows) const { return {position_of(rows.begin), position_of(rows.end - 1) + 1}; }
};

template <class Config>
u64 row_address(const HeadTensor& tensor, int first_token, int kv_head, u32 row) {
  return tensor.at(first_token + row / Config::kGroupSize, kv_head * Config::kGroupSize + row % Config::kGroupSize);
}

// The rows of one sequence and KV head that a block works on together.
template <class Config>
struct QueryTile {
  Sequence<Config> sequence;
  int kv_head;
  Span rows;

  static int count_in(const Sequence<Config>& sequence) {
    return ceil_div(sequence.row_count(), Config::kTiling.rows());
  }

  static QueryTile at(const Sequence<Config>& sequence, int kv_head, int tile_index) {
    const int first_row = tile_index * Config::kTiling.rows();
    return {sequence, kv_head, {first_row, smaller(first_row + Config::kTiling.rows(), sequence.row_count())}};
  }

  bool has_row(int tile_row) const { return rows.begin + tile_row < rows.end; }
  u64 address_in(const HeadTensor& tensor, int tile_row) const {
    return row_address<Config>(tensor, sequence.first_token, kv_head, rows.begin + tile_row);
  }
};

}  // namespace kg::attention
