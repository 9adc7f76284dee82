// The online softmax (Milakov and Gimelshein, 2018) of FlashAttention (Dao et al., 2022), for every architecture.
#pragma once

#include "attention/batch.cuh"
#include "common/register_tile.cuh"

namespace kg::attention {

constexpr float as_score_unit(float factor) { return factor > 1e-20F && factor < 1e20F ? factor : 1; }

// A logit is a score times this. A positive factor commutes with the maximum, so the last one that a logit meets rides
// along in the exponent's multiply-add at no cost.
template <class Config>
inline constexpr float kScoreUnit =
    Config::kHasScore ? 1 : as_score_unit(Config::kSoftcap != 0 ? Config::kSoftcap : Config::kScale);

// The weights with which two results over different keys are added.
struct MergeFactors {
  float own;
  float other;

  float mix(float own_value, float other_value) const {
    return fmaf(own_value, own, unfused_product(other_value, other));
  }
};

// What turns a row's weighted sum of values into its output.
template <class Config>
struct RowEpilogue {
  float factor;
  float log_sum_exp;
  float value_scale;

  // v_scale comes last, since its product with the sum or with the factor could leave fp32's range. Adding zero drops
  // the sign of a zero, which depends on the hidden keys that shared its tiles.
  float normalised(float weighted_sum) const {
    return Config::kHasValueScale ? fmaf(weighted_sum * factor, value_scale, 0.0F) : fmaf(weighted_sum, factor, 0.0F);
  }

  // One more key, whose value is zero.
  RowEpilogue with_sink(float logit) const {
    if (logit == minus_infinity()) return *this;
    const float lesser_weight = fast_exp2(-fabsf(log_sum_exp - logit) * kLog2E);
    const float total = __fadd_rn(1, lesser_weight);
    const float keys_share = (logit > log_sum_exp ? lesser_weight : 1) * fast_reciprocal(total);
    return {factor * keys_share, fmaf(fast_log2(total), kLn2, fmaxf(log_sum_exp, logit)), value_scale};
  }
};

// A row's weights so far are exp2((score - row_max) * kScoreToLog2), and they add up to `sum`.
template <class Config>
struct RowStatistics {
  static constexpr float kScoreToLog2 = kScoreUnit<Config> * kLog2E;

  // Finite, so that a row with no visible key never meets infinity minus infinity.
  float row_max = kLowestFloat;
  float sum = 0;

  static RowStatistics read(u64 address) {
    const Float2 stored = load_global<Float2>(address);
    return {stored.x, stored.y};
  }

  // Returns the factor by which all that was weighted so far must shrink.
  float rescale_to(float new_max) {
    const float factor = fast_exp2((row_max - new_max) * kScoreToLog2);
    row_max = new_max;
    sum = unfused_product(sum, factor);
    return factor;
  }

  // Takes in the same row's statistics over other keys.
  MergeFactors merge(RowStatistics other) {
    const float common = fmaxf(row_max, other.row_max);
    const MergeFactors factors{rescale_to(common), other.rescale_to(common)};
    sum += other.sum;
    return factors;
  }

  RowEpilogue<Config> epilogue(const Params& params, int kv_head, int row) const {
    const RowEpilogue<Config> of_keys{
        sum == 0 ? 0 : fast_reciprocal(sum), fmaf(row_max, kScoreUnit<Config>, fast_log2(sum) * kLn2),
        Config::kHasValueScale ? read_constant<float>(params.scales.v.at(kv_head), 0) : 1};
    return Config::kSinks ? of_keys.with_sink(read_constant<float>(params.sinks, head_of<Config>(kv_head, row)))
                          : of_keys;
  }
};

template <class Config>
auto weight_type() {
  if constexpr (Config::kTiling.forces_fp16_weights()) {
    return Fp16{};
  } else {
    return typename Config::Element{};
  }
}

// The type in which the tensor cores multiply weights and values.
template <class Config>
using Weight = decltype(weight_type<Config>());

template <class Config, int kThreadRows>
struct OnlineSoftmax {
  // Until finish(), each lane's sum covers only its own columns.
  RowStatistics<Config> rows[kThreadRows];

