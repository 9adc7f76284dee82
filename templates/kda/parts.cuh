// How a long sequence is cut into parts that run side by side, as in fla's context parallelism. The host includes this
// file too.
//
// The state after any run of tokens is M S + B, where S is the state before it. The *transition matrix* M and the state
// B that the run leaves from zeros are its *summary*. So a call that splits a sequence has three launches:
//
//   kda_summarise   finds the summaries of all parts but the last, side by side
//   kda_join        chains them, which gives each part's start state
//   kda_fused       runs every part from its start state, beside the sequences that are whole
#pragma once

#include "kda/params.cuh"

namespace kg::kda {

// The parts of one sequence.
struct Parts {
  int count;
  int tokens;  // of each but the last; whole chunks

  // Cuts a sequence into at most as many parts as it has seats, if that pays. `even_share` is the tokens that each seat
  // has to run anyway.
  static constexpr Parts of(int length, int seats, int even_share, SplitCosts costs) {
    const int most = smaller(seats, length / larger(costs.fixed / 4, kChunkTokens));
    if (most < 2) return {1, length};
    const int tokens = ceil_div(ceil_div(length, kChunkTokens), most) * kChunkTokens;
    const i64 eighths =
        i64{larger(tokens, even_share)} * costs.run_eighths + i64{tokens - tokens / most} * costs.summary_eighths;
    return costs.fixed + eighths / 8 < length ? Parts{ceil_div(length, tokens), tokens} : Parts{1, length};
  }

  // The last part needs no summary, which would leave its seat idle. So where it pays, every other part has two
  // *segments*, whose lengths pair up to the same sum for each seat. These are the tokens of the second.
  constexpr int second_segment(int part, SplitCosts costs) const {
    const int step = tokens / count / kChunkTokens * kChunkTokens;
    return step > costs.fixed / 2 ? (part + 1) * step : 0;
  }

  constexpr Span segment(int part, int index, SplitCosts costs) const {
    const int end = (part + 1) * tokens;
    const int middle = end - second_segment(part, costs);
    return index == 0 ? Span{end - tokens, middle} : Span{middle, end};
  }
};

// The segments that kda_summarise may have for each value head.
constexpr int summary_entries(int seats) { return 2 * seats - 2; }

// The workspace has this for each seat and value head: two segments' summaries, then the part's start state.
struct PartLayout {
  int head_dim;
  int value_dim;

  // Summaries lie as tiles of 16 x 16 values, row by row, and a tile as its warp's registers hold it. A tile of M is
  // two bf16 terms, and one of B is fp32.
  static constexpr int kTileBytes = 16 * 16 * 4;

  constexpr int row_tiles() const { return (head_dim + value_dim) / 16; }
  constexpr int summary_bytes() const { return head_dim / 16 * row_tiles() * kTileBytes; }
  constexpr int start_state() const { return 2 * summary_bytes(); }
  constexpr int bytes() const { return start_state() + 4 * head_dim * value_dim; }
};

// A transition matrix has to fit a block's registers beside a state.
inline constexpr int kLargestSplitHeadDim = 128;

}  // namespace kg::kda
