// The indexer's scores by wgmma, as in DeepGEMM's MQA logits: a persistent kernel in which one warpgroup copies keys,
// and the others multiply them, from registers, by queries that stay in shared memory.
#pragma once

#include "dsa/scheduler.cuh"
#include "dsa/score.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace kg::dsa::sm90 {

inline constexpr int kConsumerWarps = kConsumerGroups * kWarpgroupWarps;
inline constexpr int kProducerRegisters = 56;
inline constexpr int kConsumerRegisters = 224;

struct Keys : TilePipeline<KeyTile, kStages, kStageBytes> {
  Keys() : TilePipeline(kBarrierOffset, 0) {}
};

// A product has 64 query heads as its columns, and each lane of a quad gets 16 of them: a chain, which it sums in
// order. Heads are placed so that a lane's chains are consecutive. With enough tokens, a lane then has all heads of its
// own tokens and needs no shuffle. Chains are added in pairs either way, so a score does not depend on the batch.
inline constexpr int kProductRows = 64;
inline constexpr int kChainHeads = kProductRows / kQuadSize;
inline constexpr int kMostProducts = kGroupRows / kProductRows;

template <class Config>
class Consumer {
  static constexpr int kHeads = padded_heads(Config::kHeads);
  static constexpr int kTokenChains = kHeads / kChainHeads;
  static constexpr int kGroupTokens = kGroupRows / kHeads;
  using Dots = Accumulator<16, kProductRows>;

 public:
  Consumer(const Params& params, int group) : params_(params), group_(group) {}

  // Warpgroups divide the tokens, or the keys if one of them can take all the tokens.
  void score(const Pass& pass) {
    const int rows = warp_uniform(pass.tokens.size()) * kHeads;
    const int products = rows <= kProductRows ? 1 : rows <= 2 * kProductRows ? 2 : kMostProducts;
    const bool divides_tokens = rows > kGroupRows;
    fill_queries(pass, products, divides_tokens ? round_up(rows, kGroupRows) : products * kProductRows);
    if (products == 1) return score_keys<1>(pass, false);
    if (products == 2) return score_keys<2>(pass, false);
    score_keys<kMostProducts>(pass, divides_tokens);
  }

 private:
  void fill_queries(const Pass& pass, int products, int rows) const {
    constexpr NamedBarrier<kConsumerWarps * kWarpSize> kConsumers{1};
    kConsumers.sync();
    queries_.template fill<kConsumerWarps>(
        params_, warp_index() - kWarpgroupWarps, rows, pass.tokens.end, [&](u32 row) {
          const int chain = row / kGroupRows * (kGroupRows / kChainHeads) + row / 2 % kQuadSize * products +
                            row % kGroupRows / kProductRows;
          const int in_chain = row % kProductRows / 8 * 2 + row % 2;
          return QueryHead{pass.tokens.begin + chain / kTokenChains,
                           pass.first_head + chain % kTokenChains * kChainHeads + in_chain};
        });
    fence_proxy_async();
    kConsumers.sync();
  }

  template <int kProducts>
  void score_keys(const Pass& pass, bool divides_tokens) {
    constexpr int kLaneChains = smaller(kProducts, kTokenChains);  // of one token
    constexpr int kLaneTokens = kProducts / kLaneChains;
    constexpr int kTokenLanes = kTokenChains / kLaneChains;
    const int first_row = divides_tokens ? group_ * kGroupRows : 0;
    const Descriptor heads(queries_.fp8, first_row);
    Float2 factors[kProducts][kProductRows / 8];
#pragma unroll
    for (int row = 0; row < kProducts * kProductRows; row += 8) {
      factors[row / kProductRows][row % kProductRows / 8] = queries_.factors(first_row + row);
    }
    const int own_key = warp_index() % kWarpgroupWarps * 16;
    const int quad = lane_index() / kQuadSize;
    u64 scores[kLaneTokens];
    int ends[kLaneTokens];
#pragma unroll
    for (int own = 0; own < kLaneTokens; ++own) {
      const int token =
          pass.tokens.begin + first_row / kHeads + lane_index() % kQuadSize / kTokenLanes * kLaneTokens + own;
      const bool writes = token < pass.tokens.end && lane_index() % kTokenLanes == 0;
      scores[own] = params_.scratch.scores.row(token - params_.piece.begin) + (own_key + quad) * sizeof(float);
      ends[own] = writes ? pass.visible_to(token) - (own_key + quad) : 0;
    }

    const int first_own = divides_tokens ? 0 : group_ * kWarpgroupRows;
    const int stride = divides_tokens ? kWarpgroupRows : kConsumerGroups * kWarpgroupRows;
    const int end_key = warp_uniform(pass.keys.end);
#pragma unroll 1
    for (int first_key = warp_uniform(pass.keys.begin); first_key < end_key; first_key += kTileKeys) {
      const KeyTile tile = keys_.wait_for_tile();
#pragma unroll 1
      for (int key = first_own; key < kTileKeys; key += stride) {
        KeyFragment keys(tile, key + own_key);
        pin_operand(keys.fp8);
        // Each product is summed while the tensor cores work on the next.
        Dots dots[2];
        float sums[2][kProducts] = {};
        start_dots(dots[0], keys, heads, 0);
#pragma unroll
        for (int product = 0; product < kProducts; ++product) {
          Dots& own = dots[product % 2];
          if (product + 1 < kProducts) {
            start_dots(dots[(product + 1) % 2], keys, heads, product + 1);
            wgmma_wait<1>(own);
          } else {
            wgmma_wait<0>(own);
          }
#pragma unroll
          for (int eight = 0; eight < kProductRows / 8; ++eight) {
            add_heads(sums[0][product], sums[1][product], own.fragments[0][eight], factors[product][eight]);
          }
        }
        // score = key scale * sum over heads of factor * relu(dot)
#pragma unroll
        for (int index = 0; index < 2 * kLaneTokens; ++index) {
          const int own = index / 2;
          const int half = index % 2;
          const float sum = sum_across<kTokenLanes>(sum_in_pairs<kLaneChains>(&sums[half][own * kLaneChains]));
          const float score = unfused_product(sum, keys.scales[half]);
          const int position = first_key + key + 8 * half;
          if (position < ends[own]) write_score(scores[own], position, score, pass.first_head);
        }
      }
      keys_.release();
    }
  }

