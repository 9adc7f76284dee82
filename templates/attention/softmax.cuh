// Softmax over keys that arrive a tile at a time.
#pragma once

#include "attention/variant.cuh"
#include "primitives/register_tile.cuh"

namespace kg::attention {

// A row's weights so far are exp2((score - reference) * kScoreToLog2), and they add up to `sum`.
template <class Config>
struct RowStatistics {
  static constexpr float kScoreToLog2 = Variant<Config>::kScoreToLog2;

  // Finite, so that a row with no visible key never meets infinity minus infinity.
  float reference = kLowestFloat;
  float sum = 0;

  // Returns the factor by which all that was weighted so far must shrink.
  float move_reference(float new_reference) {
    const float factor = fast_exp2((reference - new_reference) * kScoreToLog2);
    reference = new_reference;
    sum *= factor;
    return factor;
  }

  struct MergeFactors {
    float own;
    float other;
  };

  // Takes in the same row's statistics over other keys.
  MergeFactors merge(RowStatistics other) {
    const float common = fmaxf(reference, other.reference);
    const MergeFactors factors{move_reference(common), other.move_reference(common)};
    sum += other.sum;
    return factors;
  }

  float normaliser() const { return sum == 0 ? 0 : fast_reciprocal(sum); }
  float log_sum_exp() const { return fmaf(reference, kScoreToLog2 * kLn2, fast_log2(sum) * kLn2); }
};

template <class Config, int kRowSlots>
struct OnlineSoftmax {
  // Until finish(), each lane's sum covers only its own columns.
  RowStatistics<Config> rows[kRowSlots];

  // Turns scores into weights, and keeps `output` on the same reference as they are.
  template <class Scores, class Output>
  void absorb(Scores& scores, Output& output) {
    float peaks[kRowSlots];
    bool unusual = false;
#pragma unroll
    for (int slot = 0; slot < kRowSlots; ++slot) {
      peaks[slot] = scores.at(slot, 0);
      scores.for_each_in_row(slot, [&](float score, int) { peaks[slot] = fmaxf(peaks[slot], score); });
      unusual |= outgrows(peaks[slot], rows[slot].reference) | is_huge(rows[slot].reference);
    }
    if (any_lane(unusual)) {
#pragma unroll
      for (int slot = 0; slot < kRowSlots; ++slot) rebase(slot, max_across<kQuadSize>(peaks[slot]), scores, output);
    }
#pragma unroll
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const float offset = is_huge(rows[slot].reference) ? 0 : -rows[slot].reference * kScoreToLog2;
      scores.for_each_in_row(slot, [&](float& score, int) {
        score = fast_exp2(fmaf(score, kScoreToLog2, offset));
        rows[slot].sum += score;
      });
    }
  }

  void finish() {
#pragma unroll
    for (int slot = 0; slot < kRowSlots; ++slot) rows[slot].sum = sum_across<kQuadSize>(rows[slot].sum);
  }

 private:
  static constexpr float kScoreToLog2 = Variant<Config>::kScoreToLog2;

  // The reference need not be the maximum. Letting weights grow to 2^8, which fp16 still holds, means that most tiles
  // skip both the shuffles and the rescaling of the output.
  static bool outgrows(float score, float reference) { return score - reference > 8 / kScoreToLog2; }

  // Scaling and subtracting in one multiply-add rounds the scaled reference. Past this size that error would show, so
  // such a row subtracts first.
  static bool is_huge(float reference) { return fabsf(reference) > 1024 / kScoreToLog2; }

  template <class Scores, class Output>
  void rebase(int slot, float peak, Scores& scores, Output& output) {
    RowStatistics<Config>& row = rows[slot];
    output.scale_row(slot, row.move_reference(outgrows(peak, row.reference) ? peak : row.reference));
    const float subtracted = is_huge(row.reference) ? row.reference : 0;
    scores.for_each_in_row(slot, [&](float& score, int) { score -= subtracted; });
  }
};

}  // namespace kg::attention
