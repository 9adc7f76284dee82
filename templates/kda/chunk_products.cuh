// The recurrence's products of a warp's registers and a chunk's tiles, by mma.sync or by wgmma. A product's sum may be
// touched only after wait().
#pragma once

#include "kda/chunk.cuh"
#include "sm90/wgmma.cuh"

namespace kg::kda {

// K S and Q S, transposed.
struct StateReadout {
  Square by_keys;
  Square by_queries;

  template <class Visit>
  void for_each(Visit visit) {
    by_keys.for_each(visit);
    by_queries.for_each(visit);
  }
};

struct WarpProducts {
  template <class State, class Tiles>
  static void start_readout(StateReadout& readout, State& state, Tiles chunk) {
    readout = {};
#pragma unroll
    for (int depth = 0; depth < State::kColumns / 16; ++depth) {
      const auto left = Terms<Tiles::kTerms>::of(state, depth);
      add_transposed<Tiles::kTerms>(readout.by_keys, left, [&](int term) { return chunk.keys(term); }, 16 * depth);
      add_transposed<Tiles::kTerms>(
          readout.by_queries, left, [&](int term) { return chunk.queries(term); }, 16 * depth);
    }
  }

  // sum = left x right^T, or with kAdd sum += that. right_tile(term) gives the terms of a square.
  template <bool kAdd, int kRightTerms, class Left, class RightTile>
  static void start_square(Square& sum, Left left, RightTile right_tile) {
    if constexpr (!kAdd) sum = {};
    add_transposed<kRightTerms>(sum, left, right_tile, 0);
  }

  // state += left x K_end
  template <class State, class Left, class Tiles>
  static void start_update(State& state, Left left, Tiles chunk) {
#pragma unroll
    for (int column = 0; column < State::kColumns / 16; ++column) {
      Terms<Tiles::kTerms> keys;
      keys.for_each([&](Fragment& fragment, int term) { chunk.keys_to_end(term).load_right(fragment, 16 * column); });
      multiply_terms(state, column, left, keys);
    }
  }

  template <int kLeftInFlight, class Sum>
  static void wait(Sum& /*finished*/) {}

 private:
  template <int kRightTerms, class Left, class RightTile>
  static void add_transposed(Square& sum, const Left& left, RightTile right_tile, int column) {
    Terms<kRightTerms> right;
    right.for_each([&](Fragment& fragment, int term) { right_tile(term).load_right_transposed(fragment, column); });
    multiply_terms(sum, 0, left, right);
  }
};

// The same on sm_90a, for chunks that are not precise. Four warps read each tile once between them, where each would
// read it for mma.sync.
struct WarpgroupProducts {
  template <class State, class Tiles>
  static void start_readout(StateReadout& readout, State& state, Tiles chunk) {
    auto& sum = reinterpret_cast<float(&)[4][4]>(readout);
    auto left = rounded_to<Operand>(state);
    const Descriptor right(chunk.keys().tile);
    pin_operand(left.fragments[0]);
    wgmma_fence();
    wgmma<Operand, false, false>(sum, left.fragments[0][0], right.along_rows(0));
#pragma unroll
    for (int step = 1; step < State::kColumns / 16; ++step)
      wgmma<Operand, true, false>(sum, left.fragments[0][step], right.along_rows(step));
    wgmma_commit();
  }

  template <bool kAdd, int kRightTerms, class RightTile>
  static void start_square(Square& sum, Terms<1> left, RightTile right_tile) {
    const auto right = [&](int term) {
      return Descriptor(right_tile(term).tile).along_rows(right_tile(term).first_column / 16);
    };
    if constexpr (kAdd) pin(sum);
    pin_operand(left.fragments);
    wgmma_fence();
    wgmma<Operand, kAdd, false>(sum.fragments[0], left.fragments[0], right(kRightTerms - 1));
#pragma unroll
    for (int term = kRightTerms - 2; term >= 0; --term)
      wgmma<Operand, true, false>(sum.fragments[0], left.fragments[0], right(term));
    wgmma_commit();
  }

  template <class State, class Tiles>
  static void start_update(State& state, Terms<1> left, Tiles chunk) {
    pin(state);
    pin_operand(left.fragments);
    wgmma_fence();
    add_columns<0, Operand>(state, left.fragments[0],
                            Descriptor(chunk.keys_to_end().tile, chunk.keys_to_end().first_row), 0);
    wgmma_commit();
  }

  template <int kLeftInFlight, class Sum>
  static void wait(Sum& finished) {
    wgmma_wait<kLeftInFlight>(finished);
  }
};

template <class Config, class Tiles>
auto products_for() {
  if constexpr (Config::kWgmma && Tiles::kTerms == 1) {
    return WarpgroupProducts{};
  } else {
    return WarpProducts{};
  }
}

}  // namespace kg::kda
