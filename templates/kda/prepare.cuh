// Prepares chunks (see chunk.cuh), a warp group to each. The kernel kda_prepare, first in the multi-kernel plan, does
// so for all chunks at once, and leaves them in the workspace.
#pragma once

#include "kda/intra_chunk.cuh"

namespace kg::kda {

// Where a warp leaves its sums for the first. Each lane reads back just what the same lane wrote.
template <class Group>
class SumsHandover {
 public:
  explicit SumsHandover(int rank)
      : address_(dynamic_shared_memory() + Group::kRound.handover_offset() +
                 ((rank - 1) * Group::kRound.chunks + Group::chunk()) * RoundLayout::kHandoverBytes) {}

  u32 address() const { return address_; }

  void leave(const ScoreSums& sums) const {
#pragma unroll
    for (int quadrant = 0; quadrant < 3; ++quadrant) {
      const auto& values = sums.quadrants[quadrant];
      store_shared(vec(quadrant), Float4{values[0], values[1], values[2], values[3]});
    }
    store_shared(vec(3),
                 Float4{sums.key_squares[0], sums.key_squares[1], sums.query_squares[0], sums.query_squares[1]});
  }

  void add_to(ScoreSums& sums) const {
#pragma unroll
    for (int quadrant = 0; quadrant < 3; ++quadrant) {
      auto& values = sums.quadrants[quadrant];
      add_vec(quadrant, values[0], values[1], values[2], values[3]);
    }
    add_vec(3, sums.key_squares[0], sums.key_squares[1], sums.query_squares[0], sums.query_squares[1]);
  }

 private:
  u32 vec(int index) const { return address_ + (index * kWarpSize + lane_index()) * kVecBytes; }

  void add_vec(int index, float& x, float& y, float& z, float& w) const {
    const Float4 other = load_shared_float4(vec(index));
    x += other.x;
    y += other.y;
    z += other.z;
    w += other.w;
  }

  u32 address_;
};

// The UT transform: T maps e to the y with  y[t] = system[t][t] e[t] - sum over s < t of system[t][s] y[s].
// This holds the system's lower triangle, in fp32.
struct TriangularSystem {
  static constexpr int kPitch = 96;
  static_assert(kChunkTokens * kPitch <= RoundLayout::kHandoverBytes);

  u32 address;

  u32 at(int row, int column) const { return address + row * kPitch + 4 * column; }

