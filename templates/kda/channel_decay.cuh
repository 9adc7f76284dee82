// Q, K, K_end, A_kk and A_qk with a decay for each channel. chunk.cuh has the maths.
//
// A pair of tokens s < t needs d(s, t] for each channel, and only a factored form can go through the tensor cores. The
// quick one is d(start, t] / d(start, s], as in FlashKDA. It would overflow where the decay is fast, so each 16
// channels of each chunk choose between it and a slower one that holds for any decay.
#pragma once

#include "kda/intra_chunk.cuh"

namespace kg::kda {

// The quick form is for a chunk's decay down to 2^-120, which covers a bounded gate of -5. Its factors are shifted to
// lie within 2^-60 and 2^60, so that any q and k whose squares fit fp32 survive them.
inline constexpr int kFactorShift = 60;

// A lane's part of an 8 x 8 quadrant of ones and zeros in fp16. A fragment has the upper left one, the lower left, the
// upper right and the lower right.
inline constexpr u32 kAllOnes = 0x3C003C00;

inline u32 ones_where(bool first, bool second) {
  return kAllOnes & ((first ? 0xFFFFU : 0) | (second ? 0xFFFF0000U : 0));
}

// The logarithms of the decay factors of 16 tokens and 16 channels. The tensor cores sum them over runs of tokens, as a
// product with a matrix of ones and zeros. They are rounded to fp16 once, so all sums belong to the same decays, and
// none of those is further than 2e-4 from the true one.
class LogDecays {
 public:
  // `existing` has the bits of this lane's tokens, in each half of the chunk, that lie before the run's end.
  template <class Config, class Tiles>
  static LogDecays read(Tiles tiles, int column, float rate, const u32 (&existing)[2]) {
    const u32 lane = threadIdx.x % kWarpSize;
    Fragment raw;
    if constexpr (!Tiles::kLayout.fp32_gates) tiles.raw_gates().load_right(raw, column);
    LogDecays logs;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int channel = column + index / 2 * 8 + lane / kQuadSize;
      const int token = index % 2 * 8 + lane % kQuadSize * 2;
      const Float2 gates = Tiles::kLayout.fp32_gates
                               ? Float2{load_shared_float(tiles.fp32_gate(token, channel)),
                                        load_shared_float(tiles.fp32_gate(token + 1, channel))}
                               : Float2{Config::Element::first(raw[index]), Config::Element::second(raw[index])};
      const float bias = HeadWeights<Config>::of_block().gate_bias[channel];
      logs.logs_[index] = existing[index % 2] & pack_finite_fp16(log2_decay<Config>(gates.x, bias, rate),
                                                                 log2_decay<Config>(gates.y, bias, rate));
    }
    return logs;
  }

  // For each token, `start` plus the sum over the tokens that its row of `chosen` names.
  Square sums(const Fragment& chosen, float start = 0) const {
    Square sums;
    sums.for_each([&](float& value, int, int) { value = start; });
    mma_16x16<Fp16>(sums, 0, 0, chosen, logs_);
    return sums;
  }

 private:
  Fragment logs_;
};

inline Square powers_of_two(Square logs, float sign = 1) {
  logs.for_each([&](float& value, int, int) { value = fast_exp2(sign * value); });
  return logs;
}

inline Square elementwise_product(Square left, Square right) {
  left.for_each([&](float& value, int half, int own) { value *= right.at(half, own); });
  return left;
}

// Sixteen channels of a chunk, which one warp decays in place and adds to the pairs.
template <class Config, class Tiles>
struct ChannelTile {
  using Operands = Terms<Tiles::kTerms>;

  Tiles tiles;
  int column;
  LogDecays logs;
  Square keys;
  Square queries;

  // `shifted` is log2 d(start, t] + kFactorShift, and `whole` the chunk's decay of this lane's channels.
  void add_quickly(IntraChunk& chunk, Square shifted, const float (&whole)[4]) {
    const Square from_start = powers_of_two(shifted);
    Square divided = elementwise_product(keys, powers_of_two(shifted, -1));
    const Operands earlier = Operands::of(divided);
    const auto add = [&](Square& pairs, const Square& values, auto tile_of) {
      Operands later = decayed(values, from_start);
      add_pairs(pairs, later, earlier);
      later.for_each([](Fragment& fragment, int) {
#pragma unroll
        for (u32& pair : fragment) pair = scale_bf16_pair<-kFactorShift>(pair);
      });
      store_terms(later, tile_of, column);
    };
    add(chunk.key_pairs, keys, [&](int term) { return tiles.keys(term); });
    if constexpr (Config::kOutputs) add(chunk.query_pairs, queries, [&](int term) { return tiles.queries(term); });
    divided.for_each([&](float& value, int, int own) { value *= whole[own] * (u64{1} << kFactorShift); });
    store_terms(Operands::of(divided), [&](int term) { return tiles.keys_to_end(term); }, column);
  }

