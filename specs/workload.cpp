#include "specs/workload.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "specs/shape_check.h"
#include "support/error.h"

namespace kernelgen {
namespace {

using std::int64_t;

constexpr std::array<std::string_view, 4> kKeys = {"batch", "q", "kv", "pad"};
constexpr int64_t kMaxSequences = 1 << 24;

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t start = 0; start <= text.size(); start += pieces.back().size() + 1) {
    pieces.push_back(text.substr(start, text.find(separator, start) - start));
  }
  return pieces;
}

// One group of equal sequences, as written.
class Group {
 public:
  explicit Group(std::string_view text) : text_(text) {
    for (const std::string_view setting : split(text, ',')) read_setting(setting);
  }

  void add_to(Workload& workload) const {
    const int64_t batch = value_or("batch", 1);
    if (std::ssize(workload.sequences) + batch > kMaxSequences) {
      refuse("shape \"{}\": makes more than {} sequences", text_, kMaxSequences);
    }
    const int64_t q_len = value_or("q", 1);
    const bool only_padding = values_.size() == 1 && values_.contains("pad");
    if (!only_padding) workload.sequences.insert(workload.sequences.end(), batch, {q_len, value_or("kv", q_len)});
    workload.padding_rows += value_or("pad", 0);
  }

 private:
  void read_setting(std::string_view setting) {
    const std::vector<std::string_view> sides = split(setting, '=');
    if (sides.size() != 2 || std::ranges::count(kKeys, sides[0]) == 0) {
      refuse("shape \"{}\": \"{}\" must be KEY=NUMBER, with a key among {}; for example batch=4,q=1,kv=2048", text_,
             setting, joined(kKeys));
    }
    if (!values_.emplace(sides[0], count(sides[0], sides[1])).second) {
      refuse("shape \"{}\": {} is given twice; join different sequences with \"+\"", text_, sides[0]);
    }
  }

  int64_t count(std::string_view key, std::string_view written) const {
    const int64_t unit = written.ends_with('k') || written.ends_with('K') ? 1024 : 1;
    const char* const end = written.data() + written.size() - (unit == 1 ? 0 : 1);
    int64_t number = 0;
    const auto [stop, error] = std::from_chars(written.data(), end, number);
    if (error != std::errc() || stop != end || number < 0 || number > kMaxCount / unit) {
      refuse("shape \"{}\": {} is \"{}\", but must be an integer from 0 to {}", text_, key, written, kMaxCount);
    }
    return number * unit;
  }

  int64_t value_or(std::string_view key, int64_t fallback) const {
    return values_.contains(key) ? values_.at(key) : fallback;
  }

  std::string_view text_;
  std::map<std::string_view, int64_t> values_;
};

constexpr int64_t kSpare = 2;  // pages or state slots that no sequence uses
constexpr int64_t kRopePositions = 512;
constexpr int64_t kSlotsPerRow = 2048;  // of dsa_slots' indices

int64_t pages_for(int64_t tokens, int64_t page_size) { return (tokens + page_size - 1) / page_size; }

int64_t rows_of(const Workload& workload, int64_t Sequence::* length = &Sequence::q_len) {
  return workload.total(length) + workload.padding_rows;
}

FreeSizes batch_sizes(const Workload& workload, int64_t page_size) {
  int64_t pages = 0;
  for (const Sequence& sequence : workload.sequences) pages += pages_for(sequence.kv_len, page_size);
  return {{"T", rows_of(workload)},
          {"B", workload.sequences.size()},
          {"Tk", rows_of(workload, &Sequence::kv_len)},
          {"P", pages + kSpare},
          {"pages_used", pages},
          {"max_pages", pages_for(workload.longest(&Sequence::kv_len), page_size)}};
}

FreeSizes token_sizes(const Workload& workload, int64_t page_size) {
  return {{"T", rows_of(workload)},
          {"P", workload.total(&Sequence::q_len) / page_size + kSpare},
          {"positions", kRopePositions}};
}

// Each operator has one sizes_for.
FreeSizes sizes_for(const AttentionSpec& spec, const Workload& workload) {
  FreeSizes sizes = batch_sizes(workload, spec.page_size.value_or(1));
  const auto sample_size =
      std::max<int64_t>({workload.longest(&Sequence::kv_len), std::ssize(workload.sequences), spec.num_heads});
  for (const expression::Input& input : spec.inputs()) sizes.emplace(input.length_label, sample_size);
  return sizes;
}

// Each sequence stands for a partial result.
FreeSizes sizes_for(const MergeSpec& /*spec*/, const Workload& workload) {
  return {{"n", workload.sequences.size()}, {"T", workload.longest(&Sequence::q_len) + workload.padding_rows}};
}

