// The indexer's scores by wgmma, as in DeepGEMM's MQA logits. It is a persistent kernel. One warpgroup copies keys, and
// two consumers multiply them, from registers, by queries that stay in shared memory. The consumers ping-pong, so one
// sums over the heads of its tokens while the tensor cores work on the other's.
#pragma once

#include "dsa/scheduler.cuh"
#include "dsa/score.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace kg::dsa::sm90 {

inline constexpr int kConsumerWarps = kConsumerGroups * kWarpgroupWarps;
inline constexpr int kProducerRegisters = 40;
inline constexpr int kConsumerRegisters = 232;

class Keys : public Pipeline<kStages> {
 public:
  explicit Keys(u32 shared) : Pipeline(shared + kBarrierOffset) {}

  KeyTile tile() const { return {barriers_ - kBarrierOffset + stage() * kStageBytes}; }
};

// Query heads are the columns of a product. Each lane of a quad gets 16 of every 64, and sums them in order as a chain.
// Heads are placed so that a lane's chains are consecutive. With enough tokens, a lane then has all the heads of its
// own tokens and needs no shuffle. Chains are added in pairs either way, so a score does not depend on the batch.
inline constexpr int kChainHeads = 16;
inline constexpr int kChainRows = kQuadSize * kChainHeads;
inline constexpr int kMostChains = kGroupRows / kChainRows;

template <int kCount>
float sum_in_pairs(const float* terms) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    return sum_in_pairs<kCount / 2>(terms) + sum_in_pairs<kCount / 2>(terms + kCount / 2);
  }
}

// ptxas moves a wait for wgmma above any arithmetic in its basic block. This ends the block, with a loop of one turn.
inline void end_basic_block() {
  while (any_lane(false)) {
  }
}

// The products of 64 keys with a warpgroup's query heads, of which each lane has kChains chains.
template <class Config, int kChains>
class Products {
  static constexpr int kProductChains = smaller(kChains, 2);
  static constexpr int kProducts = kChains / kProductChains;
  static constexpr int kChainEights = kChainRows / 8;
  using Tile = QueryTile<Config, kQueryRows>;
  using Dots = Accumulator<16, kProductChains * kChainRows>;

 public:
  using Sums = float[2][kChains];  // for a thread's two keys

  Products(Tile queries, int first_row) : queries_(queries), first_row_(first_row) {
#pragma unroll
    for (int eight = 0; eight < kChains * kChainEights; ++eight)
      factors_[eight] = queries.factors(first_row + 8 * eight);
  }

  void start(KeyFragment& keys) {
    pin_operand(keys.fp8);
    wgmma_fence();
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
      const Descriptor heads(queries_.fp8, first_row_ + product * Dots::kColumns);
      wgmma_fp8<false>(dots_[product].fragments[0], keys.fp8[0], heads.along_rows(0));
#pragma unroll
      for (int depth = 1; depth < kDepthSteps; ++depth) {
        wgmma_fp8<true>(dots_[product].fragments[0], keys.fp8[depth], heads.along_rows(depth));
      }
      wgmma_commit();
    }
  }

  // The keys' registers are free after this. Of two products, the first is summed beside the second.
  void wait(Sums& sums) {
    if constexpr (kProducts == 2) {
      wgmma_wait<1>(dots_[0]);
      sum_product(0, sums);
      asm volatile("" : "+f"(sums[0][0]), "+f"(sums[0][1]), "+f"(sums[1][0]), "+f"(sums[1][1]));
      end_basic_block();
    }
    wgmma_wait<0>(dots_[kProducts - 1]);
  }

  void sum_the_rest(Sums& sums) const { sum_product(kProducts - 1, sums); }

 private:
  void sum_product(int product, Sums& sums) const {
#pragma unroll
    for (int eight = 0; eight < Dots::kColumns / 8; ++eight) {
      const int in_all = product * Dots::kColumns / 8 + eight;
      const int chain = in_all / kChainEights;
      add_heads(sums[0][chain], sums[1][chain], dots_[product].fragments[0][eight], factors_[in_all]);
    }
  }

  Tile queries_;
  int first_row_;
  Float2 factors_[kChains * kChainEights];
  Dots dots_[kProducts];
};

template <class Config>
class Consumer {
  static constexpr int kHeads = padded_heads(Config::kHeads);
  static constexpr int kTokenChains = kHeads / kChainHeads;

 public:
  Consumer(const Params& params, int group, u32 shared)
      : params_(params), group_(group), keys_(shared), queries_{shared + kQueryOffset} {}

  // The warpgroups divide the tokens, or the keys if one of them can take all the tokens.
  void score(const Pass& pass) {
    const int rows = warp_uniform(pass.tokens.size()) * kHeads;
    const int chains = rows <= kChainRows ? 1 : rows <= 2 * kChainRows ? 2 : kMostChains;
    const bool divides_tokens = rows > kGroupRows;
    fill_queries(pass, chains, divides_tokens ? kQueryRows : chains * kChainRows);
    if (chains == 1) return score_keys<1>(pass, false);
    if (chains == 2) return score_keys<2>(pass, false);
    score_keys<kMostChains>(pass, divides_tokens);
  }

