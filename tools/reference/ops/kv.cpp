// kv_append, kv_gather, kv_copy_pages and kv_pack. Only a workload's count of tokens matters, and padding rows get the
// slot -1.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <string>
#include <tuple>
#include <utility>

#include "templates/kv/pack_tables.cuh"
#include "tools/reference/formats.h"
#include "tools/reference/ops/table.h"

namespace kernelgen::harness {
namespace {

using std::int64_t;

constexpr double kRopeBase = 1e4;
// A rotation in fp32 now and then lands on the fp8 value next to the exact one.
constexpr double kRotatedFp8Tolerance = 1e-2;

// Full caches, so that a write to a wrong slot shows.
void add_caches(const CacheFormat& format, RandomInputs& inputs) {
  const int64_t page_size = format.page_size.value_or(1);
  for (const char* name : {"k_cache", "v_cache"}) {
    HeadCodec::fill(inputs.add(name), 0, inputs.extent("P") * page_size, inputs.random());
  }
  inputs.add_slot_mapping(page_size);
  inputs.add_head_scales();
}

// Of one token: its slot, and its key and value once in the cache and once outside.
int64_t token_bytes(const CacheFormat& format) {
  const int channels = format.head_dim + format.v_head_dim;
  const int64_t head_bytes = channels * bytes_of(format.dtype) + format.kv_format.bytes_for(channels);
  return bytes_of(DType::kInt64) + format.num_kv_heads * head_bytes;
}

void fill_rope_table(HostTensor& table) {
  const int64_t pairs = table.size(1) / 2;
  for (int64_t position = 0; position < table.size(0); ++position) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const double angle =
          static_cast<double>(position) * std::pow(kRopeBase, -static_cast<double>(pair) / static_cast<double>(pairs));
      table.set(position * 2 * pairs + pair, std::cos(angle));
      table.set(position * 2 * pairs + pairs + pair, std::sin(angle));
    }
  }
}

void add_inputs(const KvAppendSpec& spec, RandomInputs& inputs) {
  add_caches(spec, inputs);
  inputs.add_rows("k");
  inputs.add_rows("v");
  if (!spec.rope) return;
  HostTensor& positions = inputs.add("positions");
  for (int64_t token = 0; token < positions.size(0); ++token) {
    positions.set(token, inputs.random().integer(0, inputs.extent("positions") - 1));
  }
  fill_rope_table(inputs.add("cos_sin"));
  inputs.add_random("q");
}

// One token's head vectors, rotated unless they are values.
std::vector<double> token_values(const KvAppendSpec& spec, const TensorSet& inputs, const std::string& name,
                                 int64_t token) {
  const HostTensor& source = inputs.at(name);
  std::vector<double> values(source.stride(0));
  source.read(token * source.stride(0), values);
  if (!spec.rope || name == "v") return values;
  std::vector<double> angles(spec.rope->dim);
  inputs.at("cos_sin").read(inputs.at("positions").get_integer(token) * spec.rope->dim, angles);
  const std::size_t pairs = angles.size() / 2;
  for (std::size_t head = 0; head < values.size(); head += spec.head_dim) {
    for (std::size_t pair = 0; pair < pairs; ++pair) {
      double& first = values[head + (spec.rope->interleaved ? 2 * pair : pair)];
      double& second = values[head + (spec.rope->interleaved ? 2 * pair + 1 : pair + pairs)];
      std::tie(first, second) = std::pair(first * angles[pair] - second * angles[pairs + pair],
                                          second * angles[pair] + first * angles[pairs + pair]);
    }
  }
  return values;
}

ExpectedTensor appended(const KvAppendSpec& spec, const TensorSet& inputs, const std::string& name) {
  HostTensor cache = inputs.at(name + "_cache");
  const HostTensor& slots = inputs.at("slot_mapping");
  const HeadCodec codec(inputs, name);
  const int64_t width = inputs.at(name).size(2);
  for (int64_t token = 0; token < slots.size(0); ++token) {
    if (slots.get_integer(token) < 0) continue;
    const std::vector<double> values = token_values(spec, inputs, name, token);
    for (int64_t head = 0; head < spec.num_kv_heads; ++head) {
      codec.write(cache, slots.get_integer(token), head, std::span(values).subspan(head * width, width));
    }
  }
  const double rotated_tolerance = spec.kv_format.is_quantised() ? kRotatedFp8Tolerance : rms_tolerance(spec.dtype);
  return expecting(name + "_cache", cache, spec.rope && name == "k" ? rotated_tolerance : 0);
}

