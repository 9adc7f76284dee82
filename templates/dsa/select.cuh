// Writes each token's best positions. A long row is cut into slices that fit shared memory. The best of each are
// candidates, which are joined in a tree: the last block of a group to finish goes on with the group's candidates, so
// no block ever waits. Candidates stay in the order of their positions, which settles ties.
#pragma once

#include "common/audit.cuh"
#include "dsa/indexer.cuh"
#include "dsa/long_select.cuh"
#include "dsa/slice.cuh"

namespace kg::dsa {

// Whether this block is the last of `members` to get here. If so, it may read all that the others wrote before.
inline bool arrives_last(u64 counter, int members) {
  __syncthreads();
  // The vote shows the compiler that the answer is uniform, which keeps the tree's state in uniform registers.
  return any_lane(__syncthreads_or(threadIdx.x == 0 && arrive_in_global(counter) == members - 1) != 0);
}

constexpr int floor_log2(u32 value) { return value == 1 ? 0 : 1 + floor_log2(value / 2); }

// A node of the tree leaves its candidates where its first slice's scores were: their scores, then their positions.
// NaN stands in for any that it lacks. None of those is selected in the end, since topk others rank before it.
template <int kTopk>
class SelectionTree {
  static constexpr u32 kCandidates = candidates_of(kTopk);
  static constexpr int kLevelBits = floor_log2(kSliceScores / kCandidates);
  static constexpr u32 kScoreBytes = sizeof(float);

 public:
  SelectionTree(const Params& params, int row, u32 visible) : params_(params), row_(row), visible_(visible) {}

  // Takes this block's slices, and each join that it is the last to arrive at.
  void select(u32 first_slice) const {
#pragma unroll 1
    for (u32 slice = first_slice; slice <= last_slice(); slice += params_.row_blocks) {
#pragma unroll 1
      for (int bits = 0;;) {
        select_in(node_above(slice, bits), last_slice() >> bits == 0);
        if (last_slice() >> bits == 0) return;
        // An only child stands for its parent.
        do bits += kLevelBits;
        while (children(slice, bits) == 1);
        if (!is_last(slice, bits)) break;
      }
    }
  }

 private:
  struct Node {
    u32 first_position;
    u32 gap;  // between the candidates' scores of one child and the next; 0 for a slice
    u32 count;

    // Where a score lies, from the first position on.
    u32 place_of(u32 index) const { return index + index / kCandidates * gap; }
  };

  u32 last_slice() const { return (visible_ - 1) / kSliceScores; }

  // The slices under a node differ only in their low `bits`.
  u32 last_under(u32 slice, int bits) const { return smaller(slice | ((1U << bits) - 1), last_slice()); }
  u32 children(u32 slice, int bits) const {
    return (last_under(slice, bits) >> (bits - kLevelBits)) % (1 << kLevelBits) + 1;
  }

  Node node_above(u32 slice, int bits) const {
    const u32 first = (slice >> bits << bits) * kSliceScores;
    if (bits == 0) return {first, 0, smaller<u32>(visible_ - first, kSliceScores)};
    return {first, (u32{kSliceScores} << (bits - kLevelBits)) - kCandidates, children(slice, bits) * kCandidates};
  }

  // A join has the counter of its second child's first slice. A block that has the row to itself needs none.
  bool is_last(u32 slice, int bits) const {
    const u32 counter = (slice >> bits << bits) + (1U << (bits - kLevelBits));
    const u64 address = params_.scratch.counters.row(row_) + counter * sizeof(int);
    if (params_.row_blocks != 1) return arrives_last(address, children(slice, bits));
    __syncthreads();
    return slice == last_under(slice, bits);
  }