 private:
  void fill_queries(const Pass& pass, int chains, int rows) const {
    const auto head_of = [&](u32 row) {
      const u32 chain = (row / kGroupRows * kQuadSize + row / 2 % kQuadSize) * chains + row % kGroupRows / kChainRows;
      const u32 head = chain % kTokenChains * kChainHeads + row % kChainRows / 8 * 2 + row % 2;
      return QueryHead{pass.tokens.begin + static_cast<int>(chain / kTokenChains),
                       pass.first_head + static_cast<int>(head)};
    };
    constexpr NamedBarrier<kConsumerWarps * kWarpSize> kConsumers{1 + kConsumerGroups};
    kConsumers.sync();
    queries_.template fill<kConsumerWarps>(params_, warp_uniform(warp_index()) - kWarpgroupWarps, rows, pass.tokens.end,
                                           head_of);
    fence_proxy_async();
    kConsumers.sync();
  }

  template <int kChains>
  void score_keys(const Pass& pass, bool divides_tokens) {
    constexpr int kLaneChains = smaller(kChains, kTokenChains);  // of one token
    constexpr int kLaneTokens = kChains / kLaneChains;
    constexpr int kTokenLanes = kTokenChains / kLaneChains;
    const int first_row = divides_tokens ? group_ * kGroupRows : 0;
    Products<Config, kChains> products(queries_, first_row);
    const int warp_key = (divides_tokens ? 0 : group_ * kWarpgroupRows) + warp_index() % kWarpgroupWarps * 16;
    const KeyFragment::Place place(warp_key);
    const int own_key = warp_key + lane_index() / kQuadSize;
    const int token = pass.tokens.begin + first_row / kHeads + lane_index() % kQuadSize / kTokenLanes * kLaneTokens;
    const u64 scores = params_.scratch.scores.row(token - params_.piece.begin) + own_key * sizeof(float);
    int ends[kLaneTokens];
#pragma unroll
    for (int own = 0; own < kLaneTokens; ++own) {
      const bool writes = token + own < pass.tokens.end && lane_index() % kTokenLanes == 0;
      ends[own] = writes ? pass.visible_to(token + own) - own_key : 0;
    }

    // With fewer chains, memory is the limit.
    const PingPong<kChains == kMostChains ? kConsumerGroups : 1> ping_pong{group_};
    ping_pong.begin();
    const u32 stride = divides_tokens ? kWarpgroupRows : kTileKeys;
    const u32 end_key = round_up<u32>(warp_uniform(pass.keys.end), kTileKeys);
    keys_.wait_full();
    KeyFragment keys(keys_.tile(), place, 0);
#pragma unroll 1
    for (u32 first_key = warp_uniform(pass.keys.begin); first_key < end_key; first_key += stride) {
      // Start dots = K Q^T
      ping_pong.wait();
      products.start(keys);
      ping_pong.pass();
      const u32 next_key = first_key + stride;
      if (next_key % kTileKeys == 0 && next_key < end_key) {
        keys_.release();
        keys_.wait_full();
      }

      // sums = factors . relu(dots), while the next keys load. After the last keys, any will do.
      float sums[2][kChains] = {};
      products.wait(sums);
      const float scales[] = {keys.scales[0], keys.scales[1]};
      keys = {keys_.tile(), place, static_cast<int>(next_key % kTileKeys)};
      products.sum_the_rest(sums);

      // score = key scale * sum over heads
#pragma unroll
      for (int index = 0; index < 2 * kLaneTokens; ++index) {
        const int own = index / 2;
        const int half = index % 2;
        const float sum = sum_across<kTokenLanes>(sum_in_pairs<kLaneChains>(&sums[half][own * kLaneChains]));
        const u64 address = scores + own * params_.scratch.scores.row_stride + u64{first_key} * sizeof(float);
        write_score(address + 8 * half * sizeof(float), unfused_product(sum, scales[half]), pass.first_head,
                    static_cast<int>(first_key) + 8 * half < ends[own]);
      }
    }
    keys_.release();
    ping_pong.end();
  }

  const Params& params_;
  int group_;
  Keys keys_;
  QueryTile<Config, kQueryRows> queries_;
};

// It runs ahead of the consumers, into their next pass, and so also brings that pass's queries to L2.
template <class Config>
void load_keys(const Params& params, const Pass& pass, Keys& keys) {
  constexpr int kHeads = padded_heads(Config::kHeads);
  const KeyCopier<Config> copier(params, pass.sequence, pass.keys.end);
  u32 page = copier.look_up(pass.keys.begin);
  copier.prefetch_table(pass.keys.begin);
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
  static_assert(kBarrierOffset + Keys::kBytes == kSharedBytes && kQueryOffset % kSwizzleBytes == 0);
  // Without the shuffle, the main loop would read this from a special register again and again.
  const u32 shared = warp_uniform(aligned_shared_memory());
  if (threadIdx.x == 0) {
    Keys(shared).init(kWarpgroupWarps, kConsumerWarps);
    fence_mbarrier_init();
  }
  clear_counters(params);
  Scheduler<Config> scheduler(params);
  __syncthreads();
  const int group = warpgroup_index();
  if (group == 0) {
    shrink_registers<kProducerRegisters>();
    Keys keys(shared);
    scheduler.for_each_pass([&](const Pass& pass) { load_keys<Config>(params, pass, keys); });
    cp_async_wait_all();
  } else {
    grow_registers<kConsumerRegisters>();
    Consumer<Config> consumer(params, group - 1, shared);
    scheduler.for_each_pass([&](const Pass& pass) { consumer.score(pass); });
  }
}

}  // namespace kg::dsa::sm90
