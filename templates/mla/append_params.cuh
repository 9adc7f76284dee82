// The argument of mla_append. Shared with the host's planner.
#pragma once

#include "kv/params.cuh"

namespace kg::mla {

// A warp takes a token.
inline constexpr int kAppendBlockTokens = 4;

struct AppendParams {
  Matrix kv;
  PagedTensor cache;
  kv::Indices slots;
  FaultSink faults;
  int page_count;
  int token_count;
};

}  // namespace kg::mla
