// A chunk of 16 tokens in shared memory, and the team of warps that prepares it.
//
// With S the state before the chunk, d(s, t] the product of the decay factors of tokens s + 1 to t, and k and q not yet
// normalised, the chunk's effect is
//
//   U = solver (values - key_scales keys S)           what each token writes, times its key's scale
//   O = query_scales queries S + mixer U
//   S = chunk_decays S + carried_keys^T U
//
// where keys[t] = k[t] d(start, t], queries[t] = q[t] d(start, t] and carried_keys[s] = k[s] d(s, end]. Every decay in
// it is a product of factors from 0 to 1, so nothing can overflow, however fast the decay.
#pragma once

#include "kda/layout.cuh"
#include "primitives/padded_tile.cuh"

namespace kg::kda {

// Prepared matrices are bf16 whatever the inputs are: a state has no bound that would let fp16 hold it.
using Operand = Bf16;

using Square = Accumulator<16, 16>;

template <ChunkLayout kLayout>
struct ChunkTiles {
  using KeyTile = PaddedTile<kLayout.key_pitch()>;
  using ValueTile = PaddedTile<kLayout.value_pitch()>;
  using SquareTile = PaddedTile<ChunkLayout::kSquarePitch>;

  u32 address;

  static ChunkTiles in_slot(int slot) { return {dynamic_shared_memory() + slot * kLayout.bytes()}; }

  KeyTile queries() const { return {address + kLayout.queries()}; }
  KeyTile keys() const { return {address + kLayout.keys()}; }
  KeyTile carried_keys() const { return {address + kLayout.carried_keys()}; }
  ValueTile values() const { return {address + kLayout.values()}; }
  SquareTile solver() const { return {address + kLayout.solver()}; }
  // What rounding took from the solver. On correlated keys its errors would all point one way, and add up.
  SquareTile solver_remainder() const { return {address + kLayout.solver_remainder()}; }
  SquareTile mixer() const { return {address + kLayout.mixer()}; }

  // These hold floats.
  u32 chunk_decay(int channel) const { return address + kLayout.chunk_decays() + 4 * channel; }
  u32 key_scale(int token) const { return address + kLayout.key_scales() + 4 * token; }
  u32 write_strength(int token) const { return key_scale(token); }  // until the solve
  u32 query_scale(int token) const { return address + kLayout.query_scales() + 4 * token; }
  u32 fp32_gate(int token, int channel) const {
    return address + kLayout.fp32_gate_tile() + token * kLayout.fp32_gate_pitch() + 4 * channel;
  }
};

// The first warps of all teams are neighbours, so their serial solves run on different schedulers.
template <class Config>
struct Team {
  using Tiles = ChunkTiles<Config::kRound.chunk>;
  static constexpr int kWarps = Config::kRound.team_warps();
  static constexpr int kThreads = kWarps * kWarpSize;

  static int chunk() { return warp_index() % Config::kRound.chunks; }
  static int member() { return warp_index() / Config::kRound.chunks; }
  static int thread() { return member() * kWarpSize + lane_index(); }
  static Tiles tiles() { return Tiles::in_slot(chunk()); }

  // Calls move(row, byte) for this thread's share of the 16-byte pieces of some rows.
  template <int kRows, int kRowBytes, class Move>
  static void share_rows(Move move) {
    constexpr int kRowChunks = kRowBytes / kChunkBytes;
    const u32 own = thread();
#pragma unroll
    for (u32 first = 0; first < kRows * kRowChunks; first += kThreads) {
      const u32 index = first + own;
      if (index < kRows * kRowChunks) move(index / kRowChunks, index % kRowChunks * kChunkBytes);
    }
  }
};

}  // namespace kg::kda
