// Merges the partials of split-KV. The combine kernel has a block for every partial, and the n blocks of a tile in n
// splits take an nth of its values each. So a block reads one partial's worth, however finely the tile was split.
#pragma once

#include "attention/audit.cuh"
#include "attention/softmax.cuh"

namespace kg::attention {

// Four neighbouring values of a row, over some of the keys.
template <class Config>
struct PartialVector {
  static constexpr int kPerRow = Config::kValueDim / 4;
  static constexpr int kInFlight = kPartialsInFlight;

  RowStatistics<Config> statistics;
  Float4 values{};

  static Float4 read_values(const Partials& partials, i64 partial_row, int column) {
    return load_global<Float4>(partials.outputs() + (partial_row * Config::kValueDim + column) * sizeof(float));
  }

  static PartialVector read(const Partials& partials, i64 partial_row, int column) {
    return {RowStatistics<Config>::read(partials.statistics_of(partial_row)),
            read_values(partials, partial_row, column)};
  }

  void store(const Partials& partials, i64 partial_row, int column) const {
    store_global(partials.outputs() + (partial_row * Config::kValueDim + column) * sizeof(float), values);
    if (column == 0) store_global(partials.statistics_of(partial_row), Float2{statistics.row_max, statistics.sum});
  }

  PartialVector of_partner(int lane_difference) const {
    const auto get = [&](float value) { return from_partner(value, lane_difference); };
    return {{get(statistics.row_max), get(statistics.sum)},
            {get(values.x), get(values.y), get(values.z), get(values.w)}};
  }

  void merge(const PartialVector& other) {
    const auto factors = statistics.merge(other.statistics);
    values = {factors.mix(values.x, other.values.x), factors.mix(values.y, other.values.y),
              factors.mix(values.z, other.values.z), factors.mix(values.w, other.values.w)};
  }

  // Finding their common row max first halves the work, and lets it overlap.
  template <int kCount>
  void merge_all(PartialVector (&others)[kCount]) {
    float common = statistics.row_max;
#pragma unroll
    for (const PartialVector& other : others) common = fmaxf(common, other.statistics.row_max);
    const float own = statistics.rescale_to(common);
    values = {values.x * own, values.y * own, values.z * own, values.w * own};
#pragma unroll
    for (PartialVector& other : others) {
      const float factor = other.statistics.rescale_to(common);
      statistics.sum += other.statistics.sum;
      values = {fmaf(other.values.x, factor, values.x), fmaf(other.values.y, factor, values.y),
                fmaf(other.values.z, factor, values.z), fmaf(other.values.w, factor, values.w)};
    }
  }

  // `row` counts within the sequence that starts at `first_token`.
  void write(const Params& params, int first_token, int kv_head, int row, int column) const {
    struct alignas(8) Rounded {
      u32 low, high;
    };
    const auto address_in = [&](const HeadTensor& tensor) {
      return row_address<Config>(tensor, first_token, kv_head, row);
    };
    const RowEpilogue<Config> epilogue = statistics.epilogue(params, kv_head, row);
    store_global<Rounded>(address_in(params.out) + 2 * column,
                          {Config::Element::pack(epilogue.normalised(values.x), epilogue.normalised(values.y)),
                           Config::Element::pack(epilogue.normalised(values.z), epilogue.normalised(values.w))});
    if (column == 0 && params.lse.address != 0) store_global<float>(address_in(params.lse), epilogue.log_sum_exp);
  }
};

// The block merges one of `shares` equal shares of a tile's values, and writes them out.
template <class Config, int kWarps, class Vector = PartialVector<Config>>
void merge_partials(const Params& params, const PartialRecord& record, int share, int shares) {
  constexpr int kRowVectors = Vector::kPerRow;
  const int block_vectors = ceil_div<u32>(record.tile.rows.size() * kRowVectors, shares);
  const int first = share * block_vectors;
  const int end = smaller(first + block_vectors, record.tile.rows.size() * kRowVectors);

  // With few vectors of many partials, several lanes share a vector and take its partials in turn.
  int warp_vectors = kWarpSize;
  while (warp_vectors > 1 && warp_vectors * kWarps >= 2 * block_vectors) warp_vectors /= 2;
  const int first_split = lane_index() / warp_vectors;

  for (int base = first + warp_index() * warp_vectors; base < end; base += kWarps * warp_vectors) {
    const int vector = base + lane_index() % warp_vectors;
    const int row = vector / kRowVectors;
    const int column = vector % kRowVectors * 4;
    const int split_count = vector < end ? record.partials.count : 0;
    Vector total;
    // The loads of several partials start before the first is needed.
    const int stride = kWarpSize / warp_vectors;
#pragma unroll 1
    for (int split = first_split; split < split_count; split += Vector::kInFlight * stride) {
      Vector loaded[Vector::kInFlight];
#pragma unroll
      for (int ahead = 0; ahead < Vector::kInFlight; ++ahead) {
        const int index = split + ahead * stride;
        if (index >= split_count) continue;
        loaded[ahead] = Vector::read(params.partials, record.partials.row_of(index) + row, column);
      }
      total.merge_all(loaded);
    }
    for (int difference = warp_vectors; difference < kWarpSize; difference *= 2)
      total.merge(total.of_partner(difference));
    if (vector >= end || first_split != 0) continue;
    total.write(params, record.tile.first_token, record.tile.kv_head, record.tile.rows.begin + row, column);
  }
}

template <class Config, class Vector = PartialVector<Config>>
void combine_partials(const Params& params) {
  const u32 prefill_records = params.split_kv.first_record;
  const bool is_prefills = blockIdx.x < prefill_records * kPrefillPartialBlocks;
  const u32 number =
      is_prefills ? blockIdx.x / kPrefillPartialBlocks : blockIdx.x - prefill_records * (kPrefillPartialBlocks - 1);
  const auto record = load_global_as<PartialRecord>(params.partials.address + number * sizeof(PartialRecord));
  if (record.partials.count == 0) return;
  const u32 blocks = is_prefills ? kPrefillPartialBlocks : 1;
  merge_partials<Config, kCombineThreads / kWarpSize, Vector>(
      params, record, record.partials.own * blocks + blockIdx.x % blocks, record.partials.count * blocks);
}

template <EpilogueConfig Config>
void combine(const Params& params) {
  if (!audit_in_last_blocks<Config>(params)) combine_partials<Config>(params);
}

}  // namespace kg::attention
