// The kernel kda_summarise: finds the summary of a run of tokens (see parts.cuh) from its prepared chunks.
//
// It takes the chunks from last to first. With M and B the summary of the later ones, a chunk's own is folded in by
//
//   X = M K_end^T T,   B += X V,   M = M diag(chunk_decays) - X diag(key_scales) K
//
// That is three large products, where running the recurrence forwards on both M and B would take four.
#pragma once

#include "kda/join.cuh"
#include "kda/ring.cuh"
#include "sm90/wgmma.cuh"

namespace kg::kda {

// Sixteen rows of a summary, in one warp's accumulators. Rows do not interact. Where there are warps to spare, several
// have the same rows of M, and share those of B.
template <class Config>
class SummaryTile {
  static constexpr int kKeyTiles = Config::kHeadDim / 16;
  static constexpr int kSliceTiles = Config::kRing.chunk.columns / 16;
  static constexpr int kValueTiles = larger(kSliceTiles * kKeyTiles / kChunkWarps, 1);

 public:
  SummaryTile() {
    transition_.for_each([](float& value, int thread_row, int thread_column) {
      value = 16 * row_tile() + Square::row_of(thread_row) == Square::column_of(thread_column) ? 1 : 0;
    });
  }

  static bool has_this_warp() { return first_value_tile() < kSliceTiles; }

  // Takes in the chunk before those so far.
  template <class Tiles>
  void prepend(Tiles chunk) {
    using Operands = Terms<Tiles::kTerms>;
    // X = M K_end^T T. Along a key that repeats, M falls to 0, but the rounding of one term would add to B in every
    // chunk.
    Square by_keys{};
#pragma unroll
    for (int depth = 0; depth < kKeyTiles; ++depth) {
      Operands keys;
      keys.for_each([&](Fragment& part, int term) { chunk.keys_to_end(term).load_right_transposed(part, 16 * depth); });
      multiply_terms(by_keys, 0, Terms<2>::of(transition_, depth), keys);
    }
    if constexpr (Config::kDecayByHead) scale_columns(by_keys, chunk.end_scales());
    Square weights{};
    add_product<Tiles::kWyTerms, 1>(weights, Operands::of(by_keys), [&](int term) { return chunk.wy_t(term); }, 0);
    chunk.decay(transition_);

    // B += X V;  M = M diag(chunk_decays) - X diag(key_scales) K
    Operands for_values = Operands::of(weights);
    scale_columns(weights, chunk.key_scales());
    weights.for_each([](float& value, int, int) { value = -value; });
    Operands for_keys = Operands::of(weights);
    if constexpr (Config::kWgmma && Tiles::kTerms == 1 && kKeyTiles == kChunkWarps && kValueTiles >= 4) {
      pin(from_zeros_);
      pin(transition_);
      pin_operand(for_values.fragments);
      pin_operand(for_keys.fragments);
      wgmma_fence();
      add_columns<0, Operand>(from_zeros_, for_values.fragments[0], Descriptor(chunk.values().tile), 0);
      add_columns<0, Operand>(transition_, for_keys.fragments[0], Descriptor(chunk.keys().tile), 0);
      wgmma_commit();
      wgmma_wait<0>(transition_);
      pin(from_zeros_);
    } else {
      add_product<kPreparesValues<Config> ? Tiles::kTerms : 1, kValueTiles>(
          from_zeros_, for_values, [&](int term) { return chunk.values(term); }, 16 * first_value_tile());
      add_product<Tiles::kTerms, kKeyTiles>(transition_, for_keys, [&](int term) { return chunk.keys(term); }, 0);
    }
  }

  void store(const Params& params, int seat, int value_head, int slice_tile, int segment) {
    const auto rows = SummaryRows<Config>::of(params, seat, value_head, segment, row_tile());
    if (slice_tile == 0 && first_value_tile() == 0) {
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) rows.store(tile, Terms<2>::of(transition_, tile));
    }
#pragma unroll
    for (int tile = 0; tile < kValueTiles; ++tile) {
      Square values;
      values.for_each([&](float& value, int row, int column) { value = from_zeros_.at(row, 4 * tile + column); });
      rows.store(kKeyTiles + slice_tile + first_value_tile() + tile, values);
    }
  }

 private:
  static int row_tile() { return warp_index() % kKeyTiles; }
  static int first_value_tile() { return kKeyTiles == kChunkWarps ? 0 : warp_index() / kKeyTiles * kValueTiles; }

  // right_tile(term) gives the tiles of the right operand.
  template <int kRightTerms, int kTiles, class Sum, class Left, class RightTile>
  static void add_product(Sum& sum, const Left& left, RightTile right_tile, int first_column) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Terms<kRightTerms> right;
      right.for_each([&](Fragment& part, int term) { right_tile(term).load_right(part, first_column + 16 * tile); });
      multiply_terms(sum, tile, left, right);
    }
  }

  Accumulator<16, Config::kHeadDim> transition_;
  Accumulator<16, 16 * kValueTiles> from_zeros_{};
};

// A block has one segment. Those of the grid's first wave have a seat each: its part's first segment, or for the last
// part the longest second one. The other second segments follow, longest first, as the shortest of that wave end.
template <ChunkedConfig Config>
void summarise(const Params& params) {
  const auto [slice, value_head, entry] = BlockPlace<Config, Config::kValueDim / Config::kRing.chunk.columns>{};
  const bool in_first_wave = entry < params.part_seats;
  const int seat = in_first_wave ? entry : summary_entries(params.part_seats) - 1 - entry;
  const auto placement = Placement<Config>::of_seat(params, seat);
  const int own_part = seat - placement.first_seat;
  const int last_part = placement.parts.count - 1;
  const int part = smaller(own_part, last_part - 1);
  if (part < 0 || own_part > (in_first_wave ? last_part : last_part - 2)) return;
  const int segment = in_first_wave && part == own_part ? 0 : 1;
  auto tokens = placement.sequence.run_of(placement.parts.segment(part, segment, params.split_costs));
  if (tokens.length == 0) return;
  tokens.part_seat = placement.first_seat + part;

  const auto run = run_in_shared_memory(params, tokens, value_head, slice);
  const auto consume = [&](auto ring) {
    SummaryTile<Config> tile;
#pragma unroll 1
    for (int turn = 0; turn < run.chunks(); ++turn) {
      const auto chunk = ring.wait();
      if (tile.has_this_warp()) tile.prepend(chunk);
      ring.release();
    }
    if (ring.was_precise_enough() && tile.has_this_warp())
      tile.store(params, run.sequence.part_seat, run.value_head, run.first_column / 16, segment);
  };
  run_chunks(run, consume, [] {});
}

}  // namespace kg::kda
