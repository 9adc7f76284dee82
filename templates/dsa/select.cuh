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
  __threadfence();
  __syncthreads();
  const bool last = threadIdx.x == 0 && count_in_global(counter) == members - 1;
  __threadfence();
  return __syncthreads_or(last) != 0;
}

// A node of the tree leaves its candidates where its first slice's scores were: their scores, then their positions.
template <int kTopk>
class SelectionTree {
  // NaN fills the last vector. It is never selected, since all of the same node's candidates rank before it.
  static constexpr u32 kCandidates = round_up(kTopk, 4);
  static constexpr u32 kFanIn = kSliceScores / kCandidates;
  static constexpr int kOwnPlaces = ceil_div<int>(kCandidates, kSelectThreads);

 public:
  SelectionTree(const Params& params, int row, u32 visible)
      : params_(params), row_(row), visible_(visible), slices_(ceil_div<u32>(visible, kSliceScores)) {}

  // Takes this block's slices, and each join that it is the last to arrive at.
  void select(u32 first_slice) const {
#pragma unroll 1
    for (u32 slice = first_slice; slice < slices_; slice += params_.row_blocks) {
      Node node{slice, 0, edge(slice + 1) - edge(slice)};
      u32 span = 1;  // the slices under a node of this level
      u32 first_counter = 0;
#pragma unroll 1
      for (u32 index = slice, nodes = slices_;;) {
        select_in(node, nodes == 1);
        if (nodes == 1) return;
        const u32 group = index / kFanIn;
        const u32 members = smaller(kFanIn, nodes - group * kFanIn);
        if (!is_last(first_counter + group, index % kFanIn, members)) break;
        node = {group * kFanIn * span, span, members * kCandidates};
        span *= kFanIn;
        index = group;
        nodes = ceil_div(nodes, kFanIn);
        first_counter += nodes;
      }
    }
  }

 private:
  struct Node {
    u32 first_slice;
    u32 child_span;  // in slices; 0 for a slice itself
    u32 count;
  };

  // Slices are whole vectors, and equal within one. So each of several has room for its candidates.
  u32 first_position(u32 slice) const { return 4 * (slice * slice_fours_ + smaller(slice, longer_slices_)); }
  u32 edge(u32 slice) const { return smaller(first_position(slice), visible_); }
  u64 start_of(u32 slice) const {
    return params_.scratch.scores.row(row_) + u64{first_position(slice)} * sizeof(float);
  }

  u64 candidate_address(const Node& node, u32 index) const {
    return start_of(node.first_slice + index / kCandidates * node.child_span) + index % kCandidates * sizeof(float);
  }

  // A block that has the row to itself takes the slices in order.
  bool is_last(u32 counter, u32 member, u32 members) const {
    if (params_.row_blocks != 1)
      return arrives_last(params_.scratch.counters.row(row_) + counter * sizeof(int), members);
    __syncthreads();
    return member == members - 1;
  }

  void select_in(const Node& node, bool is_root) const {
    const bool is_slice = node.child_span == 0;
    const u64 start = start_of(node.first_slice);
    const Slice slice(
        node.count, [&](u32 four) { return is_slice ? start + four * kVecBytes : candidate_address(node, 4 * four); });
    slice.select(kTopk);

    u32 positions[kOwnPlaces];
#pragma unroll
    for (int own = 0; own < kOwnPlaces; ++own) {
      const u32 index = slice.best(smaller<u32>(own * kSelectThreads + thread_index(), kTopk - 1));
      positions[own] = is_slice ? first_position(node.first_slice) + index
                                : load_global<u32>(candidate_address(node, index), kCandidates);
    }
    if (!is_root && !is_slice) __syncthreads();  // the first child's positions are about to be overwritten
    const u64 target = is_root ? params_.indices.row(params_.piece.begin + row_) : start + kCandidates * sizeof(float);
#pragma unroll
    for (int own = 0; own < kOwnPlaces; ++own) {
      if (const u32 place = own * kSelectThreads + thread_index(); place < kTopk)
        store_global(target, place, positions[own]);
    }
    if (is_root) return;
    for_each_own<kSelectThreads, kCandidates>([&](int place) {
      store_global(start, place, place < kTopk ? slice.score(slice.best(place)) : __uint_as_float(kNanBits));
    });
  }

  const Params& params_;
  int row_;
  u32 visible_;
  u32 slices_;
  u32 slice_fours_ = ceil_div(visible_, 4U) / slices_;
  u32 longer_slices_ = ceil_div(visible_, 4U) % slices_;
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
  const int row = blockIdx.x % params.piece.size();
  const int row_block = blockIdx.x / params.piece.size();
  const int token = params.piece.begin + row;
  const Sequence sequence = Sequence::read(params, last_index_where(params.sequence_count, [&](int candidate) {
                                             return read_index(params.cu_seqlens_q, candidate) <= token;
                                           }));
  if (token < sequence.tokens.begin || token >= sequence.tokens.end) return;

  const int visible = sequence.visible_to(token);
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
