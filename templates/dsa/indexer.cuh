// The lightning indexer of DeepSeek Sparse Attention (DeepSeek-V3.2, 2025). For token t it selects the topk positions s
// with the highest
//   score[t, s] = sum over heads h of weight[t, h] * relu(q[t, h] . k[s]).
#pragma once

#include "common/memory.cuh"
#include "dsa/params.cuh"

namespace kg::dsa {

// A sequence's metadata, clamped to its tensors so that no value can make a kernel stray.
struct Sequence {
  int index;
  Span tokens;
  int kv_len;

  static Sequence read(const Params& params, int index) {
    return {index, read_span(params.cu_seqlens_q, index, params.token_count),
            read_offset(params.seq_lens, index, params.key_capacity)};
  }

  // How many positions a token may select from.
  int visible_to(int token) const { return larger(kv_len - (tokens.end - 1 - token), 0); }
};

}  // namespace kg::dsa
