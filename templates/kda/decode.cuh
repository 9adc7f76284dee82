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
    const Matrix corner = own_corner(stored, first_column);
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      take(vec, resumes ? load_global<Vec16>(address_of(vec, corner)) : Vec16{});
    }
  }

  // A draft goes on from the rounded values, as a later call would, and so gives the bits of plain decoding.
  void store(Matrix stored, int first_column) {
    const Matrix corner = own_corner(stored, first_column);
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      float own[kVecValues];
#pragma unroll
      for (int i = 0; i < kVecValues; ++i) own[i] = at(vec, i);
      const Vec16 rounded = from_floats<Stored>(own);
      store_global<Vec16>(address_of(vec, corner), rounded);
      if constexpr (Config::kSpeculative) take(vec, rounded);
    }
  }

 private:
  static constexpr int kVecs = kOwnColumns * kOwnKeys / kVecValues;

  static constexpr int own_column(int vec, int i) { return kByValue ? vec * kVecValues / kOwnKeys : i; }
  static constexpr int own_key(int vec, int i) { return kByValue ? vec * kVecValues % kOwnKeys + i : vec; }

  float& at(int vec, int i) { return values[own_column(vec, i)][own_key(vec, i)]; }

  // Of this thread's first vector. The others lie at the same distances from it in every thread.
  static Matrix own_corner(Matrix stored, int first_column) {
    const int value = first_column + column(0);
    const u64 corner = kByValue ? stored.row(value) + key_channel(0) * Stored::kBytes
                                : stored.row(key_channel(0)) + value * Stored::kBytes;
    return {unhoisted_address(corner), stored.row_stride};
  }

  static u64 address_of(int vec, Matrix corner) {
    if (!kByValue) return corner.row(own_key(vec, 0) * kKeyLanes);
    return corner.row(own_column(vec, 0) * (kThreads / kKeyLanes)) + own_key(vec, 0) * kKeyLanes * Stored::kBytes;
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

  static constexpr int kDecays = Config::kDecayByHead ? 1 : Config::kHeadDim;

  float activated[2 * Config::kHeadDim + State::kColumns];  // q, k, then v
  float output[State::kColumns];
  float decay[kDecays];

  const float* query() const { return activated; }
  const float* key() const { return activated + Config::kHeadDim; }
  const float* value() const { return activated + 2 * Config::kHeadDim; }

  static TokenVectors& of_block() {
    __shared__ TokenVectors vectors;
    return vectors;
  }
};

// A thread's share of one token's raw inputs and of their weights. Making it only starts the loads, so that they and
// the state's take one trip to memory together.
template <class Config>
class TokenInputs {
  using Element = typename Config::Element;
  using Vectors = TokenVectors<Config>;
  static constexpr int kThreads = DecodeState<Config>::kThreads;
  static constexpr int kTaps = larger(Config::kConvWidth, 1);
  // Pairs of channels, in the order of Vectors::activated.
  static constexpr int kPairs = Config::kHeadDim + DecodeState<Config>::kColumns / 2;
  static constexpr int kOwnPairs = ceil_div(kPairs, kThreads);
  static constexpr int kOwnGates = Config::kDecayByHead ? 1 : 2;

 public:
  TokenInputs(const Params& params, const Sequence<Config>& sequence, int value_head, int first_column, int token) {
    const HeadProjections<Config> projections{params, value_head};
#pragma unroll
    for (int own = 0; own < kOwnPairs; ++own) {
      if (pair(own) >= kPairs) continue;
      const int of_values = 2 * (pair(own) - Config::kHeadDim);
      const Projection projection = of_values >= 0                   ? projections.values()
                                    : of_values >= -Config::kHeadDim ? projections.keys()
                                                                     : projections.queries();
      const int channel = of_values >= 0 ? first_column + of_values : 2 * pair(own) % Config::kHeadDim;
#pragma unroll
      for (int earlier = 0; earlier < kTaps; ++earlier) {
        const RawRow row = raw_row(params, sequence, projection, token - earlier);
        raw_[own][earlier] = earlier == 0 || row.exists ? load_global<u32>(row.address + 2 * channel) : 0;
      }
      if constexpr (Config::kConvWidth != 0) load_taps(params.conv_weight, projection.first_channel + channel, own);
    }
    if (first_gate() >= Vectors::kDecays) return;
    if constexpr (Config::kGate != Gate::kGiven) a_log_ = load_global<float>(params.a_log, value_head);
#pragma unroll
    for (int own = 0; own < kOwnGates; ++own) {
      const u64 row = params.g.at(sequence.first_token + token, value_head);
      if constexpr (Config::kGate == Gate::kGiven) {
        gates_[own] = load_global<u32>(row, first_gate() + own);
      } else {
        gates_[own] = load_global<u16>(row, first_gate() + own);
        biases_[own] = load_global<float>(params.dt_bias.row(value_head), first_gate() + own);
      }
    }
  }

