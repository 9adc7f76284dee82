// What the KDA kernels and the host's planner share: the argument and `Config`.
#pragma once

#include "common/fault_record.cuh"
#include "common/tensors.cuh"
#include "kda/ring_layout.cuh"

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

// What splitting a sequence costs, in the time that a lone block takes for one token. They are integers so that every
// kernel decides alike.
struct SplitCosts {
  int fixed;  // two launches, and filling and draining a block once more
  // Of one token, in eighths, when every seat is busy and DRAM may set the pace.
  int run_eighths;
  int summary_eighths;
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
  Matrix checkpoint_indices;
  u64 a_log;
  u64 norm_weight;
  u64 cu_seqlens;
  u64 num_accepted;
  u64 write_indices;  // 0 if states are updated in place
  u64 has_state;      // 0 if every sequence has one
  u64 parts;          // in the workspace, by seat and value head; 0 if no sequence may be split
  Audit audit;
  SplitCosts split_costs;
  int sequence_count;
  int token_count;
  int slot_count;
  int index_columns;  // of state_indices in a draft, or else of checkpoint_indices
  int part_seats;     // of each value head, at the start of the grid
  int join_tiles;     // of 16 value channels, in a block of kda_join
  u16 beta_is_fp32;
  u16 longest_decode;  // if kda_decode takes only the sequences up to this length, and leaves the rest; else 0
};

// The value channels whose state one accumulator tile holds.
inline constexpr int kStateTileColumns = 16;
inline constexpr int kChunkWarps = 8;
inline constexpr int kChunkThreads = kChunkWarps * kWarpSize;
// A block keeps this many state values in registers, 64 a thread.
inline constexpr int kBlockStateValues = 64 * kChunkThreads;

// The tokens of a block of kda_finish.
inline constexpr int kRoundTokens = 64;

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
  int{Config::kConvWidth};         // 0 for no convolution
  int{Config::kCheckpointTokens};  // 0 for no checkpoints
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
};

// What the chunked kernels need beyond that.
template <class Config>
concept ChunkedConfig = LayerConfig<Config> && requires {
  bool{Config::kMayOvershoot};
  bool{Config::kOutputs};    // or else chunks are prepared without their queries
  bool{Config::kBackwards};  // chunks come from last to first
  bool{Config::kWgmma};
  RingLayout{Config::kRing};
  RingLayout{Config::kPreciseRing};  // is kRing unless kMayOvershoot
};

}  // namespace kg::kda
