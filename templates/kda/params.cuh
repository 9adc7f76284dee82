// What the KDA kernels and the host's planner share: the argument, the layout of shared memory, and `Config`.
#pragma once

#include "common/fault_record.cuh"
#include "common/tensors.cuh"

namespace kg::kda {

enum class Gate : char { kSoftplus, kBounded, kGiven };
enum class Beta : char { kSigmoid, kDoubleSigmoid, kGiven };
enum class OutputNorm : char { kNone, kSigmoid, kSilu };

struct StateTensor {
  Matrix first;  // of slot 0 and head 0
  i64 slot_stride;
  i64 head_stride;  // unused in conv_state

  constexpr Matrix at(u32 slot, u32 head = 0) const {
    return {first.address + slot * slot_stride + head * head_stride, first.row_stride};
  }
};

struct Params {
  HeadTensor q;
  HeadTensor k;
  HeadTensor v;
  HeadTensor g;
  HeadTensor beta;
  HeadTensor z;
  HeadTensor out;
  StateTensor state;
  StateTensor conv_state;
  Matrix dt_bias;
  Matrix conv_weight;
  Matrix state_indices;
  u64 a_log;
  u64 norm_weight;
  u64 cu_seqlens;
  u64 num_accepted;
  u64 has_state;  // 0 if every sequence has one
  u64 parts;      // in the workspace, by slot and value head; 0 if no sequence may be split
  Audit audit;
  int sequence_count;
  int token_count;
  int slot_count;
  int draft_width;
  int part_slots;  // of each value head, at the start of the grid
  int split_cost;  // what splitting a sequence adds, in the time of one token
  int scan_tiles;  // of 16 value channels, in a block of kda_join
  int beta_is_fp32;
};

// One MMA tile of tokens. A chunk's triangular system is then small enough to solve exactly, in one warp.
inline constexpr int kChunkTokens = 16;
// The value channels whose state one accumulator tile holds.
inline constexpr int kStateTileColumns = 16;
inline constexpr int kChunkWarps = 8;
inline constexpr int kChunkThreads = kChunkWarps * kWarpSize;
// A block keeps this many state values in registers, 64 a thread.
inline constexpr int kBlockStateValues = 64 * kChunkThreads;

// Narrower convolutions get leading taps of zero.
inline constexpr int kConvTaps = 4;

// Byte offsets of a chunk's matrices. Raw q, k, v and g arrive here and are replaced, in place, by what the recurrence
// needs. A prepared chunk crosses the workspace without its halos and fp32 gates.
struct ChunkLayout {
  int head_dim;
  int value_dim;
  int halo_rows;  // the tokens before the chunk, for the convolution; they lie above q, k and v
  bool fp32_gates;
  bool precise = false;  // a second prepared chunk follows, which holds a further term of each matrix

  // T, its remainder and the scores lie side by side, and their last row goes without padding. At head size
  // 128, four chunks then just fit the shared memory of sm_86.
  static constexpr int kSquareRowBytes = 2 * kChunkTokens;
  static constexpr int kSquarePitch = 3 * kSquareRowBytes + 16;

  constexpr int key_pitch() const { return 2 * head_dim + 16; }
  constexpr int value_pitch() const { return 2 * value_dim + 16; }
  constexpr int fp32_gate_pitch() const { return 4 * head_dim + 32; }

  constexpr int queries() const { return halo_rows * key_pitch(); }
  constexpr int keys() const { return queries() + (kChunkTokens + halo_rows) * key_pitch(); }
  constexpr int keys_to_end() const { return keys() + kChunkTokens * key_pitch(); }  // 16-bit gates arrive here
  constexpr int wy_t() const { return keys_to_end() + kChunkTokens * key_pitch(); }
  constexpr int wy_t_remainder() const { return wy_t() + kSquareRowBytes; }
  constexpr int scores() const { return wy_t_remainder() + kSquareRowBytes; }
  constexpr int precise_mark() const { return scores() + kSquareRowBytes; }  // in the first row's padding
  constexpr int chunk_decays() const { return scores() + (kChunkTokens - 1) * kSquarePitch + kSquareRowBytes; }
  constexpr int key_scales() const { return chunk_decays() + 4 * head_dim; }
  constexpr int query_scales() const { return key_scales() + 4 * kChunkTokens; }
  constexpr int values() const { return query_scales() + 4 * kChunkTokens + halo_rows * value_pitch(); }
  constexpr int tail() const { return values() + kChunkTokens * value_pitch(); }  // further terms, or fp32 gates
  constexpr int bytes() const {
    return tail() + (precise ? prepared_term().tail() : fp32_gates ? kChunkTokens * fp32_gate_pitch() : 0);
  }

  constexpr ChunkLayout prepared() const { return {head_dim, value_dim, 0, false, precise}; }
  constexpr ChunkLayout prepared_term() const { return {head_dim, value_dim, 0, false, false}; }
};

// A round is the chunks that a block prepares side by side, a warp group for each.
struct RoundLayout {
  ChunkLayout chunk;
  int chunks;

  // What each warp of a group, but for the first, hands to the first.
  static constexpr int kHandoverBytes = 16 * 4 * kWarpSize;

  constexpr int tokens() const { return chunks * kChunkTokens; }
  constexpr int group_warps() const { return kChunkWarps / chunks; }
  constexpr int handover_offset() const { return chunks * chunk.bytes(); }
  constexpr int dynamic_bytes() const { return handover_offset() + (kChunkWarps - chunks) * kHandoverBytes; }
  // The sizeof of HeadWeights, which is static.
  constexpr int weight_bytes() const {
    return (2 * chunk.head_dim + chunk.value_dim) * kConvTaps * 2 + 4 * (chunk.head_dim + chunk.value_dim);
  }
};

// A state that is too large for a block's registers is taken in slices of value channels.
constexpr int slice_columns(int head_dim, int value_dim) { return smaller(value_dim, kBlockStateValues / head_dim); }
constexpr int decode_threads(int head_dim, int value_dim) {
  return slice_columns(head_dim, value_dim) == 32 ? 128 : 256;
}

// What every kernel needs of the struct that codegen/kda/ writes. Most members are the spec's fields.
template <class Config>
concept LayerConfig = requires {
  typename Config::Element;
  typename Config::StateElement;
  typename Config::RawOutput;  // of outputs that wait for the norm
  int{Config::kHeads};
  int{Config::kValueHeads};
  int{Config::kValueHeadsPerKey};
  int{Config::kHeadDim};
  int{Config::kValueDim};
  int{Config::kConvWidth};  // 0 for no convolution
  bool{Config::kStateByValue};
  bool{Config::kL2Norm};
  bool{Config::kDecayByHead};
  bool{Config::kSpeculative};
  float{Config::kScale};
  float{Config::kLowerBound};
  float{Config::kNormEps};
  Gate{Config::kGate};
  Beta{Config::kBeta};
  OutputNorm{Config::kOutputNorm};
  RoundLayout{Config::kRound};
};

// What the chunked kernels need beyond that.
template <class Config>
concept ChunkedConfig = LayerConfig<Config> && requires {
  bool{Config::kMayOvershoot};
  RoundLayout{Config::kPreciseRound};  // is kRound unless kMayOvershoot
  int{Config::kPreparedStride};        // bytes, in the workspace
  int{Config::kScanStages};
};

}  // namespace kg::kda
