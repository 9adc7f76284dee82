// Combines the partials of MLA's split-KV kernels. Its last blocks audit the batch.
#pragma once

#include "attention/combine.cuh"
#include "mla/latent.cuh"

namespace kg::mla {

// A PartialVector from each quarter of a row. A partial has up to 128 KiB, and in a large batch a tile has just two. So
// a thread keeps more of each in flight, and works out the row's factors once for all four.
template <class Config>
struct WideVector {
  using Narrow = attention::PartialVector<Config>;
  static constexpr int kQuarters = 4;
  static constexpr int kQuarterColumns = Config::kValueDim / kQuarters;
  static constexpr int kPerRow = Narrow::kPerRow / kQuarters;
  static constexpr int kInFlight = 3;

  attention::RowStatistics<Config> statistics;
  Float4 values[kQuarters]{};

  static WideVector read(const attention::Partials& partials, i64 partial_row, int column) {
    const auto statistics = attention::RowStatistics<Config>::read(partials.statistics_of(partial_row));
    return from_quarters([&](int at) {
      return Narrow{statistics, Narrow::read_values(partials, partial_row, column + at * kQuarterColumns)};
    });
  }

  WideVector of_partner(int lane_difference) const {
    return from_quarters([&](int at) { return quarter(at).of_partner(lane_difference); });
  }

  void merge(const WideVector& other) {
    const WideVector others[]{other};
    merge_all(others);
  }

  template <int kCount>
  void merge_all(const WideVector (&others)[kCount]) {
    *this = from_quarters([&](int at) {
      Narrow total = quarter(at);
      Narrow terms[kCount];
#pragma unroll
      for (int index = 0; index < kCount; ++index) terms[index] = others[index].quarter(at);
      total.merge_all(terms);
      return total;
    });
  }

  void write(const attention::Params& params, int first_token, int kv_head, int row, int column) const {
#pragma unroll
    for (int at = 0; at < kQuarters; ++at)
      quarter(at).write(params, first_token, kv_head, row, column + at * kQuarterColumns);
  }

  Narrow quarter(int at) const { return {statistics, values[at]}; }

  // All quarters give the same statistics, which the compiler computes once.
  template <class Make>
  static WideVector from_quarters(Make make) {
    WideVector wide;
#pragma unroll
    for (int at = 0; at < kQuarters; ++at) {
      const Narrow narrow = make(at);
      wide.statistics = narrow.statistics;
      wide.values[at] = narrow.values;
    }
    return wide;
  }
};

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
  attention::combine_partials<Attention, WideVector<Attention>>(params);
}

}  // namespace kg::mla
