#include "tools/reference/visibility.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support/error.h"
#include "tools/reference/random.h"

namespace kernelgen::harness {
namespace {

constexpr std::int64_t kTreeBits = 64;
// A mask is evaluated about this often at most. Past that, its pairs are estimated from rows spread over each sequence.
constexpr double kMostEvaluations = 1 << 23;

HostTensor sample_runs(Random& random, std::int64_t size, std::int64_t longest_sequence) {
  HostTensor runs(DType::kInt32, {size});
  for (std::int64_t index = 0, end = 0; index < size; ++index) {
    if (index == end) end = std::min(end + 1 + random.integer(longest_sequence / 8, longest_sequence / 3), size);
    runs.set(index, end);
  }
  return runs;
}

HostTensor sample_floats(Random& random, std::int64_t size) {
  HostTensor values(DType::kFp32, {size});
  random.fill(values, 0, size);
  return values;
}

// Each token sees itself, and all that one of the few tokens before it sees.
void append_tree(std::vector<std::uint64_t>& rows, Random& random, std::int64_t tokens) {
  if (tokens > kTreeBits) refuse("shape: q is {}, but a tree_mask covers {} new tokens at most", tokens, kTreeBits);
  for (std::int64_t token = 0; token < tokens; ++token) {
    const std::uint64_t ancestors = token == 0 ? 0 : rows.end()[-random.integer(1, std::min<std::int64_t>(token, 4))];
    rows.push_back(ancestors | std::uint64_t{1} << token);
  }
}

HostTensor sample_trees(Random& random, const Workload& workload) {
  std::vector<std::uint64_t> rows;
  for (const Sequence& sequence : workload.sequences) append_tree(rows, random, sequence.q_len);
  HostTensor trees(DType::kInt64, {std::ssize(rows) + workload.padding_rows});
  trees.poison();
  std::ranges::copy(std::as_bytes(std::span(rows)), trees.data());
  return trees;
}

Visible in_bands(const AttentionSpec& spec, const Workload& workload) {
  Visible visible;
  for (const Sequence& sequence : workload.sequences) {
    for (std::int64_t query = 0; query < sequence.q_len; ++query) {
      visible.pairs += band_of(spec, sequence, query).size() * spec.num_heads;
    }
    if (sequence.q_len > 0) visible.keys += sequence.kv_len - band_of(spec, sequence, 0).first;
  }
  return visible;
}

class FilteredCount {
 public:
  FilteredCount(const AttentionSpec& spec, const Workload& workload)
      : spec_(spec),
        workload_(workload),
        samples_(sample_inputs(spec, workload)),
        filter_(spec, samples_),
        distinct_heads_(spec.mask && spec.mask->reads(expression::Variable::kHead) ? spec.num_heads : 1),
        fraction_(kMostEvaluations * spec.num_heads / distinct_heads_ / (in_bands(spec, workload).pairs + 1.0)) {}

  Visible count() && {
    Visible visible;
    for (const Sequence& sequence : workload_.sequences) {
      if (sequence.q_len > 0) add_sequence(sequence, visible);
      first_row_ += sequence.q_len;
      ++seq_;
    }
    return visible;
  }

 private:
  // A random row of each stretch, since evenly spaced ones could fall in step with a periodic mask.
  void add_sequence(const Sequence& sequence, Visible& visible) {
    const std::int64_t rows = sequence.q_len * distinct_heads_;
    const auto stretch = static_cast<std::int64_t>(std::ceil(1 / fraction_));
    std::vector<bool> seen(sequence.kv_len);
    std::int64_t pairs = 0;
    for (std::int64_t first = 0; first < rows; first += stretch) {
      const std::int64_t size = std::min(stretch, rows - first);
      pairs += size * in_row(sequence, first + random_.integer(0, size - 1), seen);
    }
    visible.pairs += pairs * (spec_.num_heads / distinct_heads_);
    visible.keys += std::count(seen.begin(), seen.end(), true);
  }

  std::int64_t in_row(const Sequence& sequence, std::int64_t row, std::vector<bool>& seen) const {
    const std::int64_t query = row / distinct_heads_;
    const KeyRange band = band_of(spec_, sequence, query);
    Position position = position_of(sequence, seq_, query, static_cast<int>(row % distinct_heads_));
    std::int64_t keys = 0;
    for (position.kv_pos = static_cast<std::int32_t>(band.first); position.kv_pos < band.end; ++position.kv_pos) {
      if (!filter_.allows(first_row_ + query, position)) continue;
      seen[position.kv_pos] = true;
      ++keys;
    }
    return keys;
  }

