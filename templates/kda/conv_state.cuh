// Writes the short convolution's state. Where that is in place, it must come after the last read.
#pragma once

#include "common/arrival_flags.cuh"
#include "kda/batch.cuh"

namespace kg::kda {

// Eight channels' window of raw inputs slides over the tokens, and is stored wherever a state is. The oldest row of
// conv_state is not read.
template <bool kHasFlags, class Config>
void slide_conv_window(const Params& params, const Sequence<Config>& sequence, const Projection& projection, int vec) {
  constexpr int kRows = Config::kConvWidth - 1;
  const auto read = [&](int token) {
    const RawRow row = raw_row(params, sequence, projection, token);
    return row.exists ? load_global<Vec16>(row.address, vec) : Vec16{};
  };
  const int first = Config::kSpeculative ? 0 : sequence.length - 1;
  Vec16 window[kRows];
#pragma unroll
  for (int row = 1; row < kRows; ++row) window[row] = read(first - kRows + row);
#pragma unroll 1
  for (int token = first; token < sequence.length; ++token) {
#pragma unroll
    for (int row = 1; row < kRows; ++row) window[row - 1] = window[row];
    window[kRows - 1] = read(token);
    const int slot = sequence.slot_after(params, token);
    if (slot == kNoSlot) continue;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const u64 address = params.conv_state.at(slot).row(row) + 2 * projection.first_channel + vec * kVecBytes;
      if (kHasFlags && row == 0) {
        ArrivalFlags::overwrite(address, window[row]);
      } else {
        store_global<Vec16>(address, window[row]);
      }
    }
  }
}

// All kBlocks of a q/k head read its channels, so only the last may write. Their flags lie in the oldest row of their
// own value channels, in the start slot. Any other slot may hold anything, even a flag.
template <int kBlocks, class Config>
bool arrives_last(const Params& params, const Sequence<Config>& sequence, int key_head, int block) {
  constexpr int kPerKey = Config::kValueHeadsPerKey;
  const Projection first = HeadProjections<Config>{params, key_head * kPerKey}.values();
  const u64 flags = params.conv_state.at(sequence.start_slot).row(0) + 2 * first.first_channel;
  return ArrivalFlags(flags, 2 * kPerKey * Config::kValueDim / kBlocks, kBlocks).arrive(block);
}

// Writes the channels of a q/k head and of all its value heads. The whole warp calls this.
template <bool kHasFlags, class Config>
void write_conv_state(const Params& params, const Sequence<Config>& sequence, int key_head) {
  constexpr int kKeyVecs = Config::kHeadDim / 8;
  constexpr int kValueVecs = Config::kValueDim / 8;
#pragma unroll 1
  for (int index = lane_index(); index < 2 * kKeyVecs + Config::kValueHeadsPerKey * kValueVecs; index += kWarpSize) {
    const int of_values = larger(index - 2 * kKeyVecs, 0);
    const HeadProjections<Config> own{params, key_head * Config::kValueHeadsPerKey + of_values / kValueVecs};
    const Projection projection = index < kKeyVecs ? own.queries() : index < 2 * kKeyVecs ? own.keys() : own.values();
    slide_conv_window<kHasFlags>(params, sequence, projection,
                                 index < 2 * kKeyVecs ? index % kKeyVecs : of_values % kValueVecs);
  }
}

// One whole warp of each of a value head's kHeadBlocks calls this, once its block has read conv_state for the last
// time. Only a sequence's first part reads it, so that part writes it too.
template <int kHeadBlocks, class Config>
void update_conv_state(const Params& params, const Sequence<Config>& part, int value_head, int slice = 0) {
  if constexpr (Config::kConvWidth != 0) {
    constexpr int kBlocks = Config::kValueHeadsPerKey * kHeadBlocks;
    if (part.continues()) return;
    const auto sequence = part.part_seat == kNoSeat ? part : Sequence<Config>::read(params, part.index);
    const int key_head = value_head / Config::kValueHeadsPerKey;
    if constexpr (kBlocks > 1) {
      const int block = (value_head * kHeadBlocks + slice) % kBlocks;
      if (sequence.overwrites_start(params) ? !arrives_last<kBlocks>(params, sequence, key_head, block) : block != 0)
        return;
    }
    write_conv_state<(kBlocks > 1)>(params, sequence, key_head);
  }
}

// A checkpoint's rows are inputs of this call, and no block reads its slot, so it may be written at any time. The first
// kWarps of each of a q/k head's blocks call this, and share out the checkpoints of their run.
template <int kHeadBlocks, int kWarps, class Config>
void write_conv_checkpoints(const Params& params, const Sequence<Config>& run, int value_head, int slice = 0) {
  if constexpr (Config::kConvWidth != 0 && Config::kCheckpointTokens != 0) {
    constexpr int kBlocks = Config::kValueHeadsPerKey * kHeadBlocks;
    constexpr i64 kInterval = Config::kCheckpointTokens;
    const int own = warp_index() * kBlocks + (value_head * kHeadBlocks + slice) % kBlocks;
#pragma unroll 1
    for (i64 done = run.tokens_to_checkpoint(0) + own * kInterval; done <= run.length;
         done += kWarps * kBlocks * kInterval) {
      Sequence<Config> up_to_checkpoint = run;
      up_to_checkpoint.length = static_cast<int>(done);
      up_to_checkpoint.final_slot = run.checkpoint_after(params, up_to_checkpoint.length);
      if (up_to_checkpoint.final_slot != kNoSlot)
        write_conv_state<false>(params, up_to_checkpoint, value_head / Config::kValueHeadsPerKey);
    }
  }
}

}  // namespace kg::kda
