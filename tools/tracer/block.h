// Runs one block's machine code, and records what each warp did.
#pragma once

#include "tools/tracer/memory.h"

namespace kernelgen::tracer {

struct TensorMap {
  U32 offset;  // in the constant bank
  U64 address;
  std::vector<U64> byte_strides;
  U32 box_bytes;
};

struct Launch {
  Code code;
  std::array<U32, 3> grid;
  int warps;
  int resident_blocks;  // that fit an SM
  U64 l1_bytes;         // for each of them
  std::vector<TensorMap> maps;

  U64 blocks() const { return U64{grid[0]} * grid[1] * grid[2]; }
};

// An *event* is a phase of an mbarrier, a round of a barrier, or the end of a group of wgmmas. It happens when it has
// had all its signals.
struct Step {
  U32 instruction;
  U32 event = 0;  // that it signals or waits for; of a load or a prefetch, the number of its fetch
  Footprint footprint{};
  U8 tensor = 0;
  bool is_skipped = false;   // by its guard
  bool is_repeated = false;  // for a further event of the instruction before
};

// Sums over a block, or a launch.
struct Work {
  double instructions = 0;
  double flops = 0;
  double fp8_flops = 0;            // of those
  double busy_blocks = 0;          // that multiply or store
  std::vector<double> read_bytes;  // past L1, for each tensor
  std::vector<double> written_bytes;

  void add(const Work& other, double times);
};

struct Trace {
  std::vector<std::vector<Step>> warps;
  std::vector<U32> signals{0};  // of each event; they are numbered from 1
  U32 fetches = 1;
  Work work;
  // It read what an untraced block may have written, and then did nothing.
  bool is_blind = false;
};

Trace trace_block(const Launch& launch, U64 block, GlobalMemory& memory);
bool ends_within(double instructions, const Launch& launch, U64 block, GlobalMemory& memory);

}  // namespace kernelgen::tracer
