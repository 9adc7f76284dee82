// The arguments of the DSA kernels, and the sizes that the host's planner shares with them.
#pragma once

#include "kv/params.cuh"

namespace kg::dsa {

inline constexpr int kHeadDim = 128;

inline constexpr int kTileKeys = 128;
inline constexpr int kStageBytes = kTileKeys * (kHeadDim + 4);
inline constexpr int kMostPassHeads = 64;  // more take several passes over the keys
inline constexpr int kQueryRowBytes = kHeadDim + 4;
inline constexpr int kMinBlockSteps = 3;

namespace sm80 {
inline constexpr int kWarps = kTileKeys / kWarpSize;
inline constexpr int kTileTokens = kWarps;
}  // namespace sm80

namespace sm90 {
inline constexpr int kConsumerGroups = 2;
inline constexpr int kGroupRows = 256;  // query heads, over all of a warpgroup's tokens
inline constexpr int kQueryRows = kConsumerGroups * kGroupRows;
inline constexpr int kStages = 8;
inline constexpr int kQueryOffset = kStages * kStageBytes;
inline constexpr int kBarrierOffset = kQueryOffset + kQueryRows * kQueryRowBytes;
inline constexpr int kSharedBytes = kBarrierOffset + 16 * kStages;

constexpr int padded_heads(int heads) { return heads <= 32 ? 32 : kMostPassHeads; }
}  // namespace sm90

inline constexpr int kSelectThreads = 512;
inline constexpr int kHistogramBytes = 16 * kSelectThreads + 256;

// A block selects among a slice of a row in its shared memory, unless topk is too large to thin a slice out.
inline constexpr int kSliceScores = 32 * kSelectThreads;
inline constexpr int kMostListed = 126;
inline constexpr int kSliceBytes = 4 * kSliceScores + 8 * (kMostListed + 2);

constexpr bool selects_in_slices(int topk) { return 4 * topk <= kSliceScores; }
constexpr int candidates_of(int topk) { return round_up(topk, 4); }

// Arrays in the workspace, with a row for each token of the piece.
struct Scratch {
  Matrix scores;
  Matrix counters;  // one for each join of slices, if blocks share a row
};

struct Params {
  HeadTensor q;
  Matrix weights;
  Matrix pages;
  Matrix block_table;
  Matrix indices;
  u64 cu_seqlens_q;
  u64 seq_lens;
  Scratch scratch;
  Audit audit;
  Span piece;  // the tokens of this launch: as many as the workspace has rows for
  int sequence_count;
  int token_count;
  int key_capacity;
  int page_count;
  int row_blocks;  // of the select kernel, for each token
  int reserved;
};

// A quad of lanes takes a token. Small blocks spread a few thousand tokens over every SM.
inline constexpr int kAppendThreads = 64;
inline constexpr int kAppendBlockTokens = kAppendThreads / 4;

inline constexpr int kGatherThreads = 128;
inline constexpr int kGatherTokenLanes = 8;
inline constexpr int kGatherOwnTokens = 2;
inline constexpr int kGatherBlockTokens = kGatherThreads / kGatherTokenLanes * kGatherOwnTokens;

struct CacheParams {
  Matrix vectors;  // dsa_append's k, or dsa_gather's codes
  u64 scales;
  Matrix cache;
  kv::Indices slots;
  FaultSink faults;
  int page_count;
  int token_count;
};

inline constexpr int kSlotsThreads = 128;
inline constexpr int kSlotsOwnColumns = 4;
inline constexpr int kSlotsBlockColumns = kSlotsThreads * kSlotsOwnColumns;

struct SlotsParams {
  Matrix indices;
  Matrix slots;
  Matrix block_table;
  u64 cu_seqlens_q;
  Audit audit;
  int sequence_count;
  int token_count;
  int table_columns;
  int columns;
  int row_blocks;
  int reserved;
};

}  // namespace kg::dsa
