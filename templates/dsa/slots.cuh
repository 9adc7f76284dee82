// Turns a row's positions into slots. A block takes a run of one row's columns.
#pragma once

#include "dsa/cache_params.cuh"
#include "primitives/memory.cuh"
#include "primitives/warp.cuh"

namespace kg::dsa {

// -1 for a row that belongs to none.
inline int sequence_with_row(const SlotsParams& params, int row) {
  const auto starts_by_row = [&](int sequence) { return read_index(params.cu_seqlens_q, sequence) <= row; };
  const int sequence = last_index_where(params.sequence_count, starts_by_row);
  return starts_by_row(sequence) && !starts_by_row(sequence + 1) ? sequence : -1;
}

template <class Config>
int slot_of_position(const SlotsParams& params, int sequence, int position) {
  const u32 entry = static_cast<u32>(position) / Config::kPageSize;
  const bool listed = position >= 0 && entry < params.table_columns;
  const int page = listed ? read_index(params.block_table.row(sequence), entry) : -1;
  const i64 slot = i64{page} * Config::kPageStride + static_cast<u32>(position) % Config::kPageSize;
  return page >= 0 && slot <= 0x7FFFFFFF ? static_cast<int>(slot) : -1;
}

// The positions are on their way while the sequence is sought.
template <class Config>
void slots(const SlotsParams& params) {
  const u32 row = blockIdx.x / params.row_blocks;
  const u32 first_column = blockIdx.x % params.row_blocks * kSlotsBlockColumns + threadIdx.x;
  const auto for_each_column = [&](auto visit) {
#pragma unroll
    for (int own = 0; own < kSlotsOwnColumns; ++own) {
      if (const u32 column = first_column + own * kSlotsThreads; column < params.columns) visit(own, column);
    }
  };
  int entries[kSlotsOwnColumns] = {};
  for_each_column([&](int own, u32 column) { entries[own] = load_global<int>(params.indices.row(row), column); });
  const int sequence = sequence_with_row(params, row);
  if (sequence < 0) return;
  for_each_column([&](int own, u32) { entries[own] = slot_of_position<Config>(params, sequence, entries[own]); });
  for_each_column([&](int own, u32 column) { store_global(params.slots.row(row), column, entries[own]); });
}

}  // namespace kg::dsa
