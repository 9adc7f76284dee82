#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "specs/cache_format.h"
#include "tools/harness/host_tensor.h"
#include "tools/harness/random.h"
#include "tools/harness/workload.h"

// The pieces that operators make their random inputs from. Whatever a kernel must not read holds NaN or -1.
namespace kernelgen::harness {

// int32 [B + 1]: where each sequence's rows start.
HostTensor offsets_tensor(const Workload& workload, std::int64_t Sequence::* length);
// int32 [B].
HostTensor lengths_tensor(const Workload& workload, std::int64_t Sequence::* length);

// `rows` random rows of the sizes `row_sizes`, then the padding rows.
HostTensor random_rows(Random& random, DType dtype, std::int64_t rows, std::int64_t padding_rows, Sizes row_sizes,
                       double deviation = 1);

// k_scale and v_scale, if the cache is fp8.
void add_cache_scales(TensorSet& inputs, const CacheFormat& format, Random& random);
// What the codes of a head of "k" or "v" are multiplied by; 1 if there are no scales.
double cache_scale(const TensorSet& inputs, const std::string& name, std::int64_t head);

// Deals shuffled pages out to a workload's sequences, leaving a few unused. Slots behind a window stay empty.
class ShuffledPages {
 public:
  ShuffledPages(Random& random, const Workload& workload, std::int64_t page_size, std::optional<int> window);

  // int32 [B, max_pages].
  const HostTensor& block_table() const { return table_; }
  // [P, page_size, slot_sizes...], with random values in the sequences' slots.
  HostTensor random_cache(Random& random, DType dtype, Sizes slot_sizes) const;

 private:
  std::int64_t pages_for(std::int64_t tokens) const { return (tokens + page_size_ - 1) / page_size_; }

  std::int64_t page_size_;
  HostTensor table_;
  std::vector<std::pair<std::int64_t, std::int64_t>> filled_slots_;  // the first and the end, of each page
};

}  // namespace kernelgen::harness
