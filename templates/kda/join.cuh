// The kernel kda_join: chains the summaries of a split sequence, S = M S + B, and leaves each part's start state in the
// workspace (see parts.cuh). Value channels do not interact, so a block takes some tiles of them. A warp has 16 rows.
#pragma once

#include "common/elements.cuh"
#include "kda/chunk.cuh"
#include "kda/scheduler.cuh"

namespace kg::kda {

// This warp's rows of a summary.
template <class Config>
struct SummaryRows {
  static constexpr int kKeyTiles = Config::kHeadDim / 16;

  u64 address;

  static SummaryRows of(const Params& params, int seat, int value_head, int segment, int row_tile) {
    constexpr PartLayout kLayout = kPartLayout<Config>;
    return {part_address<Config>(params, seat, value_head) + segment * kLayout.summary_bytes() +
            row_tile * kLayout.row_tiles() * PartLayout::kTileBytes + lane_index() * kVecBytes};
  }

  // A tile of M is Terms<2>, and one of B a Square.
  template <class Tile>
  Tile load(int tile) const {
    return Vecs<Tile>::gather([&](int offset) { return load_global<Vec16>(at(tile, offset)); });
  }

  template <class Tile>
  void store(int tile, const Tile& values) const {
    Vecs<Tile>::scatter(values, [&](int offset, const Vec16& vec) { store_global(at(tile, offset), vec); });
  }

 private:
  u64 at(int tile, int offset) const { return address + tile * PartLayout::kTileBytes + offset * kWarpSize; }
};

// The block's tiles of S, in shared memory as right operands. Two terms keep 16 bits, so rounding does not add up.
template <class Config>
class JoinedState {
  static constexpr int kKeyTiles = Config::kHeadDim / 16;

 public:
  static void put(int tile, Square& rows) {
    auto terms = Terms<2>::of(rows);
    terms.for_each([](Fragment& fragment, int) {
#pragma unroll
      for (u32& pair : fragment) pair = transposed_in_warp(pair);
    });
    Vecs<Terms<2>>::scatter(terms,
                            [&](int offset, const Vec16& vec) { store_shared(at(tile, warp_index(), offset), vec); });
  }

  // This warp's rows of M S.
  static Square times(const Terms<2> (&transition)[kKeyTiles], int tile) {
    Square sum{};
#pragma unroll
    for (int depth = 0; depth < kKeyTiles; ++depth) {
      multiply_terms(sum, 0, transition[depth],
                     Vecs<Terms<2>>::gather([&](int offset) { return load_shared_vec(at(tile, depth, offset)); }));
    }
    return sum;
  }

 private:
  static u32 at(int tile, int depth, int offset) {
    return dynamic_shared_memory() + (tile * kKeyTiles + depth) * PartLayout::kTileBytes + offset * kWarpSize +
           lane_index() * kVecBytes;
  }
};

// Calls visit(value, its address in `state`) for this warp's rows of a tile of value channels.
template <class Config, class Visit>
void for_each_stored(Square& rows, Matrix state, int tile, Visit visit) {
  rows.for_each([&](float& value, int thread_row, int thread_column) {
    const int key = 16 * warp_index() + Square::row_of(thread_row);
    const int column = 16 * tile + Square::column_of(thread_column);
    constexpr int kBytes = Config::StateElement::kBytes;
    visit(value, Config::kStateByValue ? state.row(column) + key * kBytes : state.row(key) + column * kBytes);
  });
}

template <class Config>
void join_sequence(const Params& params, const Placement<Config>& placement, int value_head, int first_tile) {
  using Stored = typename Config::StateElement;
  using Rows = SummaryRows<Config>;
  const int tiles = params.join_tiles;
  const int segments_per_part = placement.parts.second_segment(0, params.split_costs) != 0 ? 2 : 1;
  const int segments = (placement.parts.count - 1) * segments_per_part;
  const auto summary = [&](int segment) {
    return Rows::of(params, placement.first_seat + (segment >> (segments_per_part - 1)), value_head,
                    segment & (segments_per_part - 1), warp_index());
  };
  const auto start_part = [&](int part, int tile, Square& rows) {
    for_each_stored<Config>(rows, part_start_state<Config>(params, placement.first_seat + part, value_head),
                            first_tile + tile, [](float value, u64 at) { write_one<Stored>(at, value); });
  };
  Terms<2> next[Rows::kKeyTiles];
  const auto fetch_transition = [&](int segment) {
#pragma unroll
    for (int depth = 0; depth < Rows::kKeyTiles; ++depth) next[depth] = summary(segment).template load<Terms<2>>(depth);
  };

  // The first part gets a copy, since the last may overwrite the state before the first has read it.
  fetch_transition(0);
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    Square rows{};
    if (placement.sequence.resumes) {
      for_each_stored<Config>(rows, placement.sequence.start_state(params, value_head), first_tile + tile,
                              [](float& value, u64 at) { value = read_one<Stored>(at); });
    }
    start_part(0, tile, rows);
    JoinedState<Config>::put(tile, rows);
  }

#pragma unroll 1
  for (int segment = 0; segment < segments; ++segment) {
    const auto added_to = [&](int tile) {
      return summary(segment).template load<Square>(Rows::kKeyTiles + first_tile + smaller(tile, tiles - 1));
    };
    Terms<2> transition[Rows::kKeyTiles];
#pragma unroll
    for (int depth = 0; depth < Rows::kKeyTiles; ++depth) transition[depth] = next[depth];
    // Loads return in order, so those of B go ahead of the next M.
    Square added[2] = {added_to(0), added_to(1)};
    if (segment + 1 < segments) fetch_transition(segment + 1);
    __syncthreads();
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      // S = M S + B
      Square rows = JoinedState<Config>::times(transition, tile);
      rows.for_each([&](float& value, int thread_row, int column) { value += added[0].at(thread_row, column); });
      added[0] = added[1];
      if (tile + 2 < tiles) added[1] = added_to(tile + 2);
      __syncthreads();
      JoinedState<Config>::put(tile, rows);
      if ((segment + 1) % segments_per_part == 0) start_part((segment + 1) / segments_per_part, tile, rows);
    }
  }
}

// A split sequence has an odd seat among its first two. If there are SMs to spare, several blocks share those out.
template <LayerConfig Config>
void join(const Params& params) {
  const int slices = Config::kValueDim / 16 / params.join_tiles;
  const int first_tile = blockIdx.x % slices * params.join_tiles;
  const int value_head = blockIdx.x / slices % Config::kValueHeads;
  const int pairs = params.part_seats / 2;
  const int own_pairs = ceil_div<int>(pairs, gridDim.x / slices / Config::kValueHeads);
  const int first_pair = blockIdx.x / slices / Config::kValueHeads * own_pairs;
#pragma unroll 1
  for (int pair = first_pair; pair < smaller(first_pair + own_pairs, pairs); ++pair) {
    const auto placement = Placement<Config>::of_seat(params, 2 * pair + 1);
    if (placement.parts.count < 2 || placement.first_seat / 2 != pair) continue;
    join_sequence(params, placement, value_head, first_tile);
    pair += placement.parts.count / 2 - 1;
  }
}

}  // namespace kg::kda