// A speculative sequence has a state slot for each token of the longest draft. Each checkpoint has one too.
FreeSizes sizes_for(const KdaSpec& spec, const Workload& workload) {
  const int64_t sequences = std::ssize(workload.sequences);
  const int64_t longest = workload.longest(&Sequence::q_len);
  const int64_t width = spec.speculative ? std::max<int64_t>(longest, 1) : 1;
  int64_t slots = sequences * width + kSpare;
  for (const Sequence& sequence : workload.sequences) slots += spec.checkpoints_in(sequence.q_len);
  return {{"T", rows_of(workload)}, {"B", sequences}, {"S", width}, {"C", spec.checkpoints_in(longest)}, {"N", slots}};
}

// kv_append and kv_gather.
FreeSizes sizes_for(const CacheFormat& format, const Workload& workload) {
  return token_sizes(workload, format.page_size.value_or(1));
}

// Each token stands for a pair of pages.
FreeSizes sizes_for(const KvCopyPagesSpec& /*spec*/, const Workload& workload) {
  return {{"pairs", rows_of(workload)}, {"P", 2 * workload.total(&Sequence::q_len) + 1}};
}

// Each token stands for a page of two parts, which fill most of it.
FreeSizes sizes_for(const KvPackSpec& /*spec*/, const Workload& workload) {
  constexpr int64_t kPageBytes = 8192;
  const int64_t entries = rows_of(workload);
  return {{"E", entries}, {"P", entries + 1}, {"page_bytes", kPageBytes}, {"parts", 2}, {"N", entries * kPageBytes}};
}

FreeSizes sizes_for(const MlaSpec& spec, const Workload& workload) { return batch_sizes(workload, spec.page_size); }

FreeSizes sizes_for(const MlaAppendSpec& spec, const Workload& workload) {
  return token_sizes(workload, spec.page_size);
}

// dsa_append and dsa_gather.
FreeSizes sizes_for(const IndexFormat& format, const Workload& workload) {
  return token_sizes(workload, format.page_size);
}

FreeSizes sizes_for(const DsaIndexSpec& spec, const Workload& workload) {
  return batch_sizes(workload, spec.page_size);
}

FreeSizes sizes_for(const DsaSlotsSpec& spec, const Workload& workload) {
  FreeSizes sizes = batch_sizes(workload, spec.page_size);
  sizes.emplace("n", kSlotsPerRow);
  return sizes;
}

}  // namespace

int64_t Workload::total(int64_t Sequence::* length) const {
  int64_t sum = 0;
  for (const Sequence& sequence : sequences) sum += sequence.*length;
  return sum;
}

int64_t Workload::longest(int64_t Sequence::* length) const {
  return sequences.empty() ? 0 : std::ranges::max(sequences, {}, length).*length;
}

Workload parse_workload(std::string_view text) {
  Workload workload;
  for (const std::string_view group : split(text, '+')) Group(group).add_to(workload);
  const int64_t rows =
      std::max(workload.total(&Sequence::q_len), workload.total(&Sequence::kv_len)) + workload.padding_rows;
  if (rows > kMaxCount) refuse("shape \"{}\": makes {} tokens, but a call holds at most {}", text, rows, kMaxCount);
  return workload;
}

FreeSizes free_sizes(const OperatorSpec& op, const Workload& workload) {
  return std::visit([&](const auto& spec) { return sizes_for(spec, workload); }, op);
}

TensorLayout dense_layout(const TensorSignature& declared, DType dtype, std::span<const int64_t> sizes) {
  if (sizes.empty() || sizes.size() > kMaxRank) {
    refuse("{}: the shape is [{}], but must be {}", declared.name, joined(sizes), declared.extents_text());
  }
  TensorLayout layout{.dtype = dtype, .rank = static_cast<std::uint8_t>(sizes.size())};
  int64_t stride = 1;
  int64_t bytes = bytes_of(dtype);
  for (int dimension = layout.rank - 1; dimension >= 0; --dimension) {
    const int64_t size = sizes[dimension];
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes)) {
      refuse("{}: a tensor of [{}] is larger than any memory", declared.name, joined(sizes));
    }
    layout.sizes[dimension] = size;
    layout.strides[dimension] = size == 1 ? 0 : stride;
    stride *= size;
  }
  return layout;
}

CallShape dense_shape(const Spec& spec, const Workload& workload) {
  const FreeSizes free = free_sizes(spec.op, workload);
  CallShape shape{};
  for (std::size_t index = 0; index < spec.signature.size(); ++index) {
    const TensorSignature& declared = spec.signature[index];
    if (declared.optional && !declared.written()) continue;
    std::vector<int64_t> sizes(declared.extents.size());
    std::ranges::transform(declared.extents, sizes.begin(), [&](const Extent& extent) {
      return extent.fixed_size ? *extent.fixed_size : free.at(extent.label) + extent.surplus;
    });
    // Engines keep their slots in int64.
    shape.tensors[index] =
        dense_layout(declared, declared.name == "slot_mapping" ? DType::kInt64 : declared.dtype, sizes);
  }
  return shape;
}

}  // namespace kernelgen
