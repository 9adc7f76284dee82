// Combines the partials of MLA's split-KV kernels. Its last blocks audit the batch.
#pragma once

#include "attention/combine.cuh"
#include "mla/latent.cuh"

namespace kg::mla {

// Only the pages of listed positions are needed. A sequence with no keys is padding, whatever its rows list.
template <class Config>
void audit_listed(const Params& params, Auditor auditor) {
  constexpr int kRowSegments = ceil_div(Config::kListedKeys, kAuditSegment);
  const auto needs_of = [&](int sequence) {
    const Span tokens = attention::read_tokens(params, sequence);
    if (!attention::check_sequence<Config>(params, auditor, sequence)) return Needs{};
    return Needs{tokens, static_cast<int>(smaller<i64>(i64{tokens.size()} * kRowSegments, 1 << 30))};
  };
  auditor.for_each_segment(params.sequence_count, needs_of, [&](int index, const Needs& needs, int segment) {
    const auto sequence = attention::Sequence<Config>::read(params, index);
    const int row = needs.range.begin + segment / kRowSegments;
    const Span columns{segment % kRowSegments * kAuditSegment, Config::kListedKeys};
    auditor.for_each_entry(params.indices.row(row), columns, [&](int column, int position) {
      const int entry = clamped(position, 0, sequence.kv_len - 1) / Config::kPageSize;
      const int page = read_index(sequence.page_table(params), entry);
      auditor.require(Rule::kListedPosition, {row, column}, larger(position, 0), 0, sequence.kv_len - 1);
      if (position >= 0) auditor.require(Rule::kPage, {index, entry}, page, 0, params.page_count - 1);
    });
  });
  attention::zero_padding<Config>(params, auditor);
  auditor.report(params.audit.faults);
}

template <CombineConfig Config>
void combine(const Params& params) {
  using Attention = AsAttention<Config>;
  if constexpr (Config::kListedKeys == 0) {
    if (attention::audit_in_last_blocks<Attention>(params)) return;
  } else if (Auditor::has_this_block(params.audit)) {
    return audit_listed<Attention>(params, Auditor::in_last_blocks(params.audit));
  }
  // A partial has up to 128 KiB, and in a large batch a tile has just two.
  attention::combine_partials<Attention, /*kVectors=*/4, /*kPartials=*/2>(params);
}

}  // namespace kg::mla
