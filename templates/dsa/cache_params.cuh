// The arguments of dsa_append, dsa_gather and dsa_slots. Shared with the host's planner.
#pragma once

#include "kv/params.cuh"

namespace kg::dsa {

// A quad of lanes takes a token. Small blocks spread a few thousand tokens over every SM.
inline constexpr int kAppendThreads = 64;
inline constexpr int kAppendBlockTokens = kAppendThreads / 4;

inline constexpr int kGatherThreads = 128;
inline constexpr int kGatherTokenLanes = 8;
inline constexpr int kGatherOwnTokens = 2;
inline constexpr int kGatherBlockTokens = kGatherThreads / kGatherTokenLanes * kGatherOwnTokens;

struct CacheParams {
  Matrix vectors;  // k, or codes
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
