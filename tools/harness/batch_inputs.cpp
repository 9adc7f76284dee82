#include "tools/harness/batch_inputs.h"

#include <algorithm>
#include <utility>

namespace kernelgen::harness {
namespace {

constexpr std::int64_t kUnusedPages = 2;

}  // namespace

HostTensor offsets_tensor(const Workload& workload, std::int64_t Sequence::* length) {
  std::vector<double> offsets = {0};
  for (const Sequence& sequence : workload.sequences) offsets.push_back(offsets.back() + sequence.*length);
  return {DType::kInt32, {std::ssize(offsets)}, offsets};
}

HostTensor lengths_tensor(const Workload& workload, std::int64_t Sequence::* length) {
  HostTensor lengths(DType::kInt32, {std::ssize(workload.sequences)});
  for (std::int64_t index = 0; index < lengths.size(0); ++index) lengths.set(index, workload.sequences[index].*length);
  return lengths;
}

HostTensor random_rows(Random& random, DType dtype, std::int64_t rows, std::int64_t padding_rows, Sizes row_sizes,
                       double deviation) {
  row_sizes.insert(row_sizes.begin(), rows + padding_rows);
  HostTensor tensor(dtype, std::move(row_sizes));
  tensor.poison();
  random.fill(tensor, 0, rows * tensor.stride(0), deviation);
  return tensor;
}

void add_cache_scales(TensorSet& inputs, const CacheFormat& format, Random& random) {
  if (!format.is_fp8()) return;
  for (const char* name : {"k_scale", "v_scale"}) {
    HostTensor scales(DType::kFp32, {format.num_kv_heads});
    for (int head = 0; head < format.num_kv_heads; ++head)
      scales.set(head, static_cast<double>(random.integer(50, 150)) / 100);
    inputs.emplace(name, std::move(scales));
  }
}

double cache_scale(const TensorSet& inputs, const std::string& name, std::int64_t head) {
  const auto scales = inputs.find(name + "_scale");
  return scales == inputs.end() ? 1 : scales->second.get(head % scales->second.size(0));
}

ShuffledPages::ShuffledPages(Random& random, const Workload& workload, std::int64_t page_size,
                             std::optional<int> window)
    : page_size_(page_size),
      table_(DType::kInt32, {std::ssize(workload.sequences), pages_for(workload.longest(&Sequence::kv_len))}) {
  std::int64_t page_count = kUnusedPages;
  for (const Sequence& sequence : workload.sequences) page_count += pages_for(sequence.kv_len);
  const std::vector<std::int64_t> order = random.permutation(page_count);
  auto page = order.begin();
  filled_slots_.resize(page_count);
  table_.poison();
  for (std::int64_t row = 0; row < table_.size(0); ++row) {
    const std::int64_t length = workload.sequences[row].kv_len;
    const std::int64_t first =
        window ? std::max<std::int64_t>(length - workload.sequences[row].q_len - *window + 1, 0) : 0;
    for (std::int64_t entry = first / page_size; entry < pages_for(length); ++entry, ++page) {
      table_.set(row * table_.size(1) + entry, *page);
      filled_slots_[*page] = {std::max<std::int64_t>(first - entry * page_size, 0),
                              std::min(page_size, length - entry * page_size)};
    }
  }
}

HostTensor ShuffledPages::random_cache(Random& random, DType dtype, Sizes slot_sizes) const {
  slot_sizes.insert(slot_sizes.begin(), {std::ssize(filled_slots_), page_size_});
  HostTensor cache(dtype, std::move(slot_sizes));
  cache.poison();
  for (std::int64_t page = 0; page < cache.size(0); ++page) {
    const auto [first, end] = filled_slots_[page];
    random.fill(cache, page * cache.stride(0) + first * cache.stride(1), (end - first) * cache.stride(1));
  }
  return cache;
}

}  // namespace kernelgen::harness
