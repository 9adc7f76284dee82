// Scores by mma.sync, with the queries in registers.
#pragma once

#include "dsa/queries.cuh"
#include "dsa/score_shares.cuh"

namespace kg::dsa {

// Each warp takes one of the tokens. With fewer tokens than warps, several share one and take its keys in turn.
template <class Config>
void score_heads(const Params& params, const Sequence& sequence, Span tokens, Span keys, int first_head) {
  const int token_warps = tokens.size() == 3 ? 4 : tokens.size();
  const int warp = warp_uniform(warp_index());
  const int own_token = smaller(warp % token_warps, tokens.size() - 1);
  const int own_end = warp % token_warps < tokens.size() ? sequence.visible_to(tokens.begin + own_token) : 0;
  const u64 scores = params.scratch.scores.row(tokens.begin + own_token - params.piece.begin);
  const int first_own = warp / token_warps * 16;
  const int stride = kScoreWarps / token_warps * 16;

  // In the place of the ring, which is still empty.
  static_assert(kStagedBytes <= Config::kStages * kStageBytes);
  const typename Queries<Config>::Staged staged{dynamic_shared_memory()};
  staged.fill(params, tokens, first_head);
  __syncthreads();
  const Queries<Config> queries(staged, own_token);
  __syncthreads();
  KeyPipeline<Config> pipeline(params, sequence.index, keys);
#pragma unroll 1
  for (int first_key = keys.begin; first_key < keys.end; first_key += kTileKeys) {
    const KeyTile tile = pipeline.wait_for(first_key);
#pragma unroll 1
    for (int key = first_own; key < smaller(kTileKeys, own_end - first_key); key += stride) {
      const float score = queries.score({tile, key});
      const int position = first_key + key + Queries<Config>::scored_key();
      if (lane_index() % kQuadSize < 2) leave_score(scores, position, score, first_head);
    }
  }
  __syncthreads();
}

template <class Config>
void score(const Params& params) {
  for_each_score_share<Config>(params, [&](const auto&... share) { score_heads<Config>(params, share...); });
}

}  // namespace kg::dsa