  // Forward substitution, a column to a lane. A power series would be quicker, but it blows up on correlated keys.
  template <class Tiles>
  void solve_into(Tiles tiles) const {
    const int column = lane_index() % kChunkTokens;
    float solution[kChunkTokens];
#pragma unroll
    for (int row = 0; row < kChunkTokens; ++row) {
      float weights[kChunkTokens];
#pragma unroll
      for (int first = 0; first <= row; first += 4) {
        const Float4 four = load_shared_float4(at(row, first));
        weights[first] = four.x;
        weights[first + 1] = four.y;
        weights[first + 2] = four.z;
        weights[first + 3] = four.w;
      }
      solution[row] = row == column ? weights[row] : 0;
#pragma unroll
      for (int earlier = 0; earlier < row; ++earlier)
        solution[row] = fmaf(-weights[earlier], solution[earlier], solution[row]);
    }
    // Both halves of the warp have the solution. The first stores it rounded, and the second what that loses.
    const bool stores_remainder = lane_index() >= kChunkTokens;
    const auto tile = stores_remainder ? tiles.wy_t(1) : tiles.wy_t(0);
#pragma unroll
    for (int row = 0; row < kChunkTokens; ++row) {
      const float taken = stores_remainder ? Operand::first(Operand::pack(solution[row], 0)) : 0;
      const float rest = solution[row] - taken;
      const u32 term = Operand::pack(rest, 0);
      store_shared(tile.at(row, column), static_cast<u16>(term));
      if (Tiles::kWyTerms > 2 && stores_remainder) {
        store_shared(tiles.wy_t(2).at(row, column), static_cast<u16>(Operand::pack(rest - Operand::first(term), 0)));
      }
    }
  }
};

// Turns the sums into T and the scores. Returns whether one of this lane's tokens overshoots, given keys that are not
// normalised.
template <class Config, class Group>
bool solve_chunk(ScoreSums sums) {
#pragma unroll
  for (int rank = 1; rank < Group::kWarps; ++rank) SumsHandover<Group>(rank).add_to(sums);
  const auto tiles = Group::tiles();
  const float betas[2] = {load_shared_float(tiles.beta(Square::row_of(0))),
                          load_shared_float(tiles.beta(Square::row_of(1)))};
  __syncwarp();

  const TriangularSystem system{SumsHandover<Group>(1).address()};
  const int column = Square::column_of(0);
  Square scores{};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = Square::row_of(half);
    const float key_scale = l2_scale<Config>(sums.key_squares[half]);
    const float query_scale = l2_scale<Config>(sums.query_squares[half]) * Config::kScale;
    const float diagonal = betas[half] * key_scale;
    if (column == 0) {
      store_shared(tiles.key_scale(row), __float_as_uint(key_scale));
      store_shared(tiles.query_scale(row), __float_as_uint(query_scale));
    }
#pragma unroll
    for (int column_half = 0; column_half <= half; ++column_half) {
      const auto& pairs = sums.quadrants[column_half == half ? half : 2];
      const int first = 8 * column_half + column;
      const auto weight = [&](int i) { return first + i == row ? diagonal : diagonal * (key_scale * pairs[i]); };
      store_shared(system.at(row, first), Float2{weight(0), weight(1)});
      scores.at(half, 2 * column_half) = query_scale * pairs[2];
      scores.at(half, 2 * column_half + 1) = query_scale * pairs[3];
    }
  }
  Terms<Group::Tiles::kTerms>::of(scores).for_each(
      [&](const Fragment& fragment, int term) { tiles.scores(term).store_left(fragment, 0); });
  if (Config::kMayOvershoot && lane_index() == 0) store_shared(tiles.precise_mark(), u32{Group::kRound.chunk.precise});
  __syncwarp();
  system.solve_into(tiles);
  return overshoots(betas[0], sums.key_squares[0]) || overshoots(betas[1], sums.key_squares[1]);
}

// A barrier. With kVotes, it also tells whether the condition holds in any thread.
template <bool kVotes>
bool sync_and_vote(bool condition) {
  if constexpr (kVotes) return warp_uniform(__syncthreads_or(condition)) != 0;
  __syncthreads();
  return false;
}

// Prepares a round, whose copies of queries, keys and gates have been started. `first` is the first token of the
// group's chunk. Ends with a barrier, after which every chunk is ready for the recurrence. Or it returns false, with no
// copy in flight, if the round's tokens need precise chunks and these are not.
template <class Config, class Group>
bool prepare_round(const Params& params, const Sequence<Config>& sequence, int value_head, int first) {
  constexpr bool kChecks = Config::kMayOvershoot && !Group::kRound.chunk.precise;
  const bool has_tokens = warp_uniform(first) < sequence.length;
  const ChunkLoader<Config, Group> loader(params, sequence, value_head);
  const TokenScalars<Config> tokens(params, sequence, value_head, first);
  const float rate = decay_rate<Config>(params, value_head);
  const float beta = loader.load_betas(first);

  cp_async_wait<0>();
  if (sync_and_vote<(kChecks && Config::kL2Norm)>(overshoots(beta))) return false;
  loader.load_values_async(first);
  ScoreSums sums;
  if (has_tokens) sums = intra_chunk<Config, Group>(tokens, rate);  // Q, K, K_end, A_kk and A_qk
  const bool solves = warp_uniform(Group::rank()) == 0;
  if (has_tokens && !solves) SumsHandover<Group>(Group::rank()).leave(sums);

  cp_async_wait<0>();
  __syncthreads();
  const bool overshot = has_tokens && solves && solve_chunk<Config, Group>(sums);  // T and A
  if (has_tokens && !solves) prepare_values<Config, Group>();                      // V
  return !sync_and_vote<(kChecks && !Config::kL2Norm)>(overshot);
}

}  // namespace kg::kda
