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

  // ALiBi for one of this thread's rows.
  struct Bias {
    float slope;
    float first_distance;  // to the thread's first column

    float added_to(float score, int step) const { return fmaf(-slope, fabsf(first_distance - step), score); }
  };

  Tree<Config> tree() const { return {params_, tile_.sequence}; }

  template <class Scores>
  Bias bias_of(int thread_row, int first_key) const {
    const int row = Place::template row_in<Scores>(tile_, thread_row);
    const float slope = read_constant<float>(params_.alibi_slopes, head_of<Config>(tile_.kv_head, row)) * (1 / kUnit);
    const int position = Config::kBand.tree ? tree().position_by_depth(row) : tile_.sequence.position_of(row);
    return {slope, static_cast<float>(i64{position} - first_key - Scores::column_of(0))};
  }

  template <class Scores>
  void subtract_distances(Scores& scores, int first_key) const {
    if constexpr (Config::kBand.tree) {
      if (tree().reaches_into({first_key, first_key + Scores::kColumns})) return subtract_by_depth(scores, first_key);
    }
#pragma unroll
    for (int thread_row = 0; thread_row < Scores::kThreadRows; ++thread_row) {
      const Bias bias = bias_of<Scores>(thread_row, first_key);
      scores.for_each_in_row(thread_row, [&](float& score, int thread_column) {
        score = bias.added_to(score, Scores::column_step(thread_column));
      });
    }
  }

  template <class Scores>
  void subtract_by_depth(Scores& scores, int first_key) const {
    Bias biases[Scores::kThreadRows];
#pragma unroll
    for (int row = 0; row < Scores::kThreadRows; ++row) biases[row] = bias_of<Scores>(row, first_key);
    tree().template for_each_key<Scores>(first_key, [&](int column, int step) {
#pragma unroll
      for (int row = 0; row < Scores::kThreadRows; ++row) {
        scores.at(row, column) = biases[row].added_to(scores.at(row, column), step);
      }
    });
  }

  const Params& params_;
  const QueryTile<Config>& tile_;
  float dot_factor_ = kDotFactor;
};

}  // namespace kg::attention