  // Turns the scores S into the weights P = exp(S - row max), and rescales `output` if the row max has moved.
  template <class Scores, class Output>
  void update(Scores& scores, Output& output) {
    float tile_max[kThreadRows];
    bool unusual = false;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      tile_max[row] = scores.at(row, 0);
      scores.for_each_in_row(row, [&](float score, int) { tile_max[row] = fmaxf(tile_max[row], score); });
      unusual |= outgrows(tile_max[row], rows[row].row_max) | is_huge(rows[row].row_max);
    }
    if (any_lane(unusual)) rescale(tile_max, scores, output);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const float offset = is_huge(rows[row].row_max) ? 0 : -rows[row].row_max * kScoreToLog2;
      // One by one, weights far below a sink's would all be rounded away from the row's sum.
      float tile_sum;
      scores.for_each_in_row(row, [&](float& score, int thread_column) {
        score = fast_exp2(fmaf(score, kScoreToLog2, offset));
        tile_sum = thread_column == 0 ? score : tile_sum + score;
      });
      rows[row].sum += tile_sum;
    }
  }

  void finish() {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) rows[row].sum = sum_across<kQuadSize>(rows[row].sum);
  }

 private:
  static constexpr float kScoreToLog2 = kScoreUnit<Config> * kLog2E;
  static constexpr bool kBf16Weights = Weight<Config>::kIsBf16;

  // Conditional rescaling, as in FlashAttention-4: the row max may lag behind the true one. Letting weights grow to
  // 2^8, or in fp16 to the top of its range, means that most tiles skip both the shuffles and the rescaling.
  static bool outgrows(float score, float row_max) {
    return score - row_max > (kBf16Weights ? 8 : 15.99F) / kScoreToLog2;
  }

  // fp16 ends at 2^-24, and a long row's small weights add up. So a new maximum weighs at least 2^9, and up to 2^15 if
  // it is a sink: one so far above its tile's other keys that they would otherwise weigh under 2^-6. Sums round up,
  // because the next float below a huge maximum could put its weight past fp16's range.
  static float row_max_for(float tile_max, float own_max) {
    if constexpr (kBf16Weights) return tile_max;
    const float others = -max_across<kQuadSize>(-own_max);
    return fmaxf(fminf(others + 6 / kScoreToLog2, __fadd_ru(tile_max, -9 / kScoreToLog2)),
                 __fadd_ru(tile_max, -15 / kScoreToLog2));
  }

  // Scaling and subtracting in one multiply-add rounds the scaled row max. Past this size that error would show, so
  // such a row subtracts first.
  static bool is_huge(float row_max) { return fabsf(row_max) > 1024 / kScoreToLog2; }

  template <class Scores, class Output>
  void rescale(const float (&own_max)[kThreadRows], Scores& scores, Output& output) {
    bool has_huge = false;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      RowStatistics<Config>& own = rows[row];
      const float tile_max = max_across<kQuadSize>(own_max[row]);
      const float raised = row_max_for(tile_max, own_max[row]);
      output.scale_row(row, own.rescale_to(outgrows(tile_max, own.row_max) ? raised : own.row_max));
      has_huge |= is_huge(own.row_max);
    }
    if (!any_lane(has_huge)) return;
    scores.for_each([&](float& score, int row, int) { score -= is_huge(rows[row].row_max) ? rows[row].row_max : 0; });
  }
};

// Stands in for the output in update() while a wgmma still writes it, and rescales it afterwards.
struct Rescaling {
  float factors[2];
  bool is_due = false;  // the same in all lanes

  void scale_row(int row, float factor) {
    factors[row] = factor;
    is_due = true;
  }

  template <class Output>
  void apply_to(Output& output) const {
    if (!is_due) return;
    output.scale_row(0, factors[0]);
    output.scale_row(1, factors[1]);
  }
};

}  // namespace kg::attention
