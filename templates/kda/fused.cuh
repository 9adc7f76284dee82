// The kernel kda_fused: the whole layer in one launch, in the chunkwise form of chunk.cuh. A block takes one value head
// of one sequence, round after round. Its warp groups prepare the chunks side by side, then its warps run the
// recurrence through them, with the state in their registers throughout.
#pragma once

#include "kda/prepare.cuh"
#include "kda/scan.cuh"
#include "kda/scheduler.cuh"

namespace kg::kda {

// A block's state, a tile or two to each warp that has any.
template <class Config>
struct BlockState {
  static constexpr int kBlockColumns = kChunkWarps * kStateTileColumns;
  StateTile<Config> tiles[ceil_div(Config::kValueDim, kBlockColumns)];

  // Calls visit(tile, its first value channel).
  template <class Visit>
  void for_each_tile(Visit visit) {
    const int own = warp_uniform(warp_index() * kStateTileColumns);
    if (Config::kValueDim < kBlockColumns && own >= Config::kValueDim) return;
#pragma unroll
    for (int first = 0; first < Config::kValueDim; first += kBlockColumns)
      visit(tiles[first / kBlockColumns], first + own);
  }
};

// The rows of a round's outputs, which the recurrence leaves in the value tiles.
template <class Config, class Group>
class RoundOutput {
  using Vec = OutputVec<Config>;
  static constexpr int kRoundVecs = Group::kRound.tokens() * Vec::kPerRow;
  static constexpr int kPasses = ceil_div(kRoundVecs, kChunkThreads);
  static_assert(kRoundVecs % kWarpSize == 0);

 public:
  RoundOutput(const Params& params, const Sequence<Config>& sequence, int value_head, int first) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) vecs_[pass] = {params, sequence, value_head, first, index(pass)};
  }

  void write(const Params& params, int value_head) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kRoundVecs % kChunkThreads != 0 && index(pass) >= kRoundVecs) return;
      const int token = index(pass) / Vec::kPerRow;
      const auto tile = Group::Tiles::in_buffer(token / kChunkTokens).values();
      vecs_[pass].write(params, value_head,
                        load_shared_vec(tile.at(token % kChunkTokens, index(pass) % Vec::kPerRow * 8)));
    }
  }

 private:
  static int index(int pass) { return pass * kChunkThreads + static_cast<int>(thread_index()); }

  Vec vecs_[kPasses];
};

// Runs rounds from token `first`, whose copies have been started. Returns whether it reached the sequence's end; if
// not, `first` is where precise chunks must take over.
template <class Config, class Group>
bool run_rounds(const Params& params, const Sequence<Config>& sequence, int value_head, int& first,
                BlockState<Config>& state) {
  constexpr int kRoundTokens = Group::kRound.tokens();
#pragma unroll 1
  for (; first < sequence.length; first += kRoundTokens) {
    const ChunkLoader<Config, Group> loader(params, sequence, value_head);
    // Q, K, K_end, V, T and A of each chunk, side by side
    if (!prepare_round<Config, Group>(params, sequence, value_head, Group::first_token(first))) return false;
    loader.prefetch(Group::first_token(first + kRoundTokens));
    const RoundOutput<Config, Group> output(params, sequence, value_head, first);
    const int chunks = ceil_div(smaller(sequence.length - first, kRoundTokens), kChunkTokens);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      // v_new = T (V - K S);  O = Q S + A v_new;  S = decay S + K_end^T v_new
      state.for_each_tile([&](auto& tile, int column) { tile.advance(Group::Tiles::in_buffer(chunk), column); });
    }
    __syncthreads();
    loader.load_keys_async(Group::first_token(first + kRoundTokens));
    output.write(params, value_head);  // the epilogue
  }
  return true;
}

template <class Config>
void run_value_head(const Params& params, const Sequence<Config>& sequence, int value_head) {
  using Group = WarpGroup<Config::kRound>;
  int first = 0;
  ChunkLoader<Config, Group>(params, sequence, value_head).load_keys_async(Group::first_token(first));
  HeadWeights<Config>::of_block().template load<kChunkThreads>(params, value_head);
  BlockState<Config> state;
  state.for_each_tile([&](auto& tile, int column) { tile.load(params, sequence, value_head, column); });

  const bool finished = run_rounds<Config, Group>(params, sequence, value_head, first, state);
  // A head that overshoots once is likely to again, so it keeps to precise chunks.
  if constexpr (Config::kMayOvershoot) {
    using PreciseGroup = WarpGroup<Config::kPreciseRound>;
    if (!finished) {
      ChunkLoader<Config, PreciseGroup>(params, sequence, value_head).load_keys_async(PreciseGroup::first_token(first));
      run_rounds<Config, PreciseGroup>(params, sequence, value_head, first, state);
    }
  }
  state.for_each_tile([&](auto& tile, int column) { tile.store(params, sequence, value_head, column); });
  __syncthreads();
}

template <ChunkedConfig Config>
void fused(const Params& params) {
  if (audit_in_last_blocks<Config>(params)) return;
  const auto [sequence, value_head, slice] = find_work<Config>(params);
  if (sequence.length == 0) return;
  if (sequence.start_slot == kNoSlot) return write_zeros(params, sequence, value_head, 1);
  run_value_head(params, sequence, value_head);
  if (warp_index() == 0) update_conv_state<kSlices<Config>>(params, sequence, value_head, slice);
}

}  // namespace kg::kda