std::vector<ExpectedTensor> expected(const KvAppendSpec& spec, const TensorSet& inputs) {
  std::vector<ExpectedTensor> outputs = {appended(spec, inputs, "k"), appended(spec, inputs, "v")};
  if (!spec.rope) return outputs;
  HostTensor queries = inputs.at("q");
  for (int64_t token = 0; token < queries.size(0); ++token) {
    queries.write(token * queries.stride(0), token_values(spec, inputs, "q", token));
  }
  outputs.push_back(expecting("q_out", queries, rms_tolerance(spec.dtype)));
  return outputs;
}

UsefulWork useful_work(const KvAppendSpec& spec, const Workload& workload) {
  int64_t bytes = token_bytes(spec);
  if (spec.rope) {
    bytes += 2 * int64_t{spec.rope->num_heads} * spec.head_dim * bytes_of(spec.dtype) +
             int64_t{spec.rope->dim} * bytes_of(DType::kFp32) + bytes_of(DType::kInt32);
  }
  return {.bytes = bytes * workload.total(&Sequence::q_len)};
}

void add_inputs(const KvGatherSpec& spec, RandomInputs& inputs) { add_caches(spec, inputs); }

ExpectedTensor gathered(const KvGatherSpec& spec, const TensorSet& inputs, const std::string& name, int64_t width) {
  const HostTensor& slots = inputs.at("slot_mapping");
  const HeadCodec codec(inputs, name);
  HostTensor rows(spec.dtype, {slots.size(0), spec.num_kv_heads, width});
  std::vector<double> values(width);
  for (int64_t token = 0; token < slots.size(0); ++token) {
    if (slots.get_integer(token) < 0) continue;
    for (int64_t head = 0; head < spec.num_kv_heads; ++head) {
      codec.read(inputs.at(name + "_cache"), slots.get_integer(token), head, values);
      for (double& value : values) value = static_cast<float>(value);  // kernels multiply in fp32
      rows.write((token * spec.num_kv_heads + head) * width, values);
    }
  }
  return expecting(name, rows, 0);
}

std::vector<ExpectedTensor> expected(const KvGatherSpec& spec, const TensorSet& inputs) {
  return {gathered(spec, inputs, "k", spec.head_dim), gathered(spec, inputs, "v", spec.v_head_dim)};
}

UsefulWork useful_work(const KvGatherSpec& spec, const Workload& workload) {
  return {.bytes = token_bytes(spec) * workload.total(&Sequence::q_len)};
}

void add_inputs(const KvCopyPagesSpec& /*spec*/, RandomInputs& inputs) {
  const std::vector<int64_t> order = inputs.random().permutation(inputs.extent("P"));
  inputs.add_bytes("pages");
  inputs.add_scattered("src", order);
  inputs.add_scattered("dst", std::span(order).subspan(inputs.workload().total(&Sequence::q_len)));
}

std::vector<ExpectedTensor> expected(const KvCopyPagesSpec& spec, const TensorSet& inputs) {
  HostTensor pages = inputs.at("pages");
  for (int64_t pair = 0; pair < inputs.at("src").size(0); ++pair) {
    const int64_t source = inputs.at("src").get_integer(pair);
    const int64_t target = inputs.at("dst").get_integer(pair);
    if (source < 0 || target < 0) continue;
    std::copy_n(pages.data() + source * spec.page_bytes, spec.page_bytes, pages.data() + target * spec.page_bytes);
  }
  return {expecting("pages", pages, 0)};
}

UsefulWork useful_work(const KvCopyPagesSpec& spec, const Workload& workload) {
  return {.bytes = 2 * workload.total(&Sequence::q_len) * (int64_t{spec.page_bytes} + bytes_of(DType::kInt32))};
}

