// Joins the strands that strand_split.cuh spread over blocks, in the order in which one block would. A warp takes a
// row.
#pragma once

#include "attention/partial_vector.cuh"

namespace kg::attention {

template <class Config>
void strand_combine(const Params& params) {
  const u32 number = blockIdx.x * (kCombineThreads / kWarpSize) + warp_index();
  const int group = number / params.most_split_rows;
  const int row = number % params.most_split_rows;
  if (group / Config::kKvHeads >= params.sequence_count) return;
  const Span tokens = read_tokens(params, group / Config::kKvHeads);
  const int row_count = tokens.size() * Config::kGroupSize;
  if (row >= row_count || row_count > params.most_split_rows) return;

  const auto part_row = [&](int strand) { return strand_part_row(params, group, strand) + row; };
  RowStatistics<Config> lanes_strand;
  if (lane_index() < params.spread_strands) {
    lanes_strand = RowStatistics<Config>::read(params.parts.statistics_of(part_row(lane_index())));
  }
#pragma unroll 1
  for (int first_column = 0; first_column < Config::kValueDim; first_column += 4 * kWarpSize) {
    const int column = first_column + 4 * lane_index();
    // All loads start before the first is needed.
    PartialVector<Config> strands[kStrands];
#pragma unroll
    for (int strand = 0; strand < kStrands; ++strand) {
      strands[strand].statistics = {from_lane(lanes_strand.reference, strand), from_lane(lanes_strand.sum, strand)};
      if (strands[strand].statistics.sum == 0 || column >= Config::kValueDim) continue;
      strands[strand].values = PartialVector<Config>::read_values(params.parts, part_row(strand), column);
    }
    PartialVector<Config> total;
#pragma unroll
    for (const PartialVector<Config>& strand : strands) total.merge(strand);
    if (column < Config::kValueDim) total.write(params, tokens.begin, group % Config::kKvHeads, row, column);
  }
}

}  // namespace kg::attention
