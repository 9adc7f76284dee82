// The second launch of the spread plan: the recurrence alone. Value channels do not interact, so a head is cut into
// slices, one to a block. The first warps of a block hold the state; all of them stream the packets in.
#pragma once

#include "kda/audit.cuh"
#include "kda/conv_state.cuh"
#include "kda/output.cuh"
#include "kda/recurrence.cuh"

namespace kg::kda {

template <class Config>
class PacketStream {
  static constexpr int kStages = Config::kScanStages;

 public:
  using Tiles = ChunkTiles<Config::kRound.chunk.packet()>;

  PacketStream(const Params& params, const Sequence<Config>& sequence, int value_head, int first_column)
      : first_packet_(packet_address(params, sequence, value_head, 0)),
        chunks_(ceil_div(sequence.length, kChunkTokens)),
        value_offset_(own_value_offset(params.scan_warps, first_column)) {
#pragma unroll 1
    for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk);
  }

  int chunks() const { return chunks_; }

  // The barrier also proves that the chunk before is used up, so its slot is refilled.
  Tiles wait_for(int chunk) const {
    await_copies<kStages - 2>();
    __syncthreads();
    fetch(chunk + kStages - 1);
    return Tiles::in_slot(chunk % kStages);
  }

 private:
  // Of the values only the block's slice is read: each warp copies those of the state warp of its own number.
  static int own_value_offset(int scan_warps, int first_column) {
    constexpr ChunkLayout kPacket = Config::kRound.chunk.packet();
    if (warp_index() >= scan_warps) return 0;
    return kPacket.values() + lane_index() / 2 * kPacket.value_pitch() + 2 * first_column +
           lane_index() % 2 * kChunkBytes;
  }

  void fetch(int chunk) const {
    constexpr ChunkLayout kPacket = Config::kRound.chunk.packet();
    if (chunk < chunks_) {
      const u64 packet = first_packet_ + i64{chunk} * Config::kValueHeads * kPacket.bytes();
      const u32 slot = Tiles::in_slot(chunk % kStages).address;
      const auto copy = [&](int byte) { copy_chunk_async(slot + byte, packet + byte, true); };
      for_each_own<kChunkThreads, kPacket.values() / kChunkBytes>([&](int index) { copy(index * kChunkBytes); });
      if (value_offset_ != 0) copy(value_offset_);
    }
    commit_copies();
  }

  u64 first_packet_;
  int chunks_;
  int value_offset_;
};

template <class Config>
void scan(const Params& params) {
  if (audit_in_last_blocks<Config>(params)) return;
  constexpr int kGroupSize = Config::kValueHeads / Config::kHeads;
  const int slices = Config::kValueDim / kStateTileColumns / params.scan_warps;
  const int slice = blockIdx.x % slices;
  const int value_head = blockIdx.x / slices % Config::kValueHeads;
  const auto sequence = Sequence<Config>::read(params, blockIdx.x / slices / Config::kValueHeads);
  if (sequence.length == 0) return;
  if (sequence.start_slot == kNoSlot) {
    if (slice == 0) write_zeros(params, sequence, value_head, 1);
    return;
  }

  const int warp = warp_uniform(warp_index());
  const bool holds_state = warp < params.scan_warps;
  const int column = (slice * params.scan_warps + warp) * kStateTileColumns;
  const PacketStream<Config> packets(params, sequence, value_head, column);
  StateTile<Config> state;
  if (holds_state) state.load(params, sequence, value_head, column);
#pragma unroll 1
  for (int chunk = 0; chunk < packets.chunks(); ++chunk) {
    const auto tiles = packets.wait_for(chunk);
    if (!holds_state) continue;
    state.advance(tiles, column);
    __syncwarp();
    const int row = lane_index() % kChunkTokens;
    const int own_column = column + lane_index() / kChunkTokens * 8;
    const int token = chunk * kChunkTokens + row;
    if (token < sequence.length) {
      store_global<Chunk>(params.out.at(sequence.first_token + token, value_head) + 2 * own_column,
                          load_shared_bits(tiles.values().at(row, own_column)));
    }
  }
  if (holds_state) state.store(params, sequence, value_head, column);
  if (slice == 0 && value_head % kGroupSize == 0) update_conv_state(params, sequence, value_head / kGroupSize);
}

}  // namespace kg::kda
