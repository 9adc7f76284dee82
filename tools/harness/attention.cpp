#include "tools/harness/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "tools/harness/batch_inputs.h"

namespace kernelgen::harness {
namespace {

// Logits spread this widely favour a few keys, so a kernel that mixes keys up is caught.
constexpr double kQueryDeviation = 2;

struct KeyRange {
  std::int64_t first;
  std::int64_t end;

  std::int64_t size() const { return end - first; }
};

KeyRange visible_keys(const AttentionSpec& spec, const Sequence& sequence, std::int64_t query) {
  const std::int64_t position = sequence.kv_len - sequence.q_len + query;
  const std::int64_t window = spec.sliding_window ? *spec.sliding_window : sequence.kv_len + sequence.q_len;
  const auto held = [&](std::int64_t key) { return std::clamp<std::int64_t>(key, 0, sequence.kv_len); };
  return {held(position - window + 1), held(position + (spec.causal ? 1 : window))};
}

// Equally long vectors in float64.
class Vectors {
 public:
  // Takes one head's vector from each of the tokens, which count through all dimensions before the heads.
  // A negative token is skipped.
  Vectors(const HostTensor& source, std::span<const std::int64_t> tokens, std::int64_t head, double scale = 1)
      : width_(source.sizes().back()), values_(tokens.size() * width_) {
    const std::int64_t heads = source.sizes().end()[-2];
    for (std::size_t index = 0; index < tokens.size(); ++index) {
      if (tokens[index] < 0) continue;
      source.read((tokens[index] * heads + head) * width_, std::span(values_).subspan(index * width_, width_));
    }
    for (double& value : values_) value *= scale;
  }

  std::span<const double> operator[](std::size_t index) const { return {values_.data() + index * width_, width_}; }

 private:
  std::size_t width_;
  std::vector<double> values_;
};

// Adds the softmax-weighted values to `output`, and returns the log-sum-exp.
double mix_values(std::span<const double> logits, const Vectors& values, std::int64_t first_key,
                  std::span<double> output) {
  if (logits.empty()) return -std::numeric_limits<double>::infinity();
  const double peak = std::ranges::max(logits);
  double total = 0;
  for (std::size_t key = 0; key < logits.size(); ++key) {
    const double weight = std::exp(logits[key] - peak);
    const std::span<const double> value = values[first_key + key];
    for (std::size_t channel = 0; channel < output.size(); ++channel) output[channel] += weight * value[channel];
    total += weight;
  }
  for (double& channel : output) channel /= total;
  return peak + std::log(total);
}

std::vector<std::int64_t> rows_of(const HostTensor& offsets, std::int64_t sequence) {
  std::vector<std::int64_t> rows(offsets.get_integer(sequence + 1) - offsets.get_integer(sequence));
  std::iota(rows.begin(), rows.end(), offsets.get_integer(sequence));
  return rows;
}

class Reference {
 public:
  Reference(const AttentionSpec& spec, const TensorSet& inputs)
      : spec_(spec),
        inputs_(inputs),
        offsets_(inputs.at("cu_seqlens_q")),
        out_(zeros("out", {spec.num_heads, spec.v_head_dim}, ErrorMeasure::kRelativeRms, rms_tolerance(spec.dtype))),
        lse_(zeros("lse", {spec.num_heads}, ErrorMeasure::kLogarithm, kLogarithmTolerance)) {}

  std::vector<ExpectedTensor> compute() && {
    for (std::int64_t sequence = 0; sequence + 1 < offsets_.size(0); ++sequence) attend_sequence(sequence);
    std::vector<ExpectedTensor> outputs;
    outputs.push_back(std::move(out_));
    outputs.push_back(std::move(lse_));
    return outputs;
  }

 private:
  ExpectedTensor zeros(const char* name, Sizes sizes, ErrorMeasure measure, double tolerance) const {
    const std::int64_t first = offsets_.get_integer(0);
    const std::int64_t end = offsets_.get_integer(offsets_.size(0) - 1);
    const std::int64_t count = std::accumulate(sizes.begin(), sizes.end(), end - first, std::multiplies());
    sizes.insert(sizes.begin(), inputs_.at("q").size(0));
    return {name, sizes, measure, tolerance, first, end, std::vector<double>(count)};
  }

  // The row, or the cache slot, of each of a sequence's keys; -1 for a slot that none of its queries sees.
  std::vector<std::int64_t> key_tokens(std::int64_t sequence, std::int64_t q_len) const {
    if (!spec_.page_size) return rows_of(inputs_.at("cu_seqlens_k"), sequence);
    const HostTensor& table = inputs_.at("block_table");
    std::vector<std::int64_t> slots(inputs_.at("seq_lens").get_integer(sequence), -1);
    for (std::int64_t position = visible_keys(spec_, {q_len, std::ssize(slots)}, 0).first; position < std::ssize(slots);
         ++position) {
      const std::int64_t page = table.get_integer(sequence * table.size(1) + position / *spec_.page_size);
      slots[position] = page * *spec_.page_size + position % *spec_.page_size;
    }
    return slots;
  }

