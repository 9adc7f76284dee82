// The indexer's scores by mma.sync, with the queries in registers.
#pragma once

#include "dsa/scheduler.cuh"
#include "dsa/score.cuh"

namespace kg::dsa::sm80 {

// Streams keys through a cp.async pipeline, which the whole block both fills and reads.
template <class Config>
class KeyLoader {
  static constexpr int kStages = Config::kStages;

 public:
  KeyLoader(const Params& params, int sequence, Span keys) : copier_(params, sequence, keys.end), end_key_(keys.end) {
    u32 pages[kStages];
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) pages[stage] = copier_.look_up(keys.begin + stage * kTileKeys);
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(keys.begin + stage * kTileKeys, pages[stage], stage);
    next_page_ = pages[kStages - 1];
  }

  // The barrier that hands out a tile also proves that the one before it is used up.
  KeyTile wait_for(int first_key) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    fetch(first_key + (kStages - 1) * kTileKeys, next_page_, stage_ == 0 ? kStages - 1 : stage_ - 1);
    next_page_ = copier_.look_up(first_key + kStages * kTileKeys);
    const KeyTile tile = tile_at(stage_);
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    return tile;
  }

 private:
  static KeyTile tile_at(int stage) { return {dynamic_shared_memory() + stage * kStageBytes}; }

  void fetch(int first_key, u32 page, int stage) const {
    if (first_key < end_key_) copier_.copy(tile_at(stage), first_key, page);
    cp_async_commit();
  }

  KeyCopier<Config> copier_;
  int end_key_;
  int stage_ = 0;
  u32 next_page_;
};

// One token's query heads, in a warp's registers.
template <class Config>
class Queries {
 public:
  static constexpr int kHeads = smaller(round_up(Config::kHeads, 8), kMostPassHeads);
  using Staged = QueryTile<Config, kTileTokens * kHeads>;

  Queries(Staged staged, int token) {
    const auto cursor = staged.fp8.cursor(token * kHeads + lane_index() % 8, lane_index() / 8);
#pragma unroll
    for (int eight = 0; eight < kHeads / 8; ++eight) {
      factors_[eight] = staged.factors(token * kHeads + 8 * eight);
#pragma unroll
      for (int depth = 0; depth < kDepthSteps; depth += 2) {
        u32 fp8[4];
        ldmatrix(fp8, cursor.step(8 * eight, 2 * depth));
        heads_[eight][depth] = Fp8Product::right(fp8[0], fp8[1]);
        heads_[eight][depth + 1] = Fp8Product::right(fp8[2], fp8[3]);
      }
    }
  }

  // The key, among 16, whose score a lane gets. Two lanes get each.
  static int scored_key() { return lane_index() / kQuadSize + lane_index() % 2 * 8; }

  float score(const KeyFragment& keys) const {
    // dots = K Q^T
    float dots[kHeads / 8][4] = {};
#pragma unroll
    for (int depth = 0; depth < kDepthSteps; ++depth) {
      const Fp8Product::Left left = Fp8Product::left(keys.fp8[depth]);
#pragma unroll
      for (int eight = 0; eight < kHeads / 8; ++eight) Fp8Product::add(dots[eight], left, heads_[eight][depth]);
    }
    // score = key scale * sum over heads of factor * relu(dot)
    float upper = 0;
    float lower = 0;
#pragma unroll
    for (int eight = 0; eight < kHeads / 8; ++eight) add_heads(upper, lower, dots[eight], factors_[eight]);
    const bool takes_lower = lane_index() % 2 != 0;
    const float of_pair = (takes_lower ? lower : upper) + from_partner(takes_lower ? upper : lower, 1);
    return unfused_product(of_pair + from_partner(of_pair, 2), takes_lower ? keys.scales[1] : keys.scales[0]);
  }

 private:
  Fp8Product::Right heads_[kHeads / 8][kDepthSteps];
  Float2 factors_[kHeads / 8];
};

// Each warp takes one of the tokens. With fewer tokens than warps, several share one and take its keys in turn.
template <class Config>
void score_pass(const Params& params, const Pass& pass) {
  constexpr int kHeads = Queries<Config>::kHeads;
  const Span tokens = pass.tokens;
  const Span keys = pass.keys;
  const int token_warps = tokens.size() == 3 ? 4 : tokens.size();
  const int warp = warp_uniform(warp_index());
  const int own_token = smaller(warp % token_warps, tokens.size() - 1);
  const int own_end = warp % token_warps < tokens.size() ? pass.visible_to(tokens.begin + own_token) : 0;
  const u64 scores = params.scratch.scores.row(tokens.begin + own_token - params.piece.begin);
  const int first_own = warp / token_warps * 16;
  const int stride = kWarps / token_warps * 16;

  // In the place of the stages, which are still empty.
  static_assert(kTileTokens * kHeads * kQueryRowBytes <= Config::kStages * kStageBytes);
  const typename Queries<Config>::Staged staged{dynamic_shared_memory()};
  staged.template fill<kWarps>(params, warp, tokens.size() * kHeads, tokens.end, [&](int row) {
    return QueryHead{tokens.begin + row / kHeads, pass.first_head + row % kHeads};
  });
  __syncthreads();
  const Queries<Config> queries(staged, own_token);
  __syncthreads();
  const KeyFragment::Place place(0);
  KeyLoader<Config> loader(params, pass.sequence, keys);
#pragma unroll 1
  for (int first_key = keys.begin; first_key < keys.end; first_key += kTileKeys) {
    const KeyTile tile = loader.wait_for(first_key);
#pragma unroll 1
    for (int key = first_own; key < smaller(kTileKeys, own_end - first_key); key += stride) {
      const float score = queries.score({tile, place, key});
      const int position = first_key + key + Queries<Config>::scored_key();
      write_score(scores + position * sizeof(float), score, pass.first_head, lane_index() % kQuadSize < 2);
    }
  }
  __syncthreads();
}

template <ScoreConfig Config>
void score(const Params& params) {
  clear_counters(params);
  Scheduler<Config>(params).for_each_pass([&](const Pass& pass) { score_pass<Config>(params, pass); });
}

}  // namespace kg::dsa::sm80
