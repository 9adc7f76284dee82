// The audit of an attention or MLA batch. It must accept all that specs/ops/attention.cpp and
// specs/ops/mla.cpp do.
#pragma once

#include "attention/batch.cuh"
#include "common/audit.cuh"

namespace kg::attention {

template <class Config>
bool csr_length_is_right(const Params& params, Auditor& auditor, int sequence) {
  const Span pages = auditor.checked_span(Rule::kCsrOffset, params.kv_extents, sequence, params.table_entries);
  const int last = read_index(params.last_page_lengths, sequence);
  if (pages.empty() || !auditor.require(Rule::kLastPageLength, {sequence}, last, 1, Config::kPageSize)) return false;
  const int most_pages = smaller((params.key_capacity - last) / Config::kPageSize + 1, pages.size());
  return auditor.require(Rule::kCsrLength, {sequence + 1}, pages.end, 0, pages.begin + most_pages);
}

// Checks a sequence's offsets and lengths. Tells whether they are right and its queries may have keys to read.
template <class Config>
bool check_sequence(const Params& params, Auditor& auditor, int sequence) {
  const Span tokens = auditor.checked_span(Rule::kQueryOffset, params.cu_seqlens_q, sequence, params.token_count);
  if (tokens.empty()) return false;
  if constexpr (Config::kBand.tree) {
    auditor.require(Rule::kTreeTokens, {sequence + 1}, tokens.end, 0, tokens.begin + kMostTreeTokens);
  }
  if constexpr (Config::kPageSize == 0) {
    return !auditor.checked_span(Rule::kKeyOffset, params.kv_extents, sequence, params.key_capacity).empty();
  } else if constexpr (Config::kCsr) {
    return csr_length_is_right<Config>(params, auditor, sequence);
  } else {
    const int length = read_index(params.kv_extents, sequence);
    return auditor.require(Rule::kSequenceLength, {sequence}, length, 0, params.key_capacity) && length != 0;
  }
}

template <class Config>
void check_page_table(const Params& params, Auditor& auditor) {
  const auto needs_of = [&](int index) {
    const auto sequence = Sequence<Config>::read(params, index);
    if (!check_sequence<Config>(params, auditor, index)) return Needs{};
    const int first_key = sequence.keys_in_band({0, sequence.row_count()}).begin;
    return Needs::of_table({sequence.start + first_key / Config::kPageSize,
                            sequence.start + (sequence.kv_len - 1) / Config::kPageSize + 1});
  };
  auditor.for_each_segment(params.sequence_count, needs_of, [&](int sequence, const Needs& needs, int segment) {
    const Span entries = needs.table_segment(segment);
    if constexpr (Config::kCsr) {
      auditor.for_each_entry(params.block_table, entries, [&](int entry, int page) {
        auditor.require(Rule::kCsrPage, {entry}, page, 0, params.page_count - 1);
      });
    } else {
      auditor.check_pages(params.block_table + sequence * params.block_table_stride, sequence, entries,
                          params.page_count);
    }
  });
}

template <class Config>
void zero_padding(const Params& params, const Auditor& auditor) {
  constexpr int kHeads = Config::kKvHeads * Config::kGroupSize;
  const Audit& audit = params.audit;
  if (audit.zeroes_output == 0 && audit.zeroes_lse == 0) return;
  auditor.for_each_padding_row(params.cu_seqlens_q, params.sequence_count, params.token_count, [&](int token) {
    if (audit.zeroes_output != 0) zero_token<Vec16, Config::kValueDim / 8>(params.out, token, kHeads);
    if (audit.zeroes_lse != 0) zero_token<float, 1>(params.lse, token, kHeads);
  });
}

template <class Config>
void audit(const Params& params, Auditor auditor) {
  if constexpr (Config::kPageSize == 0) {
    auditor.for_each_sequence(params.sequence_count,
                              [&](int index) { check_sequence<Config>(params, auditor, index); });
  } else {
    check_page_table<Config>(params, auditor);
  }
  zero_padding<Config>(params, auditor);
  auditor.report(params.audit.faults);
}

// Does this block's share of the audit, and tells whether that is all its work.
template <class Config>
bool audit_in_last_blocks(const Params& params) {
  if (!Auditor::has_this_block(params.audit)) return false;
  audit<Config>(params, Auditor::in_last_blocks(params.audit));
  return true;
}

}  // namespace kg::attention
