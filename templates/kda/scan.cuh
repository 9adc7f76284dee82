// The recurrence over prepared chunks (see chunk.cuh). The kernel kda_scan, second in the multi-kernel plan, does that
// alone. Value channels do not interact, so it cuts a head into slices, one to a block. The first warps of a block hold
// the state; all of them load the chunks.
#pragma once

#include "kda/chunk.cuh"
#include "kda/conv_state.cuh"
#include "kda/epilogue.cuh"
#include "sm80/cp_async.cuh"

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
  }

  void store(const Params& params, const Sequence<Config>& sequence, int value_head, int first_column) {
    if (!sequence.ends) return;
    for_each_pair(params.state.at(sequence.start_slot, value_head), first_column,
                  [](u64 at, i64 step, float x, float y) {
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
    // K S, and O = Q S
    Square key_state{};
    Square outputs{};
#pragma unroll
    for (int depth = 0; depth < Config::kHeadDim / 16; ++depth) {
      const auto state = Operands::of(state_, depth);
      add_transposed_product<Tiles::kTerms>(key_state, state, [&](int term) { return chunk.keys(term); }, 16 * depth);
      add_transposed_product<Tiles::kTerms>(outputs, state, [&](int term) { return chunk.queries(term); }, 16 * depth);
    }

    // v_new = T (V - diag(key_scales) K S)
    Terms<kPreparesValues<Config> ? Tiles::kTerms : 1> values;
    values.for_each(
        [&](Fragment& fragment, int term) { chunk.values(term).load_left_transposed(fragment, first_column); });
    Square residual = values.sum();
    scale_columns(key_state, chunk.key_scale(0));
    residual.for_each(
        [&](float& value, int thread_row, int thread_column) { value -= key_state.at(thread_row, thread_column); });
    Square v_new_sum{};
    add_transposed_product<Tiles::kWyTerms>(
        v_new_sum, Operands::of(residual), [&](int term) { return chunk.wy_t(term); }, 0);
    const auto v_new = Operands::of(v_new_sum);

    // S = diag(chunk_decays) S + K_end^T v_new
    scale_columns(state_, chunk.chunk_decay(0));
#pragma unroll
    for (int column = 0; column < Config::kHeadDim / 16; ++column) {
      Operands keys;
      keys.for_each([&](Fragment& fragment, int term) { chunk.keys_to_end(term).load_right(fragment, 16 * column); });
      multiply_terms(state_, column, v_new, keys);
    }

    // O = diag(query_scales) O + A v_new
    scale_columns(outputs, chunk.query_scale(0));
    add_transposed_product<Tiles::kTerms>(outputs, v_new, [&](int term) { return chunk.scores(term); }, 0);
    __syncwarp();
    chunk.values().store_left_transposed(rounded_to<typename Config::RawOutput>(outputs).fragments[0][0], first_column);
  }

  // right_tile(term) gives the tiles of the right operand.
  template <int kRightTerms, class Left, class RightTile>
  static void add_transposed_product(Square& sum, const Left& left, RightTile right_tile, int column) {
    Terms<kRightTerms> right;
    right.for_each([&](Fragment& fragment, int term) { right_tile(term).load_right_transposed(fragment, column); });
    multiply_terms(sum, 0, left, right);
  }

  // `factors` is an array of floats in shared memory.
  template <class Values>
  static void scale_columns(Values& values, u32 factors) {
    const u32 own = factors + 4 * Values::column_of(0);
#pragma unroll
    for (int thread_column = 0; thread_column < Values::kThreadColumns; thread_column += 2) {
      const Float2 pair = load_shared_pair(own + 4 * 4 * thread_column);
#pragma unroll
      for (int thread_row = 0; thread_row < 2; ++thread_row) {
        values.at(thread_row, thread_column) *= pair.x;
        values.at(thread_row, thread_column + 1) *= pair.y;
      }
    }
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