  const AttentionSpec& spec_;
  const Workload& workload_;
  TensorSet samples_;
  KeyFilter filter_;
  int distinct_heads_;
  double fraction_;  // of the rows that there is time for
  Random random_{0};
  std::int64_t seq_ = 0;
  std::int64_t first_row_ = 0;
};

}  // namespace

TensorSet sample_inputs(const AttentionSpec& spec, const Workload& workload) {
  Random random(0);
  const std::int64_t longest = workload.longest(&Sequence::kv_len);
  const OperatorSpec op = spec;  // which holds the labels
  const FreeSizes sizes = free_sizes(op, workload);
  TensorSet tensors;
  for (const expression::Input& input : spec.inputs()) {
    const std::int64_t size = sizes.at(input.length_label);
    const bool is_integer = input.dtype == DType::kInt32;
    tensors.emplace(input.name, is_integer ? sample_runs(random, size, longest) : sample_floats(random, size));
  }
  if (spec.tree_mask) tensors.emplace("tree_mask", sample_trees(random, workload));
  return tensors;
}

std::vector<InputWords> input_words(const AttentionSpec& spec, const TensorSet& tensors) {
  std::vector<InputWords> words;
  for (const expression::Input& input : spec.inputs()) {
    const HostTensor& tensor = tensors.at(input.name);
    words.emplace_back(reinterpret_cast<const std::uint32_t*>(tensor.data()), tensor.element_count());
  }
  return words;
}

KeyRange band_of(const AttentionSpec& spec, const Sequence& sequence, std::int64_t query) {
  const std::int64_t position = sequence.kv_len - sequence.q_len + query;
  const std::int64_t window = spec.sliding_window ? *spec.sliding_window : sequence.kv_len + sequence.q_len;
  const auto held = [&](std::int64_t key) { return std::clamp<std::int64_t>(key, 0, sequence.kv_len); };
  const std::int64_t lowest = spec.tree_mask ? sequence.kv_len - sequence.q_len : position;
  const std::int64_t highest = spec.tree_mask ? sequence.kv_len - 1 : position;
  return {held(lowest - window + 1), held(spec.causal ? position + 1 : highest + window)};
}

KeyFilter::KeyFilter(const AttentionSpec& spec, const TensorSet& tensors) : window_(spec.sliding_window) {
  if (spec.mask) mask_.emplace(*spec.mask, input_words(spec, tensors));
  if (!spec.tree_mask) return;
  // Copied as bytes, since a double would lose bits.
  const HostTensor& trees = tensors.at("tree_mask");
  trees_.resize(trees.element_count());
  std::copy_n(trees.data(), trees.byte_count(), reinterpret_cast<std::byte*>(trees_.data()));
}

bool KeyFilter::allows(std::int64_t row, const Position& position) const {
  const std::int64_t new_token = position.kv_pos - (position.kv_len - position.q_len);
  if (!trees_.empty() && new_token >= 0 && (trees_[row] >> new_token & 1) == 0) return false;
  if (window_ && distance(row, position) >= *window_) return false;
  return !mask_ || mask_->holds(position);
}

std::int64_t KeyFilter::distance(std::int64_t row, const Position& position) const {
  const std::int64_t root = position.kv_len - position.q_len;
  const auto by_depth = [&](std::int64_t plain) {
    if (trees_.empty() || plain < root) return plain;
    return root + std::popcount(trees_[row + plain - position.q_pos] << (kTreeBits - position.q_len)) - 1;
  };
  return std::abs(by_depth(position.q_pos) - by_depth(position.kv_pos));
}

Visible count_visible(const AttentionSpec& spec, const Workload& workload) {
  return spec.mask || spec.tree_mask ? FilteredCount(spec, workload).count() : in_bands(spec, workload);
}

Position position_of(const Sequence& sequence, std::int64_t seq, std::int64_t query, int head) {
  return {.q_pos = static_cast<std::int32_t>(sequence.kv_len - sequence.q_len + query),
          .q_len = static_cast<std::int32_t>(sequence.q_len),
          .kv_len = static_cast<std::int32_t>(sequence.kv_len),
          .head = head,
          .seq = static_cast<std::int32_t>(seq)};
}

}  // namespace kernelgen::harness
