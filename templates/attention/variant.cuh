// The hooks that turn dot products into logits, on every architecture. The kernels only take a softmax of them.
#pragma once

#include "attention/mask.cuh"
#include "attention/softmax.cuh"

namespace kg::attention {

template <class Config>
class Variant {
  using Place = WarpPlace<Config>;
  static constexpr float kUnit = kScoreUnit<Config>;

 public:
  Variant(const Params& params, const QueryTile<Config>& tile) : params_(params), tile_(tile) {
    if constexpr (Config::Format::kHasHeadScales) {
      dot_factor_ *= read_constant<float>(params.scales.k.at(tile.kv_head), 0);
    }
  }

  // Turns the dot products with the keys from `first_key` on into scores.
  template <class Scores>
  void apply(Scores& scores, int first_key) const {
    if constexpr (Config::Format::kHasHeadScales || kDotFactor != 1) {
      scores.for_each([&](float& score, int, int) { score = unfused_product(score, dot_factor_); });
    }
    if constexpr (Config::kSoftcap != 0) scores.for_each([&](float& score, int, int) { score = capped(score); });
    if constexpr (Config::kAlibi) subtract_distances(scores, first_key);
    if constexpr (Config::kHasScore) {
      const Expressions<Config> expressions(params_, tile_.sequence);
      scores.template transform<Config::kLongScore>(
          [&](int thread_row) { return Place::template row_in<Scores>(tile_, thread_row); },
          [&](float score, int row, int column) {
            return Config::score(expressions.at(row, tile_.kv_head, first_key + column, score));
          });
    }
  }

 private:
  // With a soft cap, this gives the argument of its tanh.
  static constexpr float kDotFactor = static_cast<float>(clamped<double>(
      double{Config::kScale} / (Config::kSoftcap != 0 ? Config::kSoftcap : kUnit), kLowestFloat, -kLowestFloat));

  // A large cap would magnify the quick tanh's error.
  static float capped(float argument) {
    const float ratio = Config::kSoftcap <= 256 ? quick_tanh(argument) : tanhf(argument);
    return Config::kSoftcap == kUnit ? ratio : unfused_product(ratio, Config::kSoftcap / kUnit);
  }

  template <class Scores>
  void subtract_distances(Scores& scores, int first_key) const {
#pragma unroll
    for (int thread_row = 0; thread_row < Scores::kThreadRows; ++thread_row) {
      const int row = Place::template row_in<Scores>(tile_, thread_row);
      const float slope = read_constant<float>(params_.alibi_slopes, head_of<Config>(tile_.kv_head, row)) * (1 / kUnit);
      const auto first_distance =
          static_cast<float>(i64{tile_.sequence.position_of(row)} - first_key - Scores::column_of(0));
      scores.for_each_in_row(thread_row, [&](float& score, int thread_column) {
        score = fmaf(-slope, fabsf(first_distance - Scores::column_step(thread_column)), score);
      });
    }
  }

  const Params& params_;
  const QueryTile<Config>& tile_;
  float dot_factor_ = kDotFactor;
};

}  // namespace kg::attention
