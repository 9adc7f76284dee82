// Joins the parts that a split kernel left. There is a block for every slot, and the n blocks of a tile in n parts take
// an nth of its values each. So a block reads one part's worth, however finely the tile was split.
#pragma once

#include "attention/batch.cuh"
#include "attention/softmax.cuh"

namespace kg::attention {

// Four neighbouring values of a row, over some of the keys.
template <class Config>
struct PartialVector {
  RowStatistics<Config> statistics;
  Float4 values{};

  static PartialVector read(const Parts& parts, int slot, int row, int column) {
    const i64 part_row = slot * parts.rows_per_slot + row;
    const Float2 stored = load_global<Float2>(parts.statistics, part_row);
    return {{stored.x, stored.y},
            load_global<Float4>(parts.outputs + (part_row * Config::kValueDim + column) * sizeof(float))};
  }

  PartialVector of_partner(int lane_difference) const {
    const auto get = [&](float value) { return from_partner(value, lane_difference); };
    return {{get(statistics.reference), get(statistics.sum)},
            {get(values.x), get(values.y), get(values.z), get(values.w)}};
  }

  void merge(const PartialVector& other) {
    const auto factors = statistics.merge(other.statistics);
    const auto mix = [&](float own, float others) { return own * factors.own + others * factors.other; };
    values = {mix(values.x, other.values.x), mix(values.y, other.values.y), mix(values.z, other.values.z),
              mix(values.w, other.values.w)};
  }

  void write(const Params& params, const PartRecord& record, int row, int column) const {
    struct alignas(8) Rounded {
      u32 low, high;
    };
    const auto address_in = [&](const HeadTensor& tensor) {
      return row_address<Config>(tensor, record.tile.first_token, record.tile.kv_head, record.tile.rows.begin + row);
    };
    const float factor = statistics.normaliser();
    store_global<Rounded>(address_in(params.out) + 2 * column,
                          {Config::Element::pack(values.x * factor, values.y * factor),
                           Config::Element::pack(values.z * factor, values.w * factor)});
    if (column == 0 && params.lse.address != 0) store_global<float>(address_in(params.lse), statistics.log_sum_exp());
  }
};

template <class Config>
void combine(const Params& params) {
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
      total.merge(PartialVector<Config>::read(params.parts, part_slot(record.split.first_block, part), row, column));
    }
    for (int difference = warp_vectors; difference < kWarpSize; difference *= 2)
      total.merge(total.of_partner(difference));
    if (vector < end && first_part == 0) total.write(params, record, row, column);
  }
}

}  // namespace kg::attention
