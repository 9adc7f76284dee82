// The last launch of the spread plan, for specs with an output norm: that needs whole rows, which no scan block had.
#pragma once

#include "kda/output.cuh"

namespace kg::kda {

template <class Config>
void finish(const Params& params) {
  const auto round = RoundOfBlock<Config>::find(params);
  if (!round.exists()) return;
  HeadWeights<Config>::of_block().template load_norm_weight<kChunkThreads>(params);
  __syncthreads();
  // A pass may cover more tokens than a round has, and those are another block's.
  Sequence<Config> up_to_end = round.sequence;
  up_to_end.length = smaller(round.first + Config::kRound.tokens(), round.sequence.length);
  normalise_in_place(params, up_to_end, round.value_head, {round.first, up_to_end.length});
}

}  // namespace kg::kda
