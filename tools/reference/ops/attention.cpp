// Attention in float64, one row at a time.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "tools/reference/formats.h"
#include "tools/reference/ops/table.h"
#include "tools/reference/visibility.h"

namespace kernelgen::harness {
namespace {

using std::int64_t;

// Logits spread this widely favour a few keys, so a kernel that mixes keys up is caught.
constexpr double kQueryDeviation = 2;
// And some sinks outweigh a row's keys, while others vanish beside them.
constexpr double kSinkDeviation = 4;
constexpr double kHidden = -std::numeric_limits<double>::infinity();

void add_csr_table(RandomInputs& inputs, const HostTensor& table, int64_t page_size) {
  std::vector<double> offsets = {0};
  std::vector<double> pages;
  std::vector<double> last_lengths;
  for (int64_t row = 0; row < table.size(0); ++row) {
    const int64_t length = inputs.workload().sequences[row].kv_len;
    for (int64_t entry = 0; entry * page_size < length; ++entry) {
      pages.push_back(table.get(row * table.size(1) + entry));
    }
    offsets.push_back(pages.size());
    last_lengths.push_back((length + page_size - 1) % page_size + 1);
  }
  inputs.add("kv_indptr", offsets);
  inputs.add("kv_indices", pages);
  inputs.add("kv_last_page_len", last_lengths);
}

void add_paged_keys(const AttentionSpec& spec, int64_t page_size, RandomInputs& inputs) {
  const ShuffledPages pages = inputs.add_paged_batch(page_size, spec.sliding_window);
  if (spec.csr_table) add_csr_table(inputs, pages.block_table, page_size);
  inputs.add_head_scales();
  for (const char* name : {"k_cache", "v_cache"}) {
    HostTensor& cache = inputs.add(name);
    for (int64_t page = 0; page < cache.size(0); ++page) {
      const auto [first, end] = pages.filled_slots[page];
      HeadCodec::fill(cache, page * page_size + first, end - first, inputs.random());
    }
  }
}

void add_inputs(const AttentionSpec& spec, RandomInputs& inputs) {
  inputs.tensors() = sample_inputs(spec, inputs.workload());
  inputs.add_rows("q", kQueryDeviation);
  if (spec.page_size) {
    add_paged_keys(spec, *spec.page_size, inputs);
  } else {
    inputs.add_offsets("cu_seqlens_q");
    inputs.add_offsets("cu_seqlens_k", &Sequence::kv_len);
    inputs.add_rows("k");
    inputs.add_rows("v");
  }
  if (spec.alibi) {
    // The usual geometric series, down to 2^-8.
    HostTensor& slopes = inputs.add("alibi_slopes");
    for (int head = 0; head < spec.num_heads; ++head) slopes.set(head, std::exp2(-8.0 * (head + 1) / spec.num_heads));
  }
  if (spec.sinks) inputs.add_random("sinks", kSinkDeviation);
}

// Equally long vectors in float64.
class Vectors {
 public:
  // Takes one head's vector from each of the tokens, which count through all dimensions before the heads.
  // A negative token is skipped.
  Vectors(const HostTensor& source, const HeadCodec& codec, std::span<const int64_t> tokens, int64_t head)
      : width_(source.sizes().back()), values_(tokens.size() * width_) {
    for (std::size_t index = 0; index < tokens.size(); ++index) {
      if (tokens[index] >= 0)
        codec.read(source, tokens[index], head, std::span(values_).subspan(index * width_, width_));
    }
  }

  std::span<const double> operator[](std::size_t index) const { return {values_.data() + index * width_, width_}; }

