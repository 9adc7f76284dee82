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

  // For each token, `start` plus the sum over the others for which counts(token, other).
  template <class Counts>
  Square sums(u32 lane, Counts counts, float start = 0) const {
    constexpr u32 kOne = 0x3C00;
    Fragment chosen;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const u32 token = index % 2 * 8 | lane / kQuadSize;
      const u32 other = index / 2 * 8 | lane % kQuadSize * 2;
      chosen[index] = (counts(token, other) ? kOne : 0) | (counts(token, other | 1) ? kOne << 16 : 0);
    }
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
  void add_safely(IntraChunk& chunk) {
    const u32 lane = lane_index();
    add_level(chunk, Operands::of(keys), Operands::of(queries), lane,
              [](u32 later, u32 earlier) { return later == earlier; });
#pragma unroll
    for (u32 half_run = 1; half_run < kChunkTokens; half_run *= 2) {
      // A token is in its run's later half or its earlier one, so it needs just one factor.
      const Square factors = powers_of_two(logs.sums(lane, [&](u32 token, u32 other) {
        return (token ^ other) < half_run && ((token & half_run) != 0) == (other <= token);
      }));
      add_level(chunk, decayed(keys, factors), decayed(queries, factors), lane,
                [&](u32 later, u32 earlier) { return (later ^ earlier) / half_run == 1; });
    }
    const Square from_start = powers_of_two(logs.sums(lane, [](u32 token, u32 other) { return other <= token; }));
    const Square to_end = powers_of_two(logs.sums(lane, [](u32 token, u32 other) { return other > token; }));
    store_terms(decayed(keys, from_start), [&](int term) { return tiles.keys(term); }, column);
    if constexpr (Config::kOutputs)
      store_terms(decayed(queries, from_start), [&](int term) { return tiles.queries(term); }, column);
    store_terms(decayed(keys, to_end), [&](int term) { return tiles.keys_to_end(term); }, column);
  }

 private:
  static Operands decayed(const Square& values, const Square& factors) {
    Square product = elementwise_product(values, factors);
    return Operands::of(product);
  }

  // A level's products are right only for its own pairs.
  template <class Owns>
  static void add_level(IntraChunk& chunk, const Operands& level_keys, const Operands& level_queries, u32 lane,
                        Owns owns) {
    const auto add = [&](Square& pairs, const Operands& later) {
      Square level{};
      add_pairs(level, later, level_keys);
      pairs.for_each([&](float& value, int half, int own) {
        const u32 earlier = Square::column_step(own) | lane % kQuadSize * 2;
        if (own / 2 <= half && owns(8 * half | lane / kQuadSize, earlier)) value += level.at(half, own);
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
  IntraChunk chunk;
#pragma unroll 1
  for (int column = 0; column < Config::kHeadDim; column += 16) {
    ChannelTile<Config, Tiles> tile{tiles, column, LogDecays::read<Config>(tiles, column, rate, existing),
                                    activated<Config, Tiles::kTerms>(tiles.raw_keys(), column, Config::kHeadDim)};
    if constexpr (Config::kOutputs) {
      tile.queries = activated<Config, Tiles::kTerms>(tiles.raw_queries(), column, 0);
      tile.queries.for_each([&](float query, int half, int) {
        chunk.query_squares[half] = fmaf(query, query, chunk.query_squares[half]);
      });
    }
    Square totals = tile.logs.sums(lane, [](u32, u32) { return true; });
    const Square shifted = tile.logs.sums(lane, [](u32 token, u32 other) { return other <= token; }, kFactorShift);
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
      tile.add_safely(chunk);
    } else {
      tile.add_quickly(chunk, shifted, whole);
    }
  }
#pragma unroll
  for (int half = 0; Config::kOutputs && half < 2; ++half)
    chunk.query_squares[half] = sum_across<kQuadSize>(chunk.query_squares[half]);
  return chunk;
}

}  // namespace kg::kda
