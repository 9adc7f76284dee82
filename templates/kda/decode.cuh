// The kernel kda_decode: the gated delta rule (Yang et al., "Gated Delta Networks", 2024) token by token in fp32, as in
// fla's fused_recurrent_kda. It serves decode and speculative verification. The time goes into moving the state, which
// is read once and written once. A block takes one value head of one sequence, of any length.
#pragma once

#include "kda/conv_state.cuh"
#include "kda/epilogue.cuh"

namespace kg::kda {

// A slice of a state in a block's registers, which moves in 16-byte vectors in either layout. A thread holds a few key
// channels of a few value channels. Neighbouring lanes hold the other key channels, so a sum over them is a few
// shuffles.
template <class Config>
struct DecodeState {
  using Stored = typename Config::StateElement;
  static constexpr bool kByValue = Config::kStateByValue;
  static constexpr int kThreads = decode_threads(Config::kHeadDim, Config::kValueDim);
  static constexpr int kColumns = slice_columns(Config::kHeadDim, Config::kValueDim);
  static constexpr int kVecValues = kVecBytes / Stored::kBytes;
  static constexpr int kKeyLanes =
      kByValue ? smaller(8, Config::kHeadDim / kVecValues) : kThreads / (kColumns / kVecValues);
  static constexpr int kOwnKeys = Config::kHeadDim / kKeyLanes;
  static constexpr int kOwnColumns = kColumns * kKeyLanes / kThreads;
  static_assert(kKeyLanes <= kWarpSize && kOwnKeys >= 1 && kOwnColumns >= 1);

  float values[kOwnColumns][kOwnKeys];

  static int key_lane() { return static_cast<int>(thread_index() % kKeyLanes); }

  static int key_channel(int own) {
    if (!kByValue) return own * kKeyLanes + key_lane();
    return (own / kVecValues * kKeyLanes + key_lane()) * kVecValues + own % kVecValues;
  }

  // Within the slice.
  static int column(int own) {
    const int group = static_cast<int>(thread_index() / kKeyLanes);
    return kByValue ? own * (kThreads / kKeyLanes) + group : group * kVecValues + own;
  }

  void load(Matrix stored, int first_column, bool resumes) {
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      take(vec, resumes ? load_global<Vec16>(address_of(vec, stored, first_column)) : Vec16{});
    }
  }

  // Goes on from the rounded values, as a later call would: a draft then gives the bits of plain decoding.
  void store(Matrix stored, int first_column) {
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      float own[kVecValues];
#pragma unroll
      for (int i = 0; i < kVecValues; ++i) own[i] = at(vec, i);
      const Vec16 rounded = from_floats<Stored>(own);
      store_global<Vec16>(address_of(vec, stored, first_column), rounded);
      take(vec, rounded);
    }
  }

 private:
  static constexpr int kVecs = kOwnColumns * kOwnKeys / kVecValues;

  static constexpr int own_column(int vec, int i) { return kByValue ? vec * kVecValues / kOwnKeys : i; }
  static constexpr int own_key(int vec, int i) { return kByValue ? vec * kVecValues % kOwnKeys + i : vec; }

  float& at(int vec, int i) { return values[own_column(vec, i)][own_key(vec, i)]; }

  static u64 address_of(int vec, Matrix stored, int first_column) {
    const int key = key_channel(own_key(vec, 0));
    const int value = first_column + column(own_column(vec, 0));
    return kByValue ? stored.row(value) + key * Stored::kBytes : stored.row(key) + value * Stored::kBytes;
  }

  void take(int vec, const Vec16& bits) {
    float own[kVecValues];
    to_floats<Stored>(bits, own);
#pragma unroll
    for (int i = 0; i < kVecValues; ++i) at(vec, i) = own[i];
  }
};

// One token's vectors, in shared memory.
template <class Config>
struct alignas(16) TokenVectors {
  using State = DecodeState<Config>;

  float query[Config::kHeadDim];
  float key[Config::kHeadDim];
  float decay[Config::kHeadDim];
  float value[State::kColumns];
  float output[State::kColumns];

  static TokenVectors& of_block() {
    __shared__ TokenVectors vectors;
    return vectors;
  }

