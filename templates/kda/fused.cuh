// The kernel kda_fused: the whole layer in one launch, in the chunkwise form of chunk.cuh. A block takes one value head
// of one sequence. Its producer warps prepare the chunks (see ring.cuh), and its consumer warps run the recurrence
// through them, with the state in their registers throughout.
#pragma once

#include "kda/conv_state.cuh"
#include "kda/recurrence.cuh"
#include "kda/ring.cuh"
#include "kda/scheduler.cuh"

namespace kg::kda {

// A consumer warp's whole work, on a tile or two of the state.
template <class Config, class Ring>
void run_recurrence(const HeadRun<Config>& run, Ring ring) {
  constexpr int kTileStride = Config::kRing.consumers * kStateTileColumns;
  constexpr int kTiles = Config::kRing.chunk.columns / kTileStride;
  const int own = warp_uniform(warp_index() * kStateTileColumns);
  // There is nothing else to do until the first chunk is prepared.
  write_conv_checkpoints<kSlices<Config>, Config::kRing.consumers>(run.params, run.sequence, run.value_head,
                                                                   run.slice());
  StateTile<Config> state[kTiles];
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile)
    state[tile].load(run.params, run.sequence, run.value_head, run.first_column + tile * kTileStride + own);
  const auto store_in = [&](int slot) {
    if (slot == kNoSlot) return;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      state[tile].store(run.params.state.at(slot, run.value_head), run.first_column + tile * kTileStride + own);
  };
  int done = 0;
  do {
    const int tokens = run.sequence.tokens_to_checkpoint(done);
    done += tokens;
    const int checkpoint = run.sequence.checkpoint_after(run.params, done);
#pragma unroll 1
    for (int left = ceil_div(tokens, kChunkTokens); left > 0; --left) {
      const auto chunk = ring.wait();
      // v_new = T (V - K S);  O = Q S + A v_new;  S = decay S + K_end^T v_new
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) state[tile].advance(chunk, tile * kTileStride + own);
      ring.release();
    }
    store_in(checkpoint);  // if the chunks must come again as precise ones, this thread overwrites it
  } while (Config::kCheckpointTokens != 0 && done < run.sequence.length);
  if (ring.was_precise_enough()) store_in(run.sequence.final_slot);
}

template <ChunkedConfig Config>
void fused(const Params& params) {
  if (audit_in_last_blocks<Config>(params)) return;
  const auto [sequence, value_head, slice] = find_work<Config>(params);
  if (sequence.length == 0) return;
  if (sequence.start_slot == kNoSlot) {
    if (slice == 0) write_zeros(params, sequence, value_head, 1);
    return;
  }
  const auto run = run_in_shared_memory(params, sequence, value_head, slice);
  run_chunks(
      run, [&](auto ring) { run_recurrence(run, ring); },
      [&] { update_conv_state<kSlices<Config>>(params, run.sequence, run.value_head, run.slice()); });
}

}  // namespace kg::kda
