// Joins the parts that a split kernel left. There is a block for every slot, and the n blocks of a tile in n parts take
// an nth of its values each. So a block reads one part's worth, however finely the tile was split.
#pragma once

#include "attention/audit.cuh"
#include "attention/partial_vector.cuh"

namespace kg::attention {

template <class Config>
void combine_parts(const Params& params) {
  constexpr int kWarps = kCombineThreads / kWarpSize;
  constexpr int kRowVectors = Config::kValueDim / 4;
  const PartRecord record{load_global<PartRecord::Split>(params.parts.records, 2 * blockIdx.x),
                          load_global<PartRecord::Tile>(params.parts.records, 2 * blockIdx.x + 1)};
  if (record.split.part_count == 0) return;

  const int share = ceil_div(record.tile.rows.size() * kRowVectors, record.split.part_count);
  const int first = (static_cast<int>(blockIdx.x) / kPartSlotsPerBlock - record.split.first_block) * share;
  const int end = smaller(first + share, record.tile.rows.size() * kRowVectors);

  // With few vectors of many parts, several lanes share a vector and take its parts in turn.
  int warp_vectors = kWarpSize;
  while (warp_vectors > 1 && warp_vectors * kWarps >= 2 * share) warp_vectors /= 2;
  const int first_part = lane_index() / warp_vectors;

  for (int base = first + warp_index() * warp_vectors; base < end; base += kWarps * warp_vectors) {
    const int vector = base + lane_index() % warp_vectors;
    const int row = vector / kRowVectors;
    const int column = vector % kRowVectors * 4;
    const int part_count = vector < end ? record.split.part_count : 0;
    PartialVector<Config> total;
#pragma unroll 4
    for (int part = first_part; part < part_count; part += kWarpSize / warp_vectors) {
      const i64 first_part_row = part_slot(record.split.first_block, part) * params.parts.rows_per_slot;
      total.merge(PartialVector<Config>::read(params.parts, first_part_row + row, column));
    }
    for (int difference = warp_vectors; difference < kWarpSize; difference *= 2)
      total.merge(total.of_partner(difference));
    if (vector >= end || first_part != 0) continue;
    total.write(params, record.tile.first_token, record.tile.kv_head, record.tile.rows.begin + row, column);
  }
}

template <class Config>
void combine(const Params& params) {
  if (!audit_in_last_blocks<Config>(params)) combine_parts<Config>(params);
}

}  // namespace kg::attention