  // The whole block calls this, and may read the results after a barrier.
  void activate_into(Vectors& vectors) const {
#pragma unroll
    for (int own = 0; own < kOwnPairs; ++own) {
      if (pair(own) >= kPairs) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) vectors.activated[2 * pair(own) + half] = activated(own, half);
    }
    if (first_gate() >= Vectors::kDecays) return;
#pragma unroll
    for (int own = 0; own < kOwnGates; ++own) {
      const float gate = Config::kGate == Gate::kGiven ? __uint_as_float(gates_[own]) : Element::first(gates_[own]);
      vectors.decay[first_gate() + own] = decay_factor<Config>(gate, biases_[own], fast_exp2(kLog2E * a_log_));
    }
  }

 private:
  static int pair(int own) { return own * kThreads + static_cast<int>(thread_index()); }
  // Counted from the last thread, which is the likeliest to have no pair.
  static int first_gate() { return kOwnGates * (kThreads - 1 - static_cast<int>(thread_index())); }

  // A channel's taps are one load if they are aligned, as they usually are.
  void load_taps(Matrix weights, int first_channel, int own) {
    const bool aligned = kTaps == kConvTaps && (weights.address | weights.row_stride) % sizeof(u64) == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u64 row = weights.row(first_channel + half);
      u64& taps = taps_[own][half];
      taps = aligned ? load_global<u64>(row) : 0;
#pragma unroll(kTaps == kConvTaps ? 1 : kTaps)
      for (int tap = 0; !aligned && tap < kTaps; ++tap) taps |= u64{load_global<u16>(row, tap)} << 16 * tap;
    }
  }

  float activated(int own, int half) const {
    const auto raw = [&](int earlier) {
      return half == 0 ? Element::first(raw_[own][earlier]) : Element::second(raw_[own][earlier]);
    };
    if constexpr (Config::kConvWidth == 0) return raw(0);
    float sum = 0;
#pragma unroll
    for (int earlier = 0; earlier < kTaps; ++earlier)
      sum = fmaf(raw(earlier), Element::first(static_cast<u16>(taps_[own][half] >> 16 * (kTaps - 1 - earlier))), sum);
    return silu(sum);
  }

  u32 raw_[kOwnPairs][kTaps];
  u64 taps_[kOwnPairs][2];  // oldest first
  u32 gates_[kOwnGates];
  float biases_[kOwnGates] = {};
  float a_log_ = 0;
};

// x^T S at this thread's value channels, where x is `vector` after the L2 norm.
template <class Config>
struct StateProduct {
  using State = DecodeState<Config>;

  float sums[State::kOwnColumns] = {};
  float scale;  // that normalises the vector

  StateProduct(const State& state, const float* vector) {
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
    for (int key = 0; key < State::kOwnKeys; ++key)
      column[key] *= token.decay[Config::kDecayByHead ? 0 : State::key_channel(key)];
  }
  // v_new = beta (v - k^T S);  S += k v_new^T
  const StateProduct<Config> by_key(state, token.key());
#pragma unroll
  for (int column = 0; column < State::kOwnColumns; ++column) {
    const float v_new = by_key.scale * beta * (token.value()[State::column(column)] - by_key.sums[column]);
#pragma unroll
    for (int key = 0; key < State::kOwnKeys; ++key) {
      state.values[column][key] = fmaf(token.key()[State::key_channel(key)], v_new, state.values[column][key]);
    }
  }
  // o = scale q^T S
  const StateProduct<Config> by_query(state, token.query());
  if (State::key_lane() != 0) return;
#pragma unroll
  for (int column = 0; column < State::kOwnColumns; ++column) {
    token.output[State::column(column)] = Config::kScale * by_query.sums[column];
  }
}

