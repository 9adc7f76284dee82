// What the combine kernels work on: four neighbouring values of a row, over some of the keys.
#pragma once

#include "attention/batch.cuh"
#include "attention/softmax.cuh"

namespace kg::attention {

template <class Config>
struct PartialVector {
  RowStatistics<Config> statistics;
  Float4 values{};

  static Float4 read_values(const Parts& parts, i64 part_row, int column) {
    return load_global<Float4>(parts.outputs + (part_row * Config::kValueDim + column) * sizeof(float));
  }

  static PartialVector read(const Parts& parts, i64 part_row, int column) {
    return {RowStatistics<Config>::read(parts.statistics_of(part_row)), read_values(parts, part_row, column)};
  }

  PartialVector of_partner(int lane_difference) const {
    const auto get = [&](float value) { return from_partner(value, lane_difference); };
    return {{get(statistics.reference), get(statistics.sum)},
            {get(values.x), get(values.y), get(values.z), get(values.w)}};
  }

  void merge(const PartialVector& other) {
    const auto factors = statistics.merge(other.statistics);
    values = {factors.mix(values.x, other.values.x), factors.mix(values.y, other.values.y),
              factors.mix(values.z, other.values.z), factors.mix(values.w, other.values.w)};
  }

  // `row` counts within the sequence that starts at `first_token`.
  void write(const Params& params, int first_token, int kv_head, int row, int column) const {
    struct alignas(8) Rounded {
      u32 low, high;
    };
    const auto address_in = [&](const HeadTensor& tensor) {
      return row_address<Config>(tensor, first_token, kv_head, row);
    };
    const RowEnding ending = statistics.ending(params, head_of<Config>(kv_head, row));
    store_global<Rounded>(address_in(params.out) + 2 * column,
                          {Config::Element::pack(ending.normalised(values.x), ending.normalised(values.y)),
                           Config::Element::pack(ending.normalised(values.z), ending.normalised(values.w))});
    if (column == 0 && params.lse.address != 0) store_global<float>(address_in(params.lse), ending.log_sum_exp);
  }
};

}  // namespace kg::attention
