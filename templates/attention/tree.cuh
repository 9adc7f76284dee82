// A tree of drafts, as in SpecInfer (Miao et al., 2024) and Medusa (Cai et al., 2024). Each new token has a bit for
// each of its ancestors and one for itself. The window and ALiBi see it at its depth, which is where it will stand if
// its branch is accepted.
#pragma once

#include "attention/batch.cuh"

namespace kg::attention {

template <class Config>
class Tree {
 public:
  Tree(const Params& params, const Sequence<Config>& sequence) : params_(params), sequence_(sequence) {}

  // The row may lie past the last.
  u64 ancestors_of(int row) const { return bits_of(static_cast<u32>(row) / Config::kGroupSize); }

  bool allows(u64 ancestors, int kv_pos) const {
    const u32 token = static_cast<u32>(kv_pos) - root();
    return kv_pos < root() || (token < kMostTreeTokens && (ancestors >> token & 1) != 0);
  }

  int position_by_depth(int row) const { return root() + count_of(ancestors_of(row)) - 1; }

  bool reaches_into(Span keys) const { return keys.end > root(); }

  // Calls visit(thread_column, step) for this thread's columns of the keys from `first_key` on. By depth, the key
  // stands `step` after the plain position of the thread's first column. The whole warp calls this.
  template <class Scores, class Visit>
  void for_each_key(int first_key, Visit visit) const {
    static_assert(kMostTreeTokens == 2 * kWarpSize);
    const int own_counts = count_of(bits_of(lane_index())) | count_of(bits_of(kWarpSize + lane_index())) << 8;
    const u32 first_token = static_cast<u32>(first_key + Scores::column_of(0)) - root();
#pragma unroll
    for (int thread_column = 0; thread_column < Scores::kThreadColumns; ++thread_column) {
      const int step = Scores::column_step(thread_column);
      const u32 token = first_token + step;
      const int counts = from_lane(own_counts, token % kWarpSize);
      const int depth = (token < kWarpSize ? counts & 0xFF : counts >> 8) - 1;
      visit(thread_column, token < kMostTreeTokens ? depth - static_cast<int>(first_token) : step);
    }
  }

 private:
  int root() const { return sequence_.position_of(0); }

  u64 bits_of(u32 token) const {
    return read_constant<u64>(params_.tree_mask, sequence_.first_token + smaller<u32>(token, sequence_.q_len - 1));
  }

  // Bits past the sequence's new tokens name nothing.
  int count_of(u64 bits) const {
    return __popcll(bits << (kMostTreeTokens - smaller(sequence_.q_len, kMostTreeTokens)));
  }

  const Params& params_;
  const Sequence<Config>& sequence_;
};

}  // namespace kg::attention
