#pragma once

#include <string>
#include <string_view>

#include "codegen/registry.h"
#include "templates/mla/params.cuh"

namespace kernelgen {

inline constexpr int kMlaWarpRows = 16;

// A config of one architecture's main loop. It has one block on an SM: more would each read the queries and leave a
// partial.
struct MlaLoop {
  std::string_view architecture;  // its file in templates/mla/, and its namespace
  kg::attention::Tiling tiling;
  int threads;
  int shared_bytes;
  std::string tiles;
  int box_keys = 0;  // that one TMA copy takes, or 0 if it has none
};

// The loop on sm_80. Newer targets use it too, for tiles of few rows.
MlaLoop mla_sm80_loop(const MlaSpec& spec, const Target& target, bool is_narrow);

// The kernels and the planner around this loop.
ImplementationPtr mla_with(const MlaSpec& spec, const Target& target, const MlaLoop& loop);

}  // namespace kernelgen
