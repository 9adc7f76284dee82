// How a kernel tells the host of wrong metadata. The host includes this file too.
#pragma once

#include "common/integers.cuh"

namespace kg {

// What an entry of the metadata was checked for. runtime/launch/fault_log.cpp has the words for each.
enum class Rule : int {
  kNone,
  kQueryOffset,
  kTokenOffset,
  kKeyOffset,
  kTreeTokens,
  kSequenceLength,
  kPage,
  kCsrOffset,
  kCsrLength,
  kCsrPage,
  kLastPageLength,
  kListedPosition,
  kPageOfInt32Slot,
  kSlot,
  kRopePosition,
  kSourcePage,
  kTargetPage,
  kPackedPage,
  kPackedRows,
  kPackTask,
  kStateSlot,
  kAcceptedTokens,
  kDraftTokens,
  kWriteSlot,
  kCheckpointSlot,
};

// A tensor of one dimension has no column.
inline constexpr int kNoColumn = -1;

struct Entry {
  int row;
  int column = kNoColumn;
};

struct OperatorName {
  u64 characters[2];  // zeros follow them
};

// It lies in pinned host memory, and holds one fault until the host has reported it. The three counters only grow, and
// each has one side that writes it, since a GPU's atomics are not atomic to the host.
struct FaultRecord {
  alignas(64) u32 claimed;  // by the one thread that may fill in the rest
  u32 recorded;             // once it has
  Entry entry;
  OperatorName op;
  i64 value;
  i64 bound;  // that the value passes
  Rule rule;
  alignas(64) u32 reported;  // by the host
};

// A kernel's part of its argument.
struct FaultSink {
  u64 record;
  OperatorName op;
};

// Work that one launch of a call does beside its own: it checks the batch's metadata, and zeroes padding rows if asked.
struct Audit {
  FaultSink faults;
  int blocks;  // at the end of the grid; 0 in the call's other launches
  u16 zeroes_output;
  u16 zeroes_lse;
};

// The entries of a page table, or of a row of `indices`, that a warp of the audit checks at a time.
inline constexpr int kAuditSegment = 8 * kWarpSize;

}  // namespace kg
