// Scores every position of the tokens that have more than topk, into the workspace.
#pragma once

#include "dsa/queries.cuh"
#include "primitives/even_shares.cuh"

namespace kg::dsa {

// A tile of tokens costs one step for encoding them, then one for each key tile.
template <class Config>
struct ScoreWork {
  Sequence sequence;
  Span tokens;  // that need scores
  int steps_per_tile;

  static ScoreWork read(const Params& params, int index) {
    const Sequence sequence = Sequence::read(params, index);
    const int scored = clamped(sequence.kv_len - Config::kTopk, 0, sequence.tokens.size());
    const Span tokens = params.piece.within({sequence.tokens.end - scored, sequence.tokens.end});
    return {sequence, tokens, tokens.empty() ? 1 : 1 + ceil_div(sequence.visible_to(tokens.end - 1), kTileKeys)};
  }

  int tile_count() const { return tokens.empty() ? 0 : ceil_div(tokens.size(), kTileTokens); }
};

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

  Queries<Config>::stage(params, tokens, first_head);
  __syncthreads();
  const Queries<Config> queries(own_token);
  __syncthreads();
  KeyPipeline<Config> pipeline(params, sequence.index, keys);
#pragma unroll 1
  for (int first_key = keys.begin; first_key < keys.end; first_key += kTileKeys) {
    const KeyTile tile = pipeline.wait_for(first_key);
#pragma unroll 1
    for (int key = first_own; key < smaller(kTileKeys, own_end - first_key); key += stride) {
      float score = queries.score(tile, key);
      const int position = first_key + key + Queries<Config>::scored_key();
      if (lane_index() % kQuadSize >= 2) continue;
      if (first_head != 0) score += load_global<float>(scores, position);
      store_global<float>(scores, position, score);
    }
  }
  __syncthreads();
}

template <class Config>
void score(const Params& params) {
  // The select kernel cannot clear these itself, as its blocks start in any order.
  const int counters = params.slices > 1 ? params.piece.size() * kRowCounters : 0;
  for (int index = blockIdx.x * kScoreThreads + threadIdx.x; index < counters; index += gridDim.x * kScoreThreads) {
    store_global<int>(params.scratch.counters, index, 0);
  }

  for (EvenShares<ScoreWork<Config>, Params> shares(params, kMinBlockSteps); shares.has_more();) {
    const auto [work, tile, steps, first_block, part_count] = shares.next();
    const int first_token = work.tokens.begin + tile * kTileTokens;
    const Span tokens = work.tokens.within({first_token, first_token + kTileTokens});
    const Span keys{larger(steps.begin - 1, 0) * kTileKeys,
                    smaller((steps.end - 1) * kTileKeys, work.sequence.visible_to(tokens.end - 1))};
#pragma unroll 1
    for (int head = 0; head < Config::kHeads && !keys.empty(); head += kMostGroupHeads) {
      score_heads<Config>(params, work.sequence, tokens, keys, head);
    }
  }
}

}  // namespace kg::dsa
