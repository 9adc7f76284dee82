// The first launch of the spread plan: all chunks are prepared at once, and left in the workspace as packets.
#pragma once

#include "kda/chunk_solve.cuh"

namespace kg::kda {

template <class Config, int kBytes>
void copy_out(u64 destination, u32 source) {
  Team<Config>::template share_rows<1, kBytes>(
      [&](int, int byte) { store_global<Chunk>(destination + byte, load_shared_bits(source + byte)); });
}

// The chunk without its halos.
template <class Config>
void write_packet(u64 packet) {
  constexpr ChunkLayout kPacket = Config::kRound.chunk.packet();
  const auto tiles = Team<Config>::tiles();
  copy_out<Config, kPacket.keys()>(packet, tiles.queries().address);
  copy_out<Config, kPacket.values() - kPacket.keys()>(packet + kPacket.keys(), tiles.keys().address);
  copy_out<Config, kPacket.bytes() - kPacket.values()>(packet + kPacket.values(), tiles.values().address);
}

template <class Config>
void prepare(const Params& params) {
  const auto round = RoundOfBlock<Config>::find(params);
  if (!round.exists()) return;
  const int first = round.first + Team<Config>::chunk() * kChunkTokens;
  ChunkLoader<Config>(params, round.sequence, round.value_head).load_keys_async(first);
  HeadWeights<Config>::of_block().template load<kChunkThreads>(params, round.value_head);
  prepare_round(params, round.sequence, round.value_head, first);
  if (first < round.sequence.length) {
    write_packet<Config>(packet_address(params, round.sequence, round.value_head, first / kChunkTokens));
  }
}

}  // namespace kg::kda
