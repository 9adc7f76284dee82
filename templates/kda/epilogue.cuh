// The epilogue: writes output rows, through the gated RMS norm if the spec has one.
#pragma once

#include "kda/layer.cuh"

namespace kg::kda {

// The gated RMS norm of eight values of a row, given the whole row's sum of squares.
template <class Config>
void gated_norm(float (&values)[8], float squares, const Vec16& gate, int first_channel) {
  const float rms = quick_sqrt(squares / Config::kValueDim + Config::kNormEps);
  float gates[8];
  to_floats<typename Config::Element>(gate, gates);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float sigmoid_over_rms = fast_reciprocal(fmaf(fast_exp2(-kLog2E * gates[i]), rms, rms));
    const float factor = Config::kOutputNorm == OutputNorm::kSilu ? gates[i] * sigmoid_over_rms : sigmoid_over_rms;
    values[i] *= HeadWeights<Config>::of_block().norm_weight[first_channel + i] * factor;
  }
}

// Eight values of one token's output. Neighbouring lanes share a row.
template <class Config>
class OutputVec {
  using Element = typename Config::Element;

 public:
  static constexpr int kPerRow = Config::kValueDim / 8;

  OutputVec() = default;

  // Counts vectors from the start of token `first`. Starts to read the gate, so make vectors early.
  OutputVec(const Params& params, const Sequence<Config>& sequence, int value_head, int first, int index)
      : token_(sequence.first_token + first + index / kPerRow),
        vec_(index % kPerRow),
        exists_(first + index / kPerRow < sequence.length) {
    if (Config::kOutputNorm != OutputNorm::kNone && exists_) {
      gate_ = load_vec(params.z.at(token_, value_head) + vec_ * kVecBytes, params.z.is_aligned_to(kVecBytes));
    }
  }

  Vec16 read_back(const Params& params, int value_head) const {
    return exists_ ? load_global<Vec16>(params.out.at(token_, value_head), vec_) : Vec16{};
  }

  // The whole warp calls this.
  void write(const Params& params, int value_head, float (&values)[8]) const {
    if constexpr (Config::kOutputNorm != OutputNorm::kNone) rms_norm(values);
    if (exists_) store_global<Vec16>(params.out.at(token_, value_head), vec_, from_floats<Element>(values));
  }

  void write(const Params& params, int value_head, const Vec16& rounded) const {
    float values[8];
    to_floats<typename Config::RawOutput>(rounded, values);
    write(params, value_head, values);
  }

 private:
  void rms_norm(float (&values)[8]) const {
    float squares = 0;
#pragma unroll
    for (const float value : values) squares = fmaf(value, value, squares);
    gated_norm<Config>(values, sum_across<kPerRow>(squares), gate_, 8 * vec_);
  }

  int token_;
  int vec_;
  bool exists_;
  Vec16 gate_{};
};

// For outputs that several blocks, or several passes of one, wrote without the norm.
template <class Config>
void normalise_in_place(const Params& params, const Sequence<Config>& sequence, int value_head, Span tokens) {
  using Vec = OutputVec<Config>;
  const int tokens_per_pass = blockDim.x / Vec::kPerRow;
  for (int first = tokens.begin; first < tokens.end; first += tokens_per_pass) {
    const Vec vec(params, sequence, value_head, first, threadIdx.x);
    vec.write(params, value_head, vec.read_back(params, value_head));
  }
}

// The output of a sequence that is padding.
template <class Config>
void write_zeros(const Params& params, const Sequence<Config>& sequence, int first_head, int heads) {
  constexpr int kPerRow = OutputVec<Config>::kPerRow;
  for (int token = 0; token < sequence.length; ++token) {
    for (int index = threadIdx.x; index < heads * kPerRow; index += blockDim.x) {
      store_global<Vec16>(params.out.at(sequence.first_token + token, first_head + index / kPerRow), index % kPerRow,
                          {});
    }
  }
}

// The kernel kda_finish, for heads that kda_fused takes in slices. The norm needs whole rows.
template <LayerConfig Config>
void epilogue(const Params& params) {
  const auto round = RoundOfBlock<Config>::find(params);
  if (!round.exists()) return;
  HeadWeights<Config>::of_block().template load_norm_weight<kChunkThreads>(params);
  __syncthreads();
  // A pass may cover more tokens than a round has, and those are another block's.
  Sequence<Config> up_to_end = round.sequence;
  up_to_end.length = smaller(round.first + kRoundTokens, round.sequence.length);
  normalise_in_place(params, up_to_end, round.value_head, {round.first, up_to_end.length});
}

}  // namespace kg::kda
