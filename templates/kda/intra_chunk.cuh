// The products of all pairs of a chunk's tokens, A_kk and A_qk, with one decay a head. channel_decay.cuh has them with
// a decay for each channel, and chunk.cuh has the maths.
#pragma once

#include "kda/chunk_inputs.cuh"

namespace kg::kda {

// What the solve needs. The arrays are for this lane's two rows.
struct IntraChunk {
  Square key_pairs{};    // A_kk, with the keys' squares on the diagonal. Above it may be anything, even NaN
  Square query_pairs{};  // A_qk, likewise
  float query_squares[2] = {};
  float from_start[2] = {1, 1};  // d(start, t], unless Q and K have it
};

// Each token's q . k from operands that are not rounded. At a sequence's start or after a fast decay it is all of the
// output, and where it nearly cancels, the output norm would magnify its error.
class OwnProducts {
 public:
  void add(Square queries, Square keys) {
    queries.for_each(
        [&](float query, int half, int own) { sums_[half] = fmaf(query, keys.at(half, own), sums_[half]); });
  }

  void put_on_diagonal(Square& pairs) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_across<kQuadSize>(sums_[half]);
#pragma unroll
      for (int own = 2 * half; own < 2 * half + 2; ++own) {
        if (Square::column_of(own) == Square::row_of(half)) pairs.at(half, own) = sum;
      }
    }
  }

 private:
  float sums_[2] = {};
};

// The entry on the diagonal in one of this lane's rows.
inline float diagonal_of(Square& square, int half) {
  const int row = lane_index() / kQuadSize;
  return from_lane(row % 2 == 0 ? square.at(half, 2 * half) : square.at(half, 2 * half + 1), row * kQuadSize + row / 2);
}

// sum += later x earlier^T, where both have a token in each row.
template <int kTerms>
void add_pairs(Square& sum, const Terms<kTerms>& later, const Terms<kTerms>& earlier) {
  Terms<kTerms> right;
  right.for_each([&](Fragment& fragment, int term) {
#pragma unroll
    for (int index = 0; index < 4; ++index) fragment[index] = earlier.fragments[term][index % 2 * 2 + index / 2];
  });
  if constexpr (kTerms == 1) {
    multiply_terms(sum, 0, later, right);
  } else {
    // On a repeated key the products of the second terms are all positive, so they count. The tensor cores would cut
    // them off beside a large sum, and so each step starts from zero.
    Square step{};
    mma_16x16<Operand>(step, 0, 0, later.fragments[1], right.fragments[1]);
    multiply_terms(step, 0, later, right);
    sum.for_each([&](float& value, int half, int own) { value += step.at(half, own); });
  }
}

// Leaves q and k in place as operands, and returns their products with no decay.
template <class Config, class Tiles>
IntraChunk undecayed_pairs(Tiles tiles) {
  using Operands = Terms<Tiles::kTerms>;
  constexpr bool kAsTheyArrive = !kPreparesValues<Config> && Tiles::kTerms == 1;
  const Activator<Config, Tiles> activator(tiles);
  const auto operand = [&](bool of_keys, int column, Square& values) {
    Operands terms;
    if constexpr (kAsTheyArrive) {
      (of_keys ? tiles.raw_keys() : tiles.raw_queries()).load_left(terms.fragments[0], column);
    } else {
      values = of_keys ? activator.keys(column) : activator.queries(column);
      terms = Operands::of(values);
    }
    return terms;
  };
  IntraChunk chunk;
  Square query_products{};
  OwnProducts own_products;
#pragma unroll(kAsTheyArrive ? 4 : 1)
  for (int column = 0; column < Config::kHeadDim; column += 16) {
    Square key_values;
    const Operands keys = operand(true, column, key_values);
    if constexpr (Config::kOutputs) {
      Square query_values;
      const Operands queries = operand(false, column, query_values);
      if constexpr (!kAsTheyArrive) {
        own_products.add(query_values, key_values);
        __syncwarp();
        store_terms(queries, [&](int term) { return tiles.queries(term); }, column);
      }
      add_pairs(chunk.query_pairs, queries, keys);
      if constexpr (Config::kL2Norm) add_pairs(query_products, queries, queries);
    }
    if constexpr (!kAsTheyArrive) {
      if constexpr (!Config::kOutputs) __syncwarp();
      store_terms(keys, [&](int term) { return tiles.keys(term); }, column);
    }
    add_pairs(chunk.key_pairs, keys, keys);
  }
#pragma unroll
  for (int half = 0; Config::kOutputs && half < 2; ++half)
    chunk.query_squares[half] = diagonal_of(query_products, half);
  if constexpr (Config::kOutputs && !kAsTheyArrive) own_products.put_on_diagonal(chunk.query_pairs);
  return chunk;
}

// One decay a head multiplies each pair after its product, by 2 to a difference of running sums.
template <class Config, class Tiles>
IntraChunk pairs_with_head_decay(Tiles tiles, const TokenScalars& token, float rate) {
  // A factor of 2^-160 is zero in fp32. Anything less would swamp the later tokens' shares of the sum.
  constexpr float kLeast = -160;
  IntraChunk chunk = undecayed_pairs<Config>(tiles);
  const float own = log2_decay<Config>(token.head_gate, HeadWeights<Config>::of_block().gate_bias[0], rate);
  const float sum = running_sum(!token.exists ? 0 : own < kLeast ? kLeast : own);
  const float whole = from_lane(sum, kChunkTokens - 1);
  if (lane_index() < kChunkTokens) {
    store_shared(tiles.end_scales().at(lane_index()), __float_as_uint(fast_exp2(whole - sum)));
    store_shared(tiles.chunk_decays().address, __float_as_uint(fast_exp2(whole)));
  }
  float to_column[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) to_column[index] = from_lane(sum, Square::column_of(index));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float to_row = from_lane(sum, Square::row_of(half));
    chunk.from_start[half] = fast_exp2(to_row);
#pragma unroll
    for (int index = 0; index < 2 + 2 * half; ++index) {
      const float factor = fast_exp2(to_row - to_column[index]);
      chunk.key_pairs.at(half, index) *= factor;
      chunk.query_pairs.at(half, index) *= factor;
    }
  }
  return chunk;
}

}  // namespace kg::kda
