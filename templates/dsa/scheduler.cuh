// Divides the indexer's scoring evenly among blocks, with the Stream-K scheduler.
#pragma once

#include "common/stream_k.cuh"
#include "dsa/indexer.cuh"

namespace kg::dsa {

// Only tokens that see more than topk positions need scores. Later tokens see more keys, but Stream-K takes all of a
// sequence's tiles to be alike. So many tiles are folded into pairs, the last with the first and so on, which are.
template <class Config>
struct ScoreWork {
  static constexpr int kTileMultiple = 1;
  static constexpr u32 kTokens = Config::kTileTokens;
  static constexpr int kLeastFolded = 16;  // an odd tile leaves half a pair idle

  Sequence sequence;
  Span tokens;    // that need scores
  int key_tiles;  // the most of any tile or pair

  static ScoreWork read(const Params& params, int index) {
    const Sequence sequence = Sequence::read(params, index);
    const int scored = clamped(sequence.kv_len - Config::kTopk, 0, sequence.tokens.size());
    ScoreWork work{sequence, params.piece.within({sequence.tokens.end - scored, sequence.tokens.end})};
    if (work.tokens.empty()) return work;
    const u32 middle_keys = sequence.visible_to(work.tokens.begin) + (work.token_tiles() + 1) * (kTokens / 2);
    work.key_tiles = work.is_folded() ? 2 * ceil_div<u32>(middle_keys, kTileKeys) + 1
                                      : ceil_div<u32>(sequence.visible_to(work.tokens.end - 1), kTileKeys);
    return work;
  }

  int token_tiles() const { return tokens.empty() ? 0 : ceil_div<u32>(tokens.size(), kTokens); }
  bool is_folded() const { return token_tiles() >= kLeastFolded; }
  int tile_count() const { return is_folded() ? (token_tiles() + 1) / 2 : token_tiles(); }

  Span tokens_of(int tile) const {
    const int first = tokens.begin + tile * kTokens;
    return {first, first + smaller<int>(kTokens, tokens.end - first)};
  }
};

// A tile of tokens, a run of their keys, and up to kMostPassHeads of their heads.
struct Pass {
  int sequence;
  Span tokens;
  int last_visible;  // the positions that the last of the tokens sees
  Span keys;
  int first_head;

  int visible_to(int token) const { return last_visible - (tokens.end - 1 - token); }
};

template <class Config>
class Scheduler {
 public:
  explicit Scheduler(const Params& params) : splits_(params, gridDim.x, 1, kMinBlockSteps) {}

  // Calls visit(pass) for all of this block's work.
  template <class Visit>
  void for_each_pass(Visit visit) {
    while (splits_.has_more()) {
      const auto [work, tile, key_tiles, index, count] = splits_.next();
      if (tile >= work.tile_count()) continue;
      const int mirror = work.is_folded() ? work.token_tiles() - 1 - tile : tile;
      Span steps = key_tiles;
#pragma unroll 1
      for (int member = mirror;; member = tile) {
        const Span tokens = work.tokens_of(member);
        const int visible = work.sequence.visible_to(tokens.end - 1);
        const int own_steps = ceil_div<u32>(visible, kTileKeys);
        if (const Span own = steps.within({0, own_steps}); !own.empty()) {
          const Span keys{own.begin * kTileKeys, own.end == own_steps ? visible : own.end * kTileKeys};
#pragma unroll 1
          for (int head = 0; head < Config::kHeads; head += kMostPassHeads) {
            visit(Pass{work.sequence.index, tokens, visible, keys, Config::kHeads > kMostPassHeads ? head : 0});
          }
        }
        if (member == tile) break;
        steps = {steps.begin - own_steps, steps.end - own_steps};
      }
    }
  }

 private:
  StreamK<ScoreWork<Config>, Params> splits_;
};

// The select kernel cannot clear these itself, as its blocks start in any order.
inline void clear_counters(const Params& params) {
  const Matrix& counters = params.scratch.counters;
  const int count = params.piece.size() * static_cast<int>(counters.row_stride / sizeof(int));
#pragma unroll 1
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
    store_global<int>(counters.address, index, 0);
  }
}

}  // namespace kg::dsa
