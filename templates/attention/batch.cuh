// A batch's sequences, their query tiles, and each warp's part of a tile. Every value of the metadata is clamped to its
// tensor here, so wrong metadata cannot make a kernel stray.
#pragma once

#include "attention/config.cuh"
#include "attention/params.cuh"
#include "common/memory.cuh"
#include "common/register_tile.cuh"

namespace kg::attention {

inline Span read_tokens(const Params& params, int sequence) {
  return read_span(params.cu_seqlens_q, sequence, params.token_count);
}

template <class Config>
struct Sequence {
  int index;
  int first_token;
  int q_len;
  int start;  // its first packed key, or its first entry of kv_indices
  int kv_len;

  static Sequence read(const Params& params, int index) {
    const Span tokens = read_tokens(params, index);
    Sequence sequence{index, tokens.begin, tokens.size()};
    if constexpr (Config::kPageSize == 0) {
      const Span keys = read_span(params.kv_extents, index, params.key_capacity);
      sequence.start = keys.begin;
      sequence.kv_len = keys.size();
    } else if constexpr (Config::kCsr) {
      const Span pages = read_span(params.kv_extents, index, params.table_entries);
      const int in_last_page = read_offset(params.last_page_lengths, index, Config::kPageSize);
      sequence.start = pages.begin;
      sequence.kv_len = clamped<i64>(i64{pages.size() - 1} * Config::kPageSize + in_last_page, 0, params.key_capacity);
    } else {
      sequence.kv_len = read_offset(params.kv_extents, index, params.key_capacity);
    }
    return sequence;
  }

  u64 page_table(const Params& params) const {
    return params.block_table + (Config::kCsr ? start * sizeof(int) : index * params.block_table_stride);
  }

  int row_count() const { return q_len * Config::kGroupSize; }

  // Queries are the sequence's last tokens. With fewer keys than queries, the first positions are negative.
  int position_of(int row) const {
    return kv_len - q_len + static_cast<int>(static_cast<u32>(row) / Config::kGroupSize);
  }
  Span positions_of(Span rows) const { return {position_of(rows.begin), position_of(rows.end - 1) + 1}; }

  // Keys outside the result are neither loaded nor multiplied for these rows. With kListedKeys, each token has a list
  // of that many positions, and its keys are the list's entries.
  Span keys_in_band(Span rows) const {
    if constexpr (Config::kListedKeys != 0) return {0, Config::kListedKeys};
    constexpr Band kBand = Config::kBand;
    return kBand.keys_seen_by_any(positions_of(rows), q_len, kv_len);
  }
  Span keys_in_band() const { return keys_in_band({0, larger(row_count(), 1)}); }
};

// GQA: the rows of a KV head run through its query heads, token after token.
template <class Config>
int head_of(int kv_head, u32 row) {
  return kv_head * Config::kGroupSize + row % Config::kGroupSize;
}

// The least range that holds the heads of these rows, or the whole group if they belong to several tokens.
template <class Config>
Span heads_of(int kv_head, Span rows) {
  const int first = head_of<Config>(kv_head, rows.begin);
  const Span group{kv_head * Config::kGroupSize, (kv_head + 1) * Config::kGroupSize};
  return rows.size() <= group.end - first ? Span{first, first + rows.size()} : group;
}

template <class Config>
u64 row_address(const HeadTensor& tensor, int first_token, int kv_head, u32 row) {
  return tensor.at(first_token + row / Config::kGroupSize, head_of<Config>(kv_head, row));
}

// The rows of one sequence and KV head that a block works on together.
template <class Config>
struct QueryTile {
  Sequence<Config> sequence;
  int kv_head;
  Span rows;

  // Tokens with lists of their own cannot share a tile.
  static constexpr int kTokenTiles = ceil_div(Config::kGroupSize, Config::kTiling.rows());

  static int count_in(const Sequence<Config>& sequence) {
    if constexpr (Config::kListedKeys != 0) return sequence.q_len * kTokenTiles;
    return ceil_div(sequence.row_count(), Config::kTiling.rows());
  }

  static QueryTile at(const Sequence<Config>& sequence, int kv_head, int tile_index) {
    Span among{0, sequence.row_count()};
    if constexpr (Config::kListedKeys != 0) {
      among.begin = tile_index / kTokenTiles * Config::kGroupSize;
      among.end = among.begin + Config::kGroupSize;
      tile_index %= kTokenTiles;
    }
    const int first_row = among.begin + tile_index * Config::kTiling.rows();
    return {sequence, kv_head, {first_row, smaller(first_row + Config::kTiling.rows(), among.end)}};
  }

  bool has_row(int tile_row) const { return rows.begin + tile_row < rows.end; }
  u64 address_in(const HeadTensor& tensor, int tile_row) const {
    return row_address<Config>(tensor, sequence.first_token, kv_head, rows.begin + tile_row);
  }
};

// Which rows, keys and value columns of a block's tiles fall to a warp.
template <class Config>
struct WarpPlace {
  static constexpr int kRowWarps = Config::kTiling.row_warps;
  static constexpr int kKeyWarps = Config::kTiling.key_warps;
  static constexpr int kValueWarps = Config::kTiling.value_warps;

  // Warps with the same output index compute the same outputs from different keys.
  static int output_index() { return warp_index() % (kRowWarps * kValueWarps); }
  static int key_index() { return kKeyWarps == 1 ? 0 : warp_index() / (kRowWarps * kValueWarps); }
  static int value_index() { return output_index() / kRowWarps; }

  static int first_row() { return output_index() % kRowWarps * Config::kTiling.warp_rows; }
  static int first_key() { return key_index() * Config::kTiling.warp_keys; }
  static int first_column() { return value_index() * Config::kTiling.warp_value_columns(); }

  // Those of its rows that exist, counted within the sequence.
  static Span rows_in(const QueryTile<Config>& tile) {
    const int first = warp_uniform(tile.rows.begin + first_row());
    return tile.rows.within({first, first + Config::kTiling.warp_rows});
  }

  // One of this thread's rows, counted within the sequence. It may lie past the last.
  template <class Scores>
  static int row_in(const QueryTile<Config>& tile, int thread_row) {
    return tile.rows.begin + first_row() + Scores::row_of(thread_row);
  }
};

// Of the threads that hold a row's statistics, one writes them.
template <class Config>
bool writes_statistics() {
  return lane_index() % kQuadSize == 0 && WarpPlace<Config>::first_column() == 0;
}

}  // namespace kg::attention
