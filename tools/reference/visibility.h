#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "specs/ops/attention.h"
#include "specs/workload.h"
#include "tools/reference/evaluate.h"
#include "tools/reference/host_tensor.h"

// Which keys an attention spec lets a query see.
namespace kernelgen::harness {

// Values for the spec's `inputs` and its `tree_mask`, which depend on the workload alone. An input is long enough for
// any position, sequence or head as its index. An fp32 one is bell-shaped. An int32 one cuts the positions into a few
// runs and gives each the end of its run, which serves both as a document's number and as a prefix's length.
TensorSet sample_inputs(const AttentionSpec& spec, const Workload& workload);

// The spec's `inputs` among `tensors`, as an Evaluator takes them.
std::vector<InputWords> input_words(const AttentionSpec& spec, const TensorSet& tensors);

struct KeyRange {
  std::int64_t first;
  std::int64_t end;

  std::int64_t size() const { return end - first; }
};

// The keys that `causal` and `sliding_window` leave to a sequence's query. In a tree, wherever it stands in it.
KeyRange band_of(const AttentionSpec& spec, const Sequence& sequence, std::int64_t query);

// The rules that hide keys inside the band: `tree_mask`, the window in a tree, and `mask`.
class KeyFilter {
 public:
  // The tensors must outlive it.
  KeyFilter(const AttentionSpec& spec, const TensorSet& tensors);

  // `row` is the query's place among all the call's tokens.
  bool allows(std::int64_t row, const Position& position) const;
  // From the query to the key, for the window and ALiBi. A tree's tokens stand at their depths.
  std::int64_t distance(std::int64_t row, const Position& position) const;

 private:
  std::optional<int> window_;
  std::vector<std::uint64_t> trees_;  // empty without a tree mask
  std::optional<Evaluator> mask_;
};

struct Visible {
  std::int64_t pairs = 0;  // of a query and a key, over all heads
  std::int64_t keys = 0;   // that some row sees
};

// Under a mask, those of a large workload are estimated.
Visible count_visible(const AttentionSpec& spec, const Workload& workload);

// Of a sequence's query, with the first key.
Position position_of(const Sequence& sequence, std::int64_t seq, std::int64_t query, int head);

}  // namespace kernelgen::harness