  // The whole block calls this, and may read the results after a barrier.
  void prepare(const Params& params, const Sequence<Config>& sequence, int value_head, int first_column, int token) {
    const HeadProjections<Config> projections{params, value_head};
    const auto activated = [&](const Projection& projection, int channel) {
      return activated_input(params, sequence, projection, token, channel);
    };
    for_each_own<State::kThreads, Config::kHeadDim>([&](int channel) {
      const float gate =
          read_gate<Config>(params.g.at(sequence.first_token + token, value_head), Config::kDecayByHead ? 0 : channel);
      const float own_query = activated(projections.queries(), channel);
      key[channel] = activated(projections.keys(), channel);
      query[channel] = own_query;
      decay[channel] = decay_factor<Config>(gate, HeadWeights<Config>::of_block().gate_bias[channel],
                                            decay_rate<Config>(params, value_head));
    });
    // Counted from the last thread, so that where there are threads to spare the values do not wait for the keys.
    const int column = State::kThreads - 1 - static_cast<int>(thread_index());
    if (column < State::kColumns) value[column] = activated(projections.values(), first_column + column);
  }

 private:
  static float activated_input(const Params& params, const Sequence<Config>& sequence, const Projection& projection,
                               int token, int channel) {
    const auto raw = [&](int earlier) {
      const RawRow row = raw_row(params, sequence, projection, token - earlier);
      return row.exists ? read_element<Config>(row.address, channel) : 0;
    };
    if constexpr (Config::kConvWidth == 0) return raw(0);
    const auto taps = HeadWeights<Config>::of_block().taps[projection.first_weight + channel];
    float sum = 0;
#pragma unroll
    for (int earlier = 0; earlier < Config::kConvWidth; ++earlier) {
      sum = fmaf(raw(earlier), Config::Element::first(taps.oldest_first[kConvTaps - 1 - earlier]), sum);
    }
    return silu(sum);
  }
};

// x^T S at this thread's value channels, where x is `vector` after the L2 norm.
template <class Config>
struct StateProduct {
  using State = DecodeState<Config>;

  float sums[State::kOwnColumns] = {};
  float scale;  // that normalises the vector

  StateProduct(const State& state, const float (&vector)[Config::kHeadDim]) {
    float squares = 0;
#pragma unroll
    for (int key = 0; key < State::kOwnKeys; ++key) {
      const float weight = vector[State::key_channel(key)];
      squares = fmaf(weight, weight, squares);
#pragma unroll
      for (int column = 0; column < State::kOwnColumns; ++column)
        sums[column] = fmaf(weight, state.values[column][key], sums[column]);
    }
    scale = l2_scale<Config>(sum_across<State::kKeyLanes>(squares));
#pragma unroll
    for (float& sum : sums) sum = scale * sum_across<State::kKeyLanes>(sum);
  }
};

template <class Config>
void delta_rule_step(DecodeState<Config>& state, TokenVectors<Config>& token, float beta) {
  using State = DecodeState<Config>;
  // S = diag(decay) S
#pragma unroll
  for (auto& column : state.values) {
#pragma unroll
    for (int key = 0; key < State::kOwnKeys; ++key) column[key] *= token.decay[State::key_channel(key)];
  }
  // v_new = beta (v - k^T S);  S += k v_new^T
  const StateProduct<Config> by_key(state, token.key);
#pragma unroll
  for (int column = 0; column < State::kOwnColumns; ++column) {
    const float v_new = by_key.scale * beta * (token.value[State::column(column)] - by_key.sums[column]);
#pragma unroll
    for (int key = 0; key < State::kOwnKeys; ++key) {
      state.values[column][key] = fmaf(token.key[State::key_channel(key)], v_new, state.values[column][key]);
    }
  }
  // o = scale q^T S
  const StateProduct<Config> by_query(state, token.query);
  if (State::key_lane() != 0) return;
#pragma unroll
  for (int column = 0; column < State::kOwnColumns; ++column) {
    token.output[State::column(column)] = Config::kScale * by_query.sums[column];
  }
}

