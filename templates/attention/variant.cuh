// The hooks that say what attention computes. The kernels know only how to compute it.
#pragma once

#include "attention/params.cuh"
#include "primitives/memory.cuh"
#include "primitives/numbers.cuh"

namespace kg::attention {

template <class Config>
class Variant {
 public:
  // A positive scale commutes with the maximum, so it rides along in the exponent's multiply-add at no cost.
  static constexpr bool kScaleInExponent = Config::kScale > 1e-20F && Config::kScale < 1e20F;

  // A key's weight is exp2(score * kScoreToLog2).
  static constexpr float kScoreToLog2 = (kScaleInExponent ? Config::kScale : 1.0F) * kLog2E;

  static constexpr bool hides_early_keys() { return Config::kWindow != 0; }

  Variant(const Params& params, int kv_head) {
    if constexpr (Config::kTiling.fp8) {
      key_scale_ = read_constant<float>(params.k_scale.at(kv_head), 0);
      value_scale_ = read_constant<float>(params.v_scale.at(kv_head), 0);
    }
  }

  float score(float dot_product) const { return dot_product * (key_scale_ * (kScaleInExponent ? 1 : Config::kScale)); }

  // For a sum of weighted values.
  float output(float sum) const { return sum * value_scale_; }

  static bool visible(int q_pos, int kv_pos) {
    if (Config::kCausal && kv_pos > q_pos) return false;
    return Config::kWindow == 0 || (kv_pos > i64{q_pos} - Config::kWindow && kv_pos < i64{q_pos} + Config::kWindow);
  }

  // No query at these positions sees a key outside the result. Such keys are neither loaded nor multiplied.
  static Span keys_seen_by_any(Span positions, int kv_len) {
    return keys_between(positions.begin, positions.end - 1, kv_len);
  }

  // Every query at these positions sees all keys of the result. Such keys need no mask.
  static Span keys_seen_by_all(Span positions, int kv_len) {
    return keys_between(positions.end - 1, positions.begin, kv_len);
  }

 private:
  // From the first key that one query sees to the last that another does.
  static Span keys_between(int for_begin, int for_end, int kv_len) {
    const auto held = [&](i64 key) { return static_cast<int>(clamped<i64>(key, 0, kv_len)); };
    const int begin = Config::kWindow == 0 ? 0 : held(i64{for_begin} - Config::kWindow + 1);
    if (Config::kCausal) return {begin, clamped(for_end + 1, 0, kv_len)};
    return {begin, Config::kWindow == 0 ? kv_len : held(i64{for_end} + Config::kWindow)};
  }

  float key_scale_ = 1;
  float value_scale_ = 1;
};

}  // namespace kg::attention