// Pages of 16 rows in two arrays, of which the second is not aligned. The task packs all entries but the padding.
void add_inputs(const KvPackSpec& /*spec*/, RandomInputs& inputs) {
  constexpr int kRows = 16;
  constexpr double kRecordVecs = 503;
  const int64_t count = inputs.workload().total(&Sequence::q_len);
  const std::vector<int64_t> order = inputs.random().permutation(inputs.extent("P"));
  std::vector<double> entries;
  for (int64_t entry = 0; entry < count; ++entry) {
    const int64_t first_row = inputs.random().integer(0, 1);
    const int64_t rows = kRows - first_row - inputs.random().integer(0, 1);
    for (const int64_t value : {order[entry], first_row, rows}) entries.push_back(static_cast<double>(value));
  }
  inputs.add("entries", entries);
  inputs.add("parts", std::vector<double>{0, 496, kRows * 496, 496, 8003, 7, kRows * 7, kRecordVecs});
  inputs.add("task", std::vector<double>{0, static_cast<double>(count) * kRecordVecs, 0, 5});
  for (const char* name : {"pages", "packed", "checksum"}) inputs.add_bytes(name);
}

std::vector<ExpectedTensor> expected(const KvPackSpec& /*spec*/, const TensorSet& inputs) {
  constexpr int64_t kVec = kg::kv::kPackVecBytes;
  HostTensor pages = inputs.at("pages");
  HostTensor packed = inputs.at("packed");
  HostTensor checksum = inputs.at("checksum");
  const auto at = [&](const char* name, int64_t row, int64_t column = 0) {
    return inputs.at(name).get_integer(row * inputs.at(name).stride(0) + column);
  };
  const int64_t bytes = at("task", 1) * kVec;
  const bool unpacks = at("task", 2) != 0;
  int64_t position = -at("task", 0) * kVec;  // in `packed`
  for (int64_t entry = 0; position < bytes; ++entry) {
    const int64_t record = position;
    for (int64_t part = 0; part < inputs.at("parts").size(0); ++part) {
      const int64_t row_bytes = at("parts", part, 1);
      const int64_t start =
          at("entries", entry) * pages.size(1) + at("parts", part) + at("entries", entry, 1) * row_bytes;
      const int64_t own = std::min(at("entries", entry, 2) * row_bytes, at("parts", part, 2));
      for (int64_t byte = 0, end = record + at("parts", part, 3) * kVec; position < end; ++byte, ++position) {
        if (position < 0 || position >= bytes) continue;
        if (!unpacks) packed.data()[position] = byte < own ? pages.data()[start + byte] : std::byte{};
        if (unpacks && byte < own) pages.data()[start + byte] = packed.data()[position];
      }
    }
  }
  if (const int64_t first_word = at("task", 3); !unpacks && first_word >= 0) {
    std::uint64_t sum = 0;
    std::memcpy(&sum, checksum.data(), sizeof sum);
    for (std::uint64_t index = 0, word = 0; std::cmp_less(index * sizeof word, bytes); ++index) {
      std::memcpy(&word, packed.data() + index * sizeof word, sizeof word);
      sum += kg::kv::checksum_term(word, first_word + index);
    }
    std::memcpy(checksum.data(), &sum, sizeof sum);
  }
  return {expecting("pages", pages, 0), expecting("packed", packed, 0), expecting("checksum", checksum, 0)};
}

UsefulWork useful_work(const KvPackSpec& spec, const Workload& workload) {
  return {.bytes = 2 * workload.total(&Sequence::q_len) * free_sizes(spec, workload).at("page_bytes")};
}

}  // namespace

OperatorReference<KvAppendSpec> reference_for(const KvAppendSpec& /*spec*/) {
  return {add_inputs, expected, useful_work, token_shapes()};
}

OperatorReference<KvGatherSpec> reference_for(const KvGatherSpec& /*spec*/) {
  return {add_inputs, expected, useful_work, token_shapes()};
}

OperatorReference<KvCopyPagesSpec> reference_for(const KvCopyPagesSpec& /*spec*/) {
  return {add_inputs,
          expected,
          useful_work,
          {.run = "q=9+pad=2", .simulated_bench = {"q=16"}, .timed_bench = {"q=1", "q=256"}}};
}

OperatorReference<KvPackSpec> reference_for(const KvPackSpec& /*spec*/) {
  return {add_inputs,
          expected,
          useful_work,
          {.run = "q=9+pad=2", .simulated_bench = {"q=16"}, .timed_bench = {"q=16", "q=4096"}}};
}

}  // namespace kernelgen::harness