  // Factors each pair about a point between its tokens, so that every factor lies between 0 and 1: the middle of the
  // smallest aligned run of 2, 4, 8 or 16 tokens that holds both. This is the secondary chunking of Gated Linear
  // Attention (Yang et al., 2023), repeated down to single tokens.
  void add_safely(IntraChunk& chunk, u32 up_to_own) {
    const u32 after_own = up_to_own ^ kAllOnes;
    const u32 lane = lane_index();
    const u32 row = lane / kQuadSize;
    const u32 apart[2] = {row ^ lane % kQuadSize * 2, row ^ (lane % kQuadSize * 2 + 1)};
    add_level(chunk, Operands::of(keys), Operands::of(queries),
              [&](int half, int own) { return own / 2 == half && apart[own % 2] == 0; });
    // A token is in its run's later half or its earlier one, so it needs just one factor.
#pragma unroll 1
    for (u32 level = 0; level < 3; ++level) {
      const u32 same_half = ones_where(apart[0] >> level == 0, apart[1] >> level == 0);
      const u32 to_middle = same_half & ((row >> level & 1) != 0 ? up_to_own : after_own);
      add_level(chunk, {to_middle, 0, 0, to_middle},
                [&](int half, int own) { return own / 2 == half && apart[own % 2] >> level == 1; });
    }
    add_level(chunk, {after_own, 0, 0, up_to_own}, [](int half, int own) { return own / 2 < half; });

    const Square from_start = powers_of_two(logs.sums({up_to_own, kAllOnes, 0, up_to_own}));
    store_terms(decayed(keys, from_start), [&](int term) { return tiles.keys(term); }, column);
    if constexpr (Config::kOutputs)
      store_terms(decayed(queries, from_start), [&](int term) { return tiles.queries(term); }, column);
    const Square to_end = powers_of_two(logs.sums({after_own, 0, kAllOnes, after_own}));
    store_terms(decayed(keys, to_end), [&](int term) { return tiles.keys_to_end(term); }, column);
  }

 private:
  static Operands decayed(const Square& values, const Square& factors) {
    Square product = elementwise_product(values, factors);
    return Operands::of(product);
  }

  // The runs of one size are a level, whose products are right only for its own pairs.
  template <class Owns>
  void add_level(IntraChunk& chunk, const Fragment& to_middle, Owns owns) {
    const Square factors = powers_of_two(logs.sums(to_middle));
    add_level(chunk, decayed(keys, factors), decayed(queries, factors), owns);
  }

  template <class Owns>
  static void add_level(IntraChunk& chunk, const Operands& level_keys, const Operands& level_queries, Owns owns) {
    const auto add = [&](Square& pairs, const Operands& later) {
      Square level{};
      add_pairs(level, later, level_keys);
      pairs.for_each([&](float& value, int half, int own) {
        if (owns(half, own)) value += level.at(half, own);
      });
    };
    add(chunk.key_pairs, level_keys);
    if constexpr (Config::kOutputs) add(chunk.query_pairs, level_queries);
  }
};

// The norms are not known until all channels are done, so they are applied later, to the small matrices.
template <class Config, class Tiles>
IntraChunk pairs_with_channel_decay(Tiles tiles, int tokens, float rate) {
  const u32 lane = threadIdx.x % kWarpSize;
  u32 existing[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int later_tokens = tokens - Square::column_of(2 * half);
    existing[half] = unhoisted(later_tokens > 1 ? -1 : later_tokens == 1 ? 0xFFFF : 0);
  }
  const u32 up_to_own =
      ones_where(Square::column_of(0) <= Square::row_of(0), Square::column_of(1) <= Square::row_of(0));
  const Activator<Config, Tiles> activator(tiles);
  IntraChunk chunk;
  OwnProducts own_products;
#pragma unroll 1
  for (int column = 0; column < Config::kHeadDim; column += 16) {
    ChannelTile<Config, Tiles> tile{tiles, column, LogDecays::read<Config>(tiles, column, rate, existing),
                                    activator.keys(column)};
    if constexpr (Config::kOutputs) {
      tile.queries = activator.queries(column);
      own_products.add(tile.queries, tile.keys);
      tile.queries.for_each([&](float query, int half, int) {
        chunk.query_squares[half] = fmaf(query, query, chunk.query_squares[half]);
      });
    }
    Square totals = tile.logs.sums({kAllOnes, kAllOnes, kAllOnes, kAllOnes});
    const Square shifted = tile.logs.sums({up_to_own, kAllOnes, 0, up_to_own}, kFactorShift);
    float whole[4];
    float least = 0;
#pragma unroll
    for (int own = 0; own < 4; ++own) {
      whole[own] = fast_exp2(totals.at(0, own));
      least = fminf(least, totals.at(0, own));
    }
    if (lane < kQuadSize)
      store_shared(tiles.chunk_decays().own_four(column), Float4{whole[0], whole[1], whole[2], whole[3]});
    __syncwarp();
    if (__builtin_expect(any_lane(least < -2 * kFactorShift), false)) {
      tile.add_safely(chunk, up_to_own);
    } else {
      tile.add_quickly(chunk, shifted, whole);
    }
  }
#pragma unroll
  for (int half = 0; Config::kOutputs && half < 2; ++half)
    chunk.query_squares[half] = sum_across<kQuadSize>(chunk.query_squares[half]);
  if constexpr (Config::kOutputs) own_products.put_on_diagonal(chunk.query_pairs);
  return chunk;
}

}  // namespace kg::kda
