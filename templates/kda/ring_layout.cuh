// The warps and the shared memory of a block that takes tokens in chunks. The host includes this file too.
#pragma once

#include "common/tile_sizes.cuh"

namespace kg::kda {

// One MMA tile of tokens. A chunk's triangular system is then small enough to solve exactly, in one warp.
inline constexpr int kChunkTokens = 16;
// Narrower convolutions get leading taps of zero.
inline constexpr int kConvTaps = 4;

// A chunk has three swizzled tiles. Raw q, k, g and v arrive in them, and are replaced, column by column, with what the
// recurrence needs.
struct ChunkLayout {
  int head_dim;
  int columns;    // the block's value channels
  int halo_rows;  // the tokens before the chunk, for the convolution; they lie above raw q, k and v
  bool decay_by_head;
  bool fp32_gates;       // for each channel
  bool precise = false;  // every matrix has a further term

  constexpr int terms() const { return precise ? 2 : 1; }

  // Rows of the tile of keys. A term is K, Q, and K_end if that differs from K.
  constexpr int raw_rows() const { return halo_rows + kChunkTokens; }
  constexpr int gate_row() const { return round_up(2 * raw_rows(), 8); }
  constexpr int term_rows() const { return (decay_by_head ? 2 : 3) * kChunkTokens; }
  constexpr int key_rows() const {
    return larger(gate_row() + (decay_by_head || fp32_gates ? 0 : kChunkTokens), terms() * term_rows());
  }
  constexpr int value_rows() const { return larger(round_up(raw_rows(), 8), terms() * kChunkTokens); }
  // The terms of T and of the scores lie side by side, four to a panel.
  constexpr int square_rows() const { return terms() * kChunkTokens; }

  // Byte offsets. The keys come first.
  constexpr int values() const { return shared_tile_bytes(key_rows(), head_dim); }
  constexpr int squares() const { return values() + shared_tile_bytes(value_rows(), columns); }
  constexpr int chunk_decays() const { return squares() + shared_tile_bytes(square_rows(), kPanelColumns); }
  constexpr int token_scales() const { return chunk_decays() + 4 * head_dim; }
  constexpr int signals() const { return token_scales() + 3 * 4 * kChunkTokens; }
  constexpr int gates() const { return signals() + 32; }
  constexpr int gate_pitch() const { return 4 * head_dim + 16; }
  constexpr int bytes() const {
    return round_up(gates() + (fp32_gates ? kChunkTokens * gate_pitch() : 0), kSwizzleBytes);
  }
};

// A block's first warps are its consumers. Then comes a producer warp for each stage, which holds one chunk.
struct RingLayout {
  ChunkLayout chunk;
  int consumers;
  int stages;
  // On sm_90a two warpgroups of producers may lend two of consumers so many registers a thread.
  int lent_registers = 0;

  static constexpr int kEvenRegisters = 128;

  constexpr int threads() const { return (consumers + (lent_registers != 0 ? consumers : stages)) * kWarpSize; }
  constexpr int bytes() const { return stages * chunk.bytes(); }
};

// Static shared memory holds a block's run of tokens and the HeadWeights.
inline constexpr int kRunBytes = 64;

constexpr int head_weight_bytes(int head_dim, int value_dim) {
  return (2 * head_dim + value_dim) * kConvTaps * 2 + 4 * (head_dim + value_dim);
}

}  // namespace kg::kda
