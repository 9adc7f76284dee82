// A token's encoded query heads in a warp's registers, and their weighted sum over 16 keys.
#pragma once

#include "dsa/encode.cuh"
#include "dsa/key_pipeline.cuh"
#include "primitives/fp8_matmul.cuh"

namespace kg::dsa {

template <class Config>
class Queries {
 public:
  static constexpr int kHeads = smaller(round_up(Config::kHeads, 8), kMostGroupHeads);

 private:
  static constexpr int kDepthSteps = kHeadDim / 32;
  using Staged = SharedTile<kTileTokens * kMostGroupHeads, kHeadDim / 2>;
  static_assert(Staged::kBytes + Staged::kRows * sizeof(float) <= Config::kStages * kStageBytes);

  static Staged staged() { return {dynamic_shared_memory()}; }
  static u32 factor_address(int row) { return dynamic_shared_memory() + Staged::kBytes + row * sizeof(float); }

 public:
  // The block encodes kHeads heads of each token into shared memory. Heads past the last get a weight of zero.
  static void stage(const Params& params, Span tokens, int first_head) {
#pragma unroll 1
    for (int first = warp_index() * 8; first < tokens.size() * kHeads; first += kScoreWarps * 8) {
      const int row = first + lane_index() / kQuadSize;
      const int token = tokens.begin + row / kHeads;
      const int head = first_head + row % kHeads;
      const bool exists = head < Config::kHeads;
      const float weight = exists ? read_constant<float>(params.weights.row(token), head) : 0;
      const Encoded encoded = encode<typename Config::Element, Config::kHadamard>(params.q.at(token, head), exists);
#pragma unroll
      for (int piece = 0; piece < Encoded::kPieces; ++piece) {
        const int channel = Encoded::first_channel(piece);
        store_shared(staged().cursor(row, channel / kChunkBytes).address + channel % kChunkBytes,
                     __builtin_bit_cast(Float2, encoded.pieces[piece]));
      }
      if (lane_index() % kQuadSize == 0) {
        store_shared(factor_address(row), __float_as_uint(weight * encoded.scale * Fp8Product::kUnit));
      }
    }
  }

  explicit Queries(int staged_token) {
    const auto cursor = staged().cursor(staged_token * kHeads + lane_index() % 8, lane_index() / 8);
#pragma unroll
    for (int eight = 0; eight < kHeads / 8; ++eight) {
      factors_[eight] =
          load_shared_pair(factor_address(staged_token * kHeads + 8 * eight + lane_index() % kQuadSize * 2));
#pragma unroll
      for (int depth = 0; depth < kDepthSteps; depth += 2) {
        u32 codes[4];
        load_matrices(codes, cursor.step(8 * eight, 2 * depth));
        heads_[eight][depth] = Fp8Product::right(codes[0], codes[1]);
        heads_[eight][depth + 1] = Fp8Product::right(codes[2], codes[3]);
      }
    }
  }

  // The key, among 16, whose score a lane gets. Two lanes get each.
  static int scored_key() { return lane_index() / kQuadSize + lane_index() % 2 * 8; }

  float score(KeyTile tile, int first_key) const {
    const int lane = lane_index();
    const float scales[] = {load_shared_float(tile.scale_address(first_key + lane / kQuadSize)),
                            load_shared_float(tile.scale_address(first_key + lane / kQuadSize + 8))};
    float dots[kHeads / 8][4] = {};
    multiply(dots, tile.codes.cursor(first_key + lane % 16, lane / 16), scales);
    float sums[2] = {};
#pragma unroll
    for (int eight = 0; eight < kHeads / 8; ++eight) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        sums[half] = fmaf(factors_[eight].x, fmaxf(dots[eight][2 * half], 0), sums[half]);
        sums[half] = fmaf(factors_[eight].y, fmaxf(dots[eight][2 * half + 1], 0), sums[half]);
      }
    }
    const bool odd = lane % 2 != 0;
    const float of_pair = (odd ? sums[1] : sums[0]) + from_partner(odd ? sums[0] : sums[1], 1);
    return unfused_product(of_pair + from_partner(of_pair, 2), fabsf(odd ? scales[1] : scales[0]));
  }

 private:
  // A key's scale is applied after the ReLU, so its sign goes into the codes.
  template <class Cursor>
  void multiply(float (&dots)[kHeads / 8][4], Cursor keys, const float (&scales)[2]) const {
#pragma unroll
    for (int depth = 0; depth < kDepthSteps; ++depth) {
      u32 codes[4];
      load_matrices(codes, keys.step(0, 2 * depth));
#pragma unroll
      for (int word = 0; word < 4; ++word) codes[word] ^= scales[word % 2] < 0 ? 0x80808080U : 0;
      const Fp8Product::Left left = Fp8Product::left(codes);
#pragma unroll
      for (int eight = 0; eight < kHeads / 8; ++eight) Fp8Product::add(dots[eight], left, heads_[eight][depth]);
    }
  }

  Fp8Product::Right heads_[kHeads / 8][kDepthSteps];
  Float2 factors_[kHeads / 8];  // a head's weight times its scale
};

}  // namespace kg::dsa