  // dots = K Q^T
  template <class Heads>
  static void start_dots(Dots& dots, const KeyFragment& keys, Heads heads, int product) {
    const u32 skipped = product * kProductRows * kHeadDim / kVecBytes;
    wgmma_fence();
    wgmma_fp8<false>(dots.fragments[0], keys.fp8[0], heads.along_rows(0) + skipped);
#pragma unroll
    for (int depth = 1; depth < kDepthSteps; ++depth) {
      wgmma_fp8<true>(dots.fragments[0], keys.fp8[depth], heads.along_rows(depth) + skipped);
    }
    wgmma_commit();
  }

  template <int kCount>
  static float sum_in_pairs(const float* terms) {
    if constexpr (kCount == 1) {
      return terms[0];
    } else {
      return sum_in_pairs<kCount / 2>(terms) + sum_in_pairs<kCount / 2>(terms + kCount / 2);
    }
  }

  const Params& params_;
  int group_;
  Keys keys_;
  QueryTile<Config, kQueryRows> queries_{aligned_shared_memory() + kQueryOffset};
};

// It runs ahead of the consumers, into their next pass, and so also brings that pass's queries to L2.
template <class Config>
void load_keys(const Params& params, const Pass& pass, Keys& keys) {
  constexpr int kHeads = padded_heads(Config::kHeads);
  const KeyCopier<Config> copier(params, pass.sequence, pass.keys.end);
  u32 page = copier.look_up(pass.keys.begin);
#pragma unroll 1
  for (u32 line = thread_index(); line < 2 * kHeads * pass.tokens.size(); line += kWarpgroupThreads) {
    const int token = pass.tokens.begin + line / 2 / kHeads;
    const int head = smaller<int>(pass.first_head + line / 2 % kHeads, Config::kHeads - 1);
    prefetch_to_l2(params.q.at(token, head) + line % 2 * kCacheLineBytes);
    if (line % kWarpSize == 0) prefetch_to_l2(params.weights.row(token) + head * sizeof(float));
  }
#pragma unroll 1
  for (int first_key = pass.keys.begin; first_key < pass.keys.end; first_key += kTileKeys) {
    const u32 next_page = copier.look_up(first_key + kTileKeys);
    keys.wait_empty();
    copier.copy(keys.tile(), first_key, page);
    keys.full().arrive_after_copies();
    keys.advance();
    page = next_page;
  }
}

template <ScoreConfig Config>
void score(const Params& params) {
  if (threadIdx.x == 0) {
    Keys().init(kWarpgroupWarps, kConsumerWarps);
    fence_mbarrier_init();
  }
  clear_counters(params);
  Scheduler<Config> scheduler(params);
  __syncthreads();
  const int group = warpgroup_index();
  if (group == 0) {
    shrink_registers<kProducerRegisters>();
    Keys keys;
    scheduler.for_each_pass([&](const Pass& pass) { load_keys<Config>(params, pass, keys); });
    cp_async_wait_all();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer<Config> consumer(params, group - 1);
    scheduler.for_each_pass([&](const Pass& pass) { consumer.score(pass); });
  }
}

}  // namespace kg::dsa::sm90
