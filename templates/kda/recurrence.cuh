// The recurrence over prepared chunks. chunk.cuh has the maths.
#pragma once

#include "kda/chunk_products.cuh"
#include "kda/layer.cuh"

namespace kg::kda {

// The state of 16 value channels, in one warp's fp32 accumulators. Everything is transposed, with value channels as
// rows: then each product's result is, in the same registers, the left operand of the next, and warps exchange nothing.
template <class Config>
class StateTile {
  using Stored = typename Config::StateElement;

 public:
  void load(const Params& params, const Sequence<Config>& sequence, int value_head, int first_column) {
    state_ = {};
    if (!sequence.has_start_state()) return;
    for_each_pair(sequence.start_state(params, value_head), first_column, [](u64 at, i64 step, float& x, float& y) {
      const Float2 pair =
          Config::kStateByValue ? read_pair<Stored>(at) : Float2{read_one<Stored>(at), read_one<Stored>(at + step)};
      x = pair.x;
      y = pair.y;
    });
    if constexpr (Config::kWgmma) tie_to_accumulators();
  }

  void store(Matrix stored, int first_column) {
    for_each_pair(stored, first_column, [](u64 at, i64 step, float x, float y) {
      if constexpr (Config::kStateByValue) {
        write_pair<Stored>(at, x, y);
      } else {
        write_one<Stored>(at, x);
        write_one<Stored>(at + step, y);
      }
    });
  }

  // Takes in a chunk, and leaves its outputs where its values were.
  template <class Tiles>
  void advance(Tiles chunk, int first_column) {
    using Operands = Terms<Tiles::kTerms>;
    using Products = decltype(products_for<Config, Tiles>());
    // K S, and O = Q S
    StateReadout readout{};
    Products::start_readout(readout, state_, chunk);
    Terms<kPreparesValues<Config> ? Tiles::kTerms : 1> values;
    values.for_each(
        [&](Fragment& fragment, int term) { chunk.values(term).load_left_transposed(fragment, first_column); });
    const Float4 key_scales = load_shared_float4(chunk.key_scales().own_four(0));
    Products::template wait<0>(readout);

    // v_new = T (V - diag(key_scales) K S)
    const float scales[4] = {key_scales.x, key_scales.y, key_scales.z, key_scales.w};
    Square residual = values.sum();
    residual.for_each(
        [&](float& value, int half, int own) { value = fmaf(-scales[own], readout.by_keys.at(half, own), value); });
    Square v_new{};
    Products::template start_square<false, Tiles::kWyTerms>(v_new, Operands::of(residual),
                                                            [&](int term) { return chunk.wy_t(term); });
    Square outputs = readout.by_queries;
    scale_columns(outputs, chunk.query_scales());
    chunk.decay(state_);  // any earlier, and ptxas would wait for the readout first
    Square end_scales;
    if constexpr (Config::kDecayByHead) {
      end_scales.for_each([](float& value, int, int) { value = 1; });
      scale_columns(end_scales, chunk.end_scales());
    }
    Products::template wait<0>(v_new);

    // O = diag(query_scales) O + A v_new;  S += K_end^T v_new
    const Operands for_outputs = Operands::of(v_new);
    if constexpr (Config::kDecayByHead)
      v_new.for_each([&](float& value, int half, int own) { value *= end_scales.at(half, own); });
    const Operands for_state = Operands::of(v_new);
    Products::template start_square<true, Tiles::kTerms>(outputs, for_outputs,
                                                         [&](int term) { return chunk.scores(term); });
    Products::start_update(state_, for_state, chunk);
    Products::template wait<1>(outputs);
    __syncwarp();
    chunk.values().store_left_transposed(rounded_to<typename Config::RawOutput>(outputs).fragments[0][0], first_column);
    Products::template wait<0>(state_);
  }

 private:
  // Adds zeros on the tensor cores. ptxas would keep values that were loaded one by one in registers of their own, and
  // copy all of them out of wgmma's for every chunk.
  void tie_to_accumulators() {
#pragma unroll
    for (auto& fragment : state_.fragments[0]) mma(Operand{}, fragment, {}, 0, 0);
  }

  // Calls visit(address, bytes to the second value, first value, second value) for neighbouring key channels.
  template <class Visit>
  void for_each_pair(Matrix stored, int first_column, Visit visit) {
    const i64 key_step = Config::kStateByValue ? Stored::kBytes : stored.row_stride;
    const i64 value_step = Config::kStateByValue ? stored.row_stride : Stored::kBytes;
    const u64 own = stored.address + (first_column + state_.row_of(0)) * value_step + state_.column_of(0) * key_step;
#pragma unroll
    for (int thread_column = 0; thread_column < state_.kThreadColumns; thread_column += 2) {
#pragma unroll
      for (int thread_row = 0; thread_row < 2; ++thread_row) {
        visit(own + 8 * thread_row * value_step + 4 * thread_column * key_step, key_step,
              state_.at(thread_row, thread_column), state_.at(thread_row, thread_column + 1));
      }
    }
  }

  Accumulator<kStateTileColumns, Config::kHeadDim> state_;
};

}  // namespace kg::kda