  void attend_sequence(std::int64_t sequence) {
    const std::vector<std::int64_t> rows = rows_of(offsets_, sequence);
    if (rows.empty()) return;
    const std::vector<std::int64_t> tokens = key_tokens(sequence, std::ssize(rows));
    for (int kv_head = 0; kv_head < spec_.num_kv_heads; ++kv_head) {
      const Vectors keys(inputs_.at(std::string(spec_.keys_name())), tokens, kv_head,
                         cache_scale(inputs_, "k", kv_head));
      const Vectors values(inputs_.at(std::string(spec_.values_name())), tokens, kv_head,
                           cache_scale(inputs_, "v", kv_head));
      for (int member = 0; member < spec_.group_size(); ++member) {
        attend_head(rows, kv_head * spec_.group_size() + member, keys, values, std::ssize(tokens));
      }
    }
  }

  void attend_head(std::span<const std::int64_t> rows, int head, const Vectors& keys, const Vectors& values,
                   std::int64_t kv_len) {
    const Vectors queries(inputs_.at("q"), rows, head);
    std::vector<double> logits;
    for (std::int64_t index = 0; index < std::ssize(rows); ++index) {
      const std::span<const double> query = queries[index];
      const KeyRange visible = visible_keys(spec_, {std::ssize(rows), kv_len}, index);
      logits.resize(visible.size());
      for (std::size_t key = 0; key < logits.size(); ++key) {
        logits[key] =
            spec_.scale * std::transform_reduce(query.begin(), query.end(), keys[visible.first + key].begin(), 0.0);
      }
      const std::int64_t vector = (rows[index] - out_.first_row) * spec_.num_heads + head;
      const auto output = std::span(out_.values).subspan(vector * spec_.v_head_dim, spec_.v_head_dim);
      lse_.values[vector] = mix_values(logits, values, visible.first, output);
    }
  }

  const AttentionSpec& spec_;
  const TensorSet& inputs_;
  const HostTensor& offsets_;
  ExpectedTensor out_;
  ExpectedTensor lse_;
};

void add_paged_keys(TensorSet& inputs, const AttentionSpec& spec, const Workload& workload, Random& random) {
  const ShuffledPages pages(random, workload, *spec.page_size, spec.sliding_window);
  add_cache_scales(inputs, spec, random);
  inputs.emplace("k_cache", pages.random_cache(random, spec.kv_dtype, {spec.num_kv_heads, spec.head_dim}));
  inputs.emplace("v_cache", pages.random_cache(random, spec.kv_dtype, {spec.num_kv_heads, spec.v_head_dim}));
  inputs.emplace("block_table", pages.block_table());
  inputs.emplace("seq_lens", lengths_tensor(workload, &Sequence::kv_len));
}

void add_packed_keys(TensorSet& inputs, const AttentionSpec& spec, const Workload& workload, Random& random) {
  const std::int64_t keys = workload.total(&Sequence::kv_len);
  const std::int64_t padding = workload.padding_rows;
  inputs.emplace("k", random_rows(random, spec.dtype, keys, padding, {spec.num_kv_heads, spec.head_dim}));
  inputs.emplace("v", random_rows(random, spec.dtype, keys, padding, {spec.num_kv_heads, spec.v_head_dim}));
  inputs.emplace("cu_seqlens_k", offsets_tensor(workload, &Sequence::kv_len));
}

}  // namespace

TensorSet random_inputs(const AttentionSpec& spec, const Workload& workload, Random& random) {
  TensorSet inputs;
  inputs.emplace("q", random_rows(random, spec.dtype, workload.total(&Sequence::q_len), workload.padding_rows,
                                  {spec.num_heads, spec.head_dim}, kQueryDeviation));
  inputs.emplace("cu_seqlens_q", offsets_tensor(workload, &Sequence::q_len));
  (spec.page_size ? add_paged_keys : add_packed_keys)(inputs, spec, workload, random);
  return inputs;
}

std::vector<ExpectedTensor> reference(const AttentionSpec& spec, const TensorSet& inputs) {
  return Reference(spec, inputs).compute();
}

UsefulWork useful_work(const AttentionSpec& spec, const Workload& workload) {
  std::int64_t pairs = 0;
  std::int64_t keys = 0;
  for (const Sequence& sequence : workload.sequences) {
    for (std::int64_t query = 0; query < sequence.q_len; ++query) pairs += visible_keys(spec, sequence, query).size();
    if (sequence.q_len > 0) keys += sequence.kv_len - visible_keys(spec, sequence, 0).first;
  }
  const std::int64_t channels = spec.head_dim + spec.v_head_dim;
  const std::int64_t query_vectors = workload.total(&Sequence::q_len) * spec.num_heads;
  return {
      .flops = 2 * pairs * spec.num_heads * channels,
      .bytes = (query_vectors * bytes_of(spec.dtype) + keys * spec.num_kv_heads * bytes_of(spec.kv_dtype)) * channels +
               query_vectors * bytes_of(DType::kFp32)};
}

DefaultShapes default_shapes(const AttentionSpec& /*spec*/) {
  // A prefill, a chunk that continues another, and two decodes.
  return {.run = "q=300+q=40,kv=500+q=1,kv=1500+q=1,kv=37",
          .simulated_bench = {"q=256", "batch=4,q=1,kv=512"},
          .timed_bench = {"q=4096", "batch=32,q=1,kv=4096"}};
}

}  // namespace kernelgen::harness