// The first warp writes a token's output. A slice is not a whole row, so it goes out without the norm.
template <class Config>
class TokenOutput {
  static constexpr int kVecs = DecodeState<Config>::kColumns / 8;
  static constexpr bool kIsWholeRow = kVecs == OutputVec<Config>::kPerRow;

 public:
  // Starts to read the norm's gate.
  TokenOutput(const Params& params, Sequence<Config> sequence, int value_head, int token)
      : token_(sequence.first_token + token) {
    sequence.length = token + 1;
    if constexpr (kIsWholeRow) row_ = {params, sequence, value_head, token, static_cast<int>(thread_index())};
  }

  void write(const Params& params, int value_head, int first_column) const {
    if (threadIdx.x >= kWarpSize) return;
    float values[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = TokenVectors<Config>::of_block().output[threadIdx.x % kVecs * 8 + i];
    if constexpr (kIsWholeRow) {
      row_.write(params, value_head, values);
    } else if (threadIdx.x < kVecs) {
      store_global<Vec16>(params.out.at(token_, value_head) + 2 * first_column, threadIdx.x,
                          from_floats<typename Config::RawOutput>(values));
    }
  }

 private:
  int token_;
  OutputVec<Config> row_;
};

template <class Config>
void decode_slice(const Params& params, const Sequence<Config>& sequence, int value_head, int first_column) {
  auto& vectors = TokenVectors<Config>::of_block();
  DecodeState<Config> state;
  state.load(params.state.at(sequence.start_slot, value_head), first_column, sequence.resumes);
#pragma unroll 1
  for (int token = 0; token < sequence.length; ++token) {
    const TokenInputs<Config> inputs(params, sequence, unhoisted(value_head), first_column, token);
    const TokenOutput<Config> output(params, sequence, value_head, token);
    const float beta = read_beta<Config>(params, sequence.first_token + token, value_head);
    const int slot = sequence.slot_after(params, token);
    if (token == 0 && first_column == 0)
      HeadWeights<Config>::of_block().template load_norm_weight<DecodeState<Config>::kThreads>(params);
    inputs.activate_into(vectors);
    __syncthreads();
    delta_rule_step(state, vectors, activated_beta<Config>(beta));
    __syncthreads();
    output.write(params, value_head, first_column);
    if (slot != kNoSlot) state.store(params.state.at(slot, value_head), first_column);
    if (const int checkpoint = sequence.checkpoint_after(params, token + 1); checkpoint != kNoSlot)
      state.store(params.state.at(checkpoint, value_head), first_column);
  }
}

template <LayerConfig Config>
void decode(const Params& params) {
  if (audit_in_last_blocks<Config>(params)) return;
  constexpr int kColumns = DecodeState<Config>::kColumns;
  const auto sequence = Sequence<Config>::read(params, blockIdx.x / Config::kValueHeads);
  const int value_head = blockIdx.x % Config::kValueHeads;
  if (sequence.length == 0 || (params.longest_decode != 0 && sequence.length > params.longest_decode)) return;
  if (sequence.start_slot == kNoSlot) return write_zeros(params, sequence, value_head, 1);
#pragma unroll 1
  for (int column = 0; column < Config::kValueDim; column += kColumns)
    decode_slice(params, sequence, value_head, column);
  if constexpr (kColumns < Config::kValueDim && Config::kOutputNorm != OutputNorm::kNone) {
    __syncthreads();
    normalise_in_place(params, sequence, value_head, {0, sequence.length});
  }
  write_conv_checkpoints<1, DecodeState<Config>::kThreads / kWarpSize>(params, sequence, value_head);
  if (warp_index() == 1) update_conv_state<1>(params, sequence, value_head);
}

}  // namespace kg::kda