 private:
  std::size_t width_;
  std::vector<double> values_;
};

// O = softmax(S) V for one row. Adds it to `output`, and returns the log-sum-exp.
double mix_values(std::span<const double> logits, double sink, const Vectors& values, int64_t first_key,
                  std::span<double> output) {
  const double row_max = std::accumulate(logits.begin(), logits.end(), sink, std::ranges::max);
  if (row_max == kHidden) return kHidden;
  double total = std::exp(sink - row_max);
  for (std::size_t key = 0; key < logits.size(); ++key) {
    if (logits[key] == kHidden) continue;
    const double weight = std::exp(logits[key] - row_max);
    const std::span<const double> value = values[first_key + key];
    for (std::size_t channel = 0; channel < output.size(); ++channel) output[channel] += weight * value[channel];
    total += weight;
  }
  for (double& channel : output) channel /= total;
  return row_max + std::log(total);
}

std::vector<int64_t> rows_of(const HostTensor& offsets, int64_t sequence) {
  std::vector<int64_t> rows(offsets.get_integer(sequence + 1) - offsets.get_integer(sequence));
  std::iota(rows.begin(), rows.end(), offsets.get_integer(sequence));
  return rows;
}

// A sequence's entries in either kind of page table.
struct PageList {
  const HostTensor& entries;
  int64_t first;
  int64_t tokens;
};

PageList pages_of(const AttentionSpec& spec, const TensorSet& inputs, int64_t sequence, int64_t page_size) {
  if (!spec.csr_table) {
    const HostTensor& table = inputs.at("block_table");
    return {table, sequence * table.size(1), inputs.at("seq_lens").get_integer(sequence)};
  }
  const int64_t first = inputs.at("kv_indptr").get_integer(sequence);
  const int64_t pages = inputs.at("kv_indptr").get_integer(sequence + 1) - first;
  const int64_t in_last_page = inputs.at("kv_last_page_len").get_integer(sequence);
  return {inputs.at("kv_indices"), first, pages == 0 ? 0 : (pages - 1) * page_size + in_last_page};
}

class Reference {
 public:
  Reference(const AttentionSpec& spec, const TensorSet& inputs)
      : spec_(spec),
        inputs_(inputs),
        offsets_(inputs.at("cu_seqlens_q")),
        filter_(spec, inputs),
        outputs_(zero_attention(inputs, spec.v_head_dim)) {
    if (spec.score) score_.emplace(*spec.score, input_words(spec, inputs));
  }

  std::vector<ExpectedTensor> compute() && {
    for (int64_t sequence = 0; sequence + 1 < offsets_.size(0); ++sequence) attend_sequence(sequence);
    return std::move(outputs_);
  }

 private:
  // The row, or the cache slot, of each of a sequence's keys; -1 for a slot behind the window.
  std::vector<int64_t> key_tokens(int64_t sequence, int64_t q_len) const {
    if (!spec_.page_size) return rows_of(inputs_.at("cu_seqlens_k"), sequence);
    const int64_t page_size = *spec_.page_size;
    const PageList pages = pages_of(spec_, inputs_, sequence, page_size);
    std::vector<int64_t> slots(pages.tokens, -1);
    for (int64_t key = band_of(spec_, {q_len, pages.tokens}, 0).first; key < pages.tokens; ++key) {
      slots[key] = pages.entries.get_integer(pages.first + key / page_size) * page_size + key % page_size;
    }
    return slots;
  }

  void attend_sequence(int64_t seq) {
    const std::vector<int64_t> rows = rows_of(offsets_, seq);
    if (rows.empty()) return;
    const std::vector<int64_t> tokens = key_tokens(seq, std::ssize(rows));
    const Sequence sequence{std::ssize(rows), std::ssize(tokens)};
    for (int kv_head = 0; kv_head < spec_.num_kv_heads; ++kv_head) {
      const Vectors keys(inputs_.at(std::string(spec_.keys_name())), HeadCodec(inputs_, "k"), tokens, kv_head);
      const Vectors values(inputs_.at(std::string(spec_.values_name())), HeadCodec(inputs_, "v"), tokens, kv_head);
      // GQA: the heads of a group share their keys and values.
      for (int member = 0; member < spec_.group_size(); ++member) {
        attend_head(sequence, seq, rows, kv_head * spec_.group_size() + member, keys, values);
      }
    }
  }

