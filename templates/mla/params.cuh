// The arguments of MLA's kernels, and their shared memory. The host includes this file too.
#pragma once

#include "attention/config.cuh"
#include "attention/params.cuh"
#include "kv/params.cuh"

namespace kg::mla {

// A warp takes a token.
inline constexpr int kAppendBlockTokens = 4;

// Speculative decoding stays below this.
inline constexpr int kMostDecodeTokens = 8;

struct AppendParams {
  Matrix kv;
  PagedTensor cache;
  kv::Indices slots;
  FaultSink faults;
  int page_count;
  int token_count;
};

// The cache is `k`.
struct Params : attention::Params {
  Matrix indices;
};

// For a kernel that loads by TMA where it can.
struct MappedParams : Params {
  int has_map;
  TensorMap map;
};

namespace sm80 {

// Four warps share a row. Each holds a quarter of its query and of its output, so no product is done twice.
inline constexpr int kColumnWarps = 4;

// Of the tiling, only the division among warps applies: one tile in shared memory is both keys and values.
struct Layout {
  attention::Tiling tiling;
  int token_bytes;  // in the cache

  constexpr int latent_dim() const { return tiling.value_dim; }
  constexpr int rope_dim() const { return tiling.head_dim - tiling.value_dim; }

  // A tile of 16-bit values. An odd number of vectors to a row avoids bank conflicts.
  constexpr int pitch() const { return 2 * larger(tiling.head_dim, tiling.value_columns()) + 16; }
  constexpr int tile_bytes() const { return tiling.keys() * pitch(); }

  // A row of a stage. If quantised it is the token as stored, but with its rope part moved up to a whole vector.
  constexpr int stored_rope_offset() const { return token_bytes - 2 * rope_dim(); }
  constexpr int rope_offset() const { return round_up(stored_rope_offset(), 16); }
  constexpr int stage_pitch() const { return tiling.quantised() ? rope_offset() + 2 * rope_dim() : pitch(); }
  constexpr int stage_bytes() const { return tiling.keys() * stage_pitch(); }

  // In order: the dequantised tile, if any; the stages; each warp's partial scores; which keys of each stage exist.
  constexpr int stage_offset() const { return tiling.quantised() ? tile_bytes() : 0; }
  constexpr int exchange_offset() const { return stage_offset() + tiling.stages * stage_bytes(); }
  constexpr int warp_exchange_bytes() const { return tiling.warp_rows * tiling.warp_keys * 4; }
  constexpr int presence_offset() const { return exchange_offset() + tiling.warps() * warp_exchange_bytes(); }
  constexpr int loop_bytes() const { return presence_offset() + (tiling.stages + 1) * tiling.keys() * 4; }
  constexpr int shared_bytes() const { return larger(loop_bytes(), tiling.epilogue_bytes()); }
};

}  // namespace sm80

namespace sm90 {

// Two warpgroups multiply, each for some of the output's columns, and a third loads.
inline constexpr int kThreads = 3 * kWarpgroupThreads;
inline constexpr int kTileKeys = 64;
inline constexpr int kStages = 2;

// In order: the queries, the stages of tokens, P on its way between the warpgroups, and the barriers.
struct Layout {
  int width;

  constexpr int tile_bytes() const { return shared_tile_bytes(kTileKeys, width); }
  constexpr int exchange_offset() const { return (1 + kStages) * tile_bytes(); }
  constexpr int control_offset() const { return exchange_offset() + kWarpgroupThreads * (kTileKeys + 16); }
  constexpr int shared_bytes() const { return control_offset() + 512; }
};

}  // namespace sm90

}  // namespace kg::mla
