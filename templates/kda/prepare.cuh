// The last step in preparing a chunk (see chunk.cuh): from the pairs to T, the scores and the tokens' scales.
#pragma once

#include "kda/intra_chunk.cuh"

namespace kg::kda {

// The UT transform: T maps e to the y with  y[t] = system[t][t] e[t] - sum over s < t of system[t][s] y[s].
// This holds the system's lower triangle, in fp32.
struct TriangularSystem {
  static constexpr int kPitch = 96;
  static_assert(kPitch <= kPanelBytes);

  u32 address;

  u32 at(int row, int column) const { return address + row * kPitch + 4 * column; }

  // Substitution, a row of T to a lane. A power series would be quicker, but it blows up on correlated keys.
  void solve(float (&solution)[kChunkTokens]) const {
    const int own = lane_index() % kChunkTokens;
#pragma unroll
    for (int column = 0; column < kChunkTokens; ++column) solution[column] = column == own ? 1 : 0;
#pragma unroll
    for (int row = kChunkTokens - 1; row >= 0; --row) {
      float weights[kChunkTokens];
#pragma unroll
      for (int first = row / 4 * 4; first >= 0; first -= 4) {
        const Float4 four = load_shared_float4(at(row, first));
        weights[first] = four.x;
        weights[first + 1] = four.y;
        weights[first + 2] = four.z;
        weights[first + 3] = four.w;
      }
#pragma unroll
      for (int earlier = row - 1; earlier >= 0; --earlier)
        solution[earlier] = fmaf(-weights[earlier], solution[row], solution[earlier]);
      solution[row] *= weights[row];
    }
  }
};

template <class Tiles>
void store_wy_t(Tiles tiles, float (&row)[kChunkTokens]) {
  const int lane = lane_index();
#pragma unroll
  for (int term = 0; term < Tiles::kWyTerms; ++term) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vec16 vec;
#pragma unroll
      for (int word = 0; word < 4; ++word)
        vec.words[word] = take_term(row[8 * half + 2 * word], row[8 * half + 2 * word + 1]);
      if (lane < kChunkTokens) store_shared(tiles.wy_t(term).at(lane, 0, 8 * half), vec);
    }
  }
}

// One warp calls this. Returns whether one of this lane's tokens overshoots.
template <class Config, class Tiles>
bool solve_chunk(Tiles tiles, IntraChunk chunk, const TokenScalars& token) {
  const float own_beta = token.exists ? activated_beta<Config>(token.raw_beta) : 0;
  const TriangularSystem system{tiles.wy_t(0).tile.address};
  const int column = Square::column_of(0);
  Square scores{};
  bool overshot = false;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = Square::row_of(half);
    const float beta = from_lane(own_beta, row);
    const float key_square = diagonal_of(chunk.key_pairs, half);
    const float key_scale = l2_scale<Config>(key_square);
    const float query_scale = l2_scale<Config>(chunk.query_squares[half]) * Config::kScale;
    const float diagonal = beta * key_scale;
    overshot |= Config::kL2Norm ? overshoots(beta) : overshoots(beta, key_square);
    if (column == 0) {
      store_shared(tiles.key_scales().at(row), __float_as_uint(key_scale * chunk.from_start[half]));
      if (Config::kOutputs)
        store_shared(tiles.query_scales().at(row), __float_as_uint(query_scale * chunk.from_start[half]));
    }
#pragma unroll
    for (int own = 0; own < 2 + 2 * half; own += 2) {
      const int first = column + Square::column_step(own);
      const auto weight = [&](int i) {
        return first + i == row ? diagonal : diagonal * (key_scale * chunk.key_pairs.at(half, own + i));
      };
      store_shared(system.at(row, first), Float2{weight(0), weight(1)});
#pragma unroll
      for (int i = 0; i < 2; ++i)
        scores.at(half, own + i) = first + i <= row ? query_scale * chunk.query_pairs.at(half, own + i) : 0;
    }
  }
  __syncwarp();
  float row_of_t[kChunkTokens];
  system.solve(row_of_t);
  __syncwarp();
  store_wy_t(tiles, row_of_t);
  if constexpr (Config::kOutputs)
    store_terms(Terms<Tiles::kTerms>::of(scores), [&](int term) { return tiles.scores(term); }, 0);
  return overshot;
}

}  // namespace kg::kda