  void attend_head(const Sequence& sequence, int64_t seq, std::span<const int64_t> rows, int head, const Vectors& keys,
                   const Vectors& values) {
    const Vectors queries(inputs_.at("q"), HeadCodec(), rows, head);
    const double sink = spec_.sinks ? inputs_.at("sinks").get(head) : kHidden;
    for (int64_t index = 0; index < sequence.q_len; ++index) {
      const KeyRange band = band_of(spec_, sequence, index);
      const std::vector<double> logits =
          logits_of(rows[index], position_of(sequence, seq, index, head), queries[index], keys, band);
      const int64_t vector = (rows[index] - outputs_[0].first_row) * spec_.num_heads + head;
      const auto output = std::span(outputs_[0].values).subspan(vector * spec_.v_head_dim, spec_.v_head_dim);
      outputs_[1].values[vector] = mix_values(logits, sink, values, band.first, output);
    }
  }

  std::vector<double> logits_of(int64_t row, Position position, std::span<const double> query, const Vectors& keys,
                                KeyRange band) const {
    const double slope = spec_.alibi ? inputs_.at("alibi_slopes").get(position.head) : 0;
    std::vector<double> logits(band.size(), kHidden);
    for (int64_t key = band.first; key < band.end; ++key) {
      position.kv_pos = static_cast<std::int32_t>(key);
      if (!filter_.allows(row, position)) continue;
      const double product = std::transform_reduce(query.begin(), query.end(), keys[key].begin(), 0.0);
      logits[key - band.first] = adjusted(spec_.scale * product, position, slope * filter_.distance(row, position));
    }
    return logits;
  }

  double adjusted(double logit, Position position, double penalty) const {
    if (spec_.softcap) logit = *spec_.softcap * std::tanh(logit / *spec_.softcap);
    logit -= penalty;
    if (!score_) return logit;
    position.score = static_cast<float>(logit);
    return score_->value(position);
  }

  const AttentionSpec& spec_;
  const TensorSet& inputs_;
  const HostTensor& offsets_;
  KeyFilter filter_;
  std::optional<Evaluator> score_;
  std::vector<ExpectedTensor> outputs_;  // out and lse
};

std::vector<ExpectedTensor> expected(const AttentionSpec& spec, const TensorSet& inputs) {
  return Reference(spec, inputs).compute();
}

UsefulWork useful_work(const AttentionSpec& spec, const Workload& workload) {
  const auto [pairs, keys] = count_visible(spec, workload);
  const int channels = spec.head_dim + spec.v_head_dim;
  const int64_t query_vectors = workload.total(&Sequence::q_len) * spec.num_heads;
  return {.flops = 2 * pairs * channels,
          .bytes = query_vectors * (channels * bytes_of(spec.dtype) + bytes_of(DType::kFp32)) +
                   keys * spec.num_kv_heads * spec.kv_format.bytes_for(channels)};
}

DefaultShapes default_shapes(const AttentionSpec& spec) {
  if (spec.tree_mask) {
    return {.run = "q=64,kv=300+q=40,kv=500+q=1,kv=1500+q=7,kv=37",
            .simulated_bench = {"q=64,kv=512", "batch=4,q=8,kv=512"},
            .timed_bench = {"batch=8,q=64,kv=4096", "batch=32,q=8,kv=4096"}};
  }
  // A prefill, a chunk that continues another, and two decodes.
  return {.run = "q=300+q=40,kv=500+q=1,kv=1500+q=1,kv=37",
          .simulated_bench = {"q=256", "batch=4,q=1,kv=512"},
          .timed_bench = {"q=4096", "batch=32,q=1,kv=4096"}};
}

}  // namespace

OperatorReference<AttentionSpec> reference_for(const AttentionSpec& spec) {
  return {add_inputs, expected, useful_work, default_shapes(spec)};
}

}  // namespace kernelgen::harness