  void select_in(const Node& node, bool is_root) const {
    constexpr int kOwnPlaces = ceil_div<int>(kCandidates, kSelectThreads);
    const u64 start = params_.scratch.scores.row(row_) + u64{node.first_position} * kScoreBytes;
    const u32 found = smaller<u32>(kTopk, node.count);
    const Slice slice(node.count, found, [&](u32 index) { return start + u64{node.place_of(index)} * kScoreBytes; });

    const u32 first_place = thread_index();
    __builtin_assume(first_place < kSelectThreads);
    u32 indices[kOwnPlaces];
    u32 positions[kOwnPlaces];
#pragma unroll
    for (int own = 0; own < kOwnPlaces; ++own) {
      indices[own] = slice.best(smaller(first_place + own * kSelectThreads, found - 1));
      positions[own] = node.first_position + indices[own];
    }
    if (node.gap != 0) {
#pragma unroll
      for (int own = 0; own < kOwnPlaces; ++own) {
        positions[own] = load_global<u32>(start + kCandidates * kScoreBytes, node.place_of(indices[own]));
      }
      if (!is_root) __syncthreads();  // the first child's positions are about to be overwritten
    }
    const u64 target = is_root ? params_.indices.row(params_.piece.begin + row_) : start + kCandidates * kScoreBytes;
    const auto store_all = [&](u64 address, u32 end, auto value_of) {
#pragma unroll
      for (int own = 0; own < kOwnPlaces; ++own) {
        const u32 place = first_place + own * kSelectThreads;
        if (place < end) store_global(address + first_place * kScoreBytes, own * kSelectThreads, value_of(own, place));
      }
    };
    store_all(target, kTopk, [&](int own, u32) { return positions[own]; });
    if (is_root) return;
    store_all(start, kCandidates, [&](int own, u32 place) {
      const float score = slice.score(indices[own]);
      return place < found ? score : __uint_as_float(kNanBits);
    });
  }

  const Params& params_;
  int row_;
  u32 visible_;
};

// It must accept all that DsaIndexSpec::check_metadata does.
template <class Config>
void audit(const Params& params, Auditor auditor) {
  const auto needs_of = [&](int sequence) {
    const int length = read_index(params.seq_lens, sequence);
    const bool needs_pages =
        !auditor.checked_span(Rule::kQueryOffset, params.cu_seqlens_q, sequence, params.token_count).empty() &&
        auditor.require(Rule::kSequenceLength, {sequence}, length, 0, params.key_capacity);
    return needs_pages ? Needs::of_table({0, static_cast<int>(ceil_div<u32>(length, Config::kPageSize))}) : Needs{};
  };
  auditor.for_each_segment(params.sequence_count, needs_of, [&](int sequence, const Needs& needs, int segment) {
    auditor.check_pages(params.block_table.row(sequence), sequence, needs.table_segment(segment), params.page_count);
  });
  if (params.audit.zeroes_output != 0) {
    auditor.for_each_padding_row(params.cu_seqlens_q, params.sequence_count, params.token_count,
                                 [&](int row) { zero_row(params.indices, row, Config::kTopk); });
  }
  auditor.report(params.audit.faults);
}

template <class Config>
  requires(Config::kTopk > 0 && Config::kPageSize > 0)
void select(const Params& params) {
  if (Auditor::has_this_block(params.audit)) return audit<Config>(params, Auditor::in_last_blocks(params.audit));
  const int row = warp_uniform(blockIdx.x % params.piece.size());
  const int row_block = warp_uniform(blockIdx.x / params.piece.size());
  const int token = params.piece.begin + row;
  const Sequence sequence = Sequence::read(params, last_index_where(params.sequence_count, [&](int candidate) {
                                             return read_index(params.cu_seqlens_q, candidate) <= token;
                                           }));
  if (token < sequence.tokens.begin || token >= sequence.tokens.end) return;

  const int visible = warp_uniform(sequence.visible_to(token));
  const u64 indices = params.indices.row(token);
  if (visible > Config::kTopk) {
    if constexpr (selects_in_slices(Config::kTopk)) {
      return SelectionTree<Config::kTopk>(params, row, visible).select(row_block);
    } else {
      return select_from_global(params.scratch.scores.row(row), visible, Config::kTopk, indices);
    }
  }
  if (row_block != 0) return;
  for (int place = threadIdx.x; place < Config::kTopk; place += kSelectThreads) {
    store_global<int>(indices, place, place < visible ? place : -1);
  }
}

}  // namespace kg::dsa
