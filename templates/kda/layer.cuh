// The parts of a KDA layer around the delta rule: activations, and a head's weights.
#pragma once

#include "common/elements.cuh"
#include "kda/batch.cuh"

namespace kg::kda {

inline float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2E * x)); }
inline float silu(float x) { return x * sigmoid(x); }

// log2(1 + 2^x). Slow decays sit in the far tail, where a logarithm's absolute error would swamp the result. This
// minimax polynomial for log2(1 + tail) / tail has a relative error of 1e-5.
inline float softplus2(float x) {
  constexpr float kCoefficients[] = {0.146034847F, -0.303038889F, 0.46917557F, -0.720426496F, 1.44268294F};
  const float tail = fast_exp2(-fabsf(x));
  float ratio = -0.0344363593F;
#pragma unroll
  for (const float coefficient : kCoefficients) ratio = fmaf(ratio, tail, coefficient);
  return fmaf(ratio, tail, fmaxf(x, 0));
}

template <class Config>
float read_element(u64 address, int index = 0) {
  return read_one<typename Config::Element>(address, index);
}

template <class Config>
float read_gate(u64 address, int index = 0) {
  return Config::kGate == Gate::kGiven ? read_one<Fp32>(address, index) : read_element<Config>(address, index);
}

// The logarithm, to base 2, of the factor by which a token shrinks a channel of the state. `rate` is exp(A_log).
template <class Config>
float log2_decay(float gate, float bias, float rate) {
  if constexpr (Config::kGate == Gate::kGiven) return kLog2E * gate;
  if constexpr (Config::kGate == Gate::kBounded)
    return kLog2E * Config::kLowerBound * fast_reciprocal(1 + fast_exp2(-kLog2E * rate * (gate + bias)));
  return -rate * softplus2(fmaf(gate, kLog2E, kLog2E * bias));
}

template <class Config>
float decay_factor(float gate, float bias, float rate) {
  return fast_exp2(log2_decay<Config>(gate, bias, rate));
}

template <class Config>
float read_beta(const Params& params, int token, int value_head) {
  const u64 address = params.beta.at(token, value_head);
  return params.beta_is_fp32 != 0 ? read_one<Fp32>(address) : read_element<Config>(address);
}

template <class Config>
float activated_beta(float beta) {
  if constexpr (Config::kBeta == Beta::kGiven) return beta;
  return (Config::kBeta == Beta::kDoubleSigmoid ? 2 : 1) * sigmoid(beta);
}

// What a query or key is multiplied by, given its sum of squares.
template <class Config>
float l2_scale(float sum_of_squares) {
  return Config::kL2Norm ? fast_rsqrt(sum_of_squares + 1e-6F) : 1;
}

// Gathered into shared memory, so the tensors need no more than their elements' alignment.
template <class Config>
struct alignas(16) HeadWeights {
  struct alignas(8) Taps {
    u16 oldest_first[kConvTaps];
  };

  Taps taps[2 * Config::kHeadDim + Config::kValueDim];  // of q, k, then v
  float gate_bias[Config::kHeadDim];
  float norm_weight[Config::kValueDim];

  static HeadWeights& of_block() {
    __shared__ HeadWeights weights;
    static_assert(sizeof(HeadWeights) == head_weight_bytes(Config::kHeadDim, Config::kValueDim));
    return weights;
  }

  // The whole block calls these, and may read the results after a barrier.
  template <int kThreads>
  void load(const Params& params, int value_head) {
    const HeadProjections<Config> projections{params, value_head};
    if constexpr (Config::kConvWidth != 0) {
      load_taps<kThreads, Config::kHeadDim>(params, projections.queries());
      load_taps<kThreads, Config::kHeadDim>(params, projections.keys());
      load_taps<kThreads, Config::kValueDim>(params, projections.values());
    }
    for_each_own<kThreads, Config::kHeadDim>([&](int channel) {
      gate_bias[channel] = Config::kGate == Gate::kGiven ? 0
                                                         : read_constant<float>(params.dt_bias.row(value_head),
                                                                                Config::kDecayByHead ? 0 : channel);
    });
    load_norm_weight<kThreads>(params);
  }

  template <int kThreads>
  void load_norm_weight(const Params& params) {
    if constexpr (Config::kOutputNorm != OutputNorm::kNone) {
      for_each_own<kThreads, Config::kValueDim>(
          [&](int channel) { norm_weight[channel] = read_constant<float>(params.norm_weight, channel); });
    }
  }

 private:
  template <int kThreads, int kChannels>
  void load_taps(const Params& params, const Projection& projection) {
    for_each_own<kThreads, kChannels * kConvTaps>([&](int index) {
      const int channel = index / kConvTaps;
      const int column = index % kConvTaps - (kConvTaps - Config::kConvWidth);
      taps[projection.first_weight + channel].oldest_first[index % kConvTaps] =
          column < 0 ? 0 : read_constant<u16>(params.conv_weight.row(projection.first_channel + channel), column);
    });
  }
};

template <class Config>
float decay_rate(const Params& params, int value_head) {
  return Config::kGate == Gate::kGiven ? 0 : fast_exp2(kLog2E * read_constant<float>(params.a_log, value_head));
}

}  // namespace kg::kda