// The first warp writes a token's output. A slice is not a whole row, so it goes out without the norm.
template <class Config>
void write_token(const Params& params, const Sequence<Config>& sequence, int value_head, int first_column, int token) {
  constexpr int kVecs = DecodeState<Config>::kColumns / 8;
  if (threadIdx.x >= kWarpSize) return;
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = TokenVectors<Config>::of_block().output[threadIdx.x % kVecs * 8 + i];
  if constexpr (kVecs == OutputVec<Config>::kPerRow) {
    Sequence<Config> up_to_token = sequence;
    up_to_token.length = token + 1;
    OutputVec<Config>(params, up_to_token, value_head, token, threadIdx.x).write(params, value_head, values);
  } else if (threadIdx.x < kVecs) {
    store_global<Vec16>(params.out.at(sequence.first_token + token, value_head) + 2 * first_column, threadIdx.x,
                        from_floats<typename Config::RawOutput>(values));
  }
}

// The first token's inputs are read only after the state has arrived. By then they should be in L2.
template <class Config>
void prefetch_first_token(const Params& params, const Sequence<Config>& sequence, int value_head) {
  const int byte = lane_index() % 8 * kCacheLineBytes;
  const int earlier = lane_index() / 8;
  const auto prefetch_window = [&](const Projection& projection, int channels) {
    const RawRow row = raw_row(params, sequence, projection, -earlier);
    if (row.exists && byte < 2 * channels && earlier < larger(Config::kConvWidth, 1))
      prefetch_to_l2(row.address + byte);
  };
  const auto prefetch_row = [&](const HeadTensor& tensor, int bytes) {
    if (earlier == 0 && byte < bytes) prefetch_to_l2(tensor.at(sequence.first_token, value_head) + byte);
  };
  const HeadProjections<Config> projections{params, value_head};
  prefetch_window(projections.queries(), Config::kHeadDim);
  prefetch_window(projections.keys(), Config::kHeadDim);
  prefetch_window(projections.values(), Config::kValueDim);
  prefetch_row(params.beta, 1);
  prefetch_row(params.g, Config::kDecayByHead ? 1 : Config::kHeadDim * (Config::kGate == Gate::kGiven ? 4 : 2));
  if (Config::kOutputNorm != OutputNorm::kNone) prefetch_row(params.z, 2 * Config::kValueDim);
}

template <class Config>
void decode_slice(const Params& params, const Sequence<Config>& sequence, int value_head, int first_column) {
  auto& vectors = TokenVectors<Config>::of_block();
  if (warp_index() == 0) prefetch_first_token(params, sequence, value_head);
  DecodeState<Config> state;
  state.load(params.state.at(sequence.start_slot, value_head), first_column, sequence.resumes);
  if (first_column == 0)
    HeadWeights<Config>::of_block().template load<DecodeState<Config>::kThreads>(params, value_head);
  __syncthreads();
#pragma unroll 1
  for (int token = 0; token < sequence.length; ++token) {
    const float beta = read_beta<Config>(params, sequence.first_token + token, value_head);
    const int slot = sequence.slot_after(params, token);
    vectors.prepare(params, sequence, unhoisted(value_head), first_column, token);
    __syncthreads();
    delta_rule_step(state, vectors, activated_beta<Config>(beta));
    if (slot != kNoSlot) state.store(params.state.at(slot, value_head), first_column);
    __syncthreads();
    write_token(params, sequence, value_head, first_column, token);
  }
  __syncthreads();
}

template <LayerConfig Config>
void decode(const Params& params) {
  if (audit_in_last_blocks<Config>(params)) return;
  constexpr int kColumns = DecodeState<Config>::kColumns;
  const auto sequence = Sequence<Config>::read(params, blockIdx.x / Config::kValueHeads);
  const int value_head = blockIdx.x % Config::kValueHeads;
  if (sequence.length == 0) return;
  if (sequence.start_slot == kNoSlot) return write_zeros(params, sequence, value_head, 1);
#pragma unroll 1
  for (int column = 0; column < Config::kValueDim; column += kColumns)
    decode_slice(params, sequence, value_head, column);
  if constexpr (kColumns < Config::kValueDim && Config::kOutputNorm != OutputNorm::kNone)
    normalise_in_place(params, sequence, value_head, {0, sequence.length});
  if (warp_index() == 1) update_conv_state<1>(params, sequence, value_head);
}

}  // namespace kg::kda
