#include "specs/ops/kv.h"

#include <algorithm>

#include "specs/paging.h"
#include "specs/spec_fields.h"
#include "support/error.h"
#include "support/in_range.h"

namespace kernelgen {
namespace {

PagedCacheCheck cache_check(const HostMetadata& metadata) {
  return {metadata, "k_cache", static_cast<int>(metadata.call()["k_cache"].sizes[1])};
}

}  // namespace

FieldTable KvAppendSpec::field_table() {
  return KvGatherSpec::field_table() +
         FieldTable{
             {"rope", Choices{"half", "interleaved"}, NoDefault{}, "Rotates q and k, pairing channels this way."},
             {"rope_dim", IntegerRange{2, kHeadSizes.most, 2}, SameAs{"head_dim"}, "The channels to rotate."},
             {"num_heads", kHeadCounts, NoDefault{}, "Query heads; required with rope."}};
}

KvAppendSpec KvAppendSpec::read(const SpecFields& fields) {
  KvAppendSpec spec{CacheFormat::read(fields)};
  const int rope_dim = fields.get<int>("rope_dim");
  const std::optional<int> num_heads = fields.find<int>("num_heads");
  if (rope_dim > spec.head_dim) {
    fields.refuse_spec(
        formatted(R"("rope_dim" is {}, but must be at most "head_dim", which is {})", rope_dim, spec.head_dim));
  }
  if (const auto rope = fields.find<Choice>("rope")) {
    if (!num_heads) fields.refuse_spec(R"("num_heads" is missing, but "rope" needs it, as it rotates q too)");
    spec.rope = {rope->name == "interleaved", rope_dim, *num_heads};
  } else if (num_heads || rope_dim != spec.head_dim) {
    fields.refuse_spec(formatted(R"("{}" has no effect without "rope", which is "half" or "interleaved")",
                                 num_heads ? "num_heads" : "rope_dim"));
  }
  return spec;
}

Signature KvAppendSpec::signature() const {
  using enum TensorRole;
  Signature tensors;
  add_rows(tensors, kInput, Extent::free("T"));
  tensors.push_back(token_indices("slot_mapping"));
  add_scales(tensors);
  add_caches(tensors, kInPlace);
  if (rope) {
    const std::vector extents = {Extent::free("T"), Extent::fixed("num_heads", rope->num_heads),
                                 Extent::fixed("head_dim", head_dim)};
    tensors.push_back({"q", kInput, dtype, extents, kVectorAlignment});
    tensors.push_back(token_indices("positions"));
    tensors.push_back(
        {"cos_sin", kInput, DType::kFp32, {Extent::free("positions"), Extent::fixed("rope_dim", rope->dim)}});
    tensors.push_back({"q_out", kOutput, dtype, extents, kVectorAlignment});
    tensors.back().may_replace = "q";
  }
  return tensors;
}

void KvAppendSpec::check_metadata(const HostMetadata& metadata) const {
  cache_check(metadata).check_written_slots();
  if (!rope) return;
  const IndexTensor slots = metadata["slot_mapping"];
  const IndexTensor positions = metadata["positions"];
  const std::int64_t rows = metadata.call()["cos_sin"].sizes[0];
  for (std::int64_t token = 0; token < positions.size(); ++token) {
    const std::int64_t position = positions.at(token);
    if (position < 0 && slots.at(token) < 0) continue;  // padding
    if (position < 0 || position >= rows) refuse("positions[{}] is {}, but cos_sin has {} rows", token, position, rows);
  }
}

FieldTable KvGatherSpec::field_table() { return CacheFormat::field_table(/*of_attention=*/false); }

KvGatherSpec KvGatherSpec::read(const SpecFields& fields) { return {CacheFormat::read(fields)}; }

Signature KvGatherSpec::signature() const {
  Signature tensors;
  add_caches(tensors, TensorRole::kInput);
  tensors.push_back(token_indices("slot_mapping"));
  add_scales(tensors);
  add_rows(tensors, TensorRole::kOutput, Extent::free("T"));
  return tensors;
}

void KvGatherSpec::check_metadata(const HostMetadata& metadata) { cache_check(metadata).check_read_slots(); }

FieldTable KvCopyPagesSpec::field_table() {
  return {{"page_bytes", IntegerRange{1, 1 << 30}, Required{}, "The size of a page, whatever it holds."}};
}

KvCopyPagesSpec KvCopyPagesSpec::read(const SpecFields& fields) { return {fields.get<int>("page_bytes")}; }

Signature KvCopyPagesSpec::signature() const {
  return {{"pages", TensorRole::kInPlace, DType::kUint8, {Extent::free("P"), Extent::fixed("page_bytes", page_bytes)}},
          {"src", TensorRole::kMetadata, DType::kInt32, {Extent::free("pairs")}},
          {"dst", TensorRole::kMetadata, DType::kInt32, {Extent::free("pairs")}}};
}

void KvCopyPagesSpec::check_metadata(const HostMetadata& metadata) {
  const IndexTensor sources = metadata["src"];
  const IndexTensor targets = metadata["dst"];
  const std::int64_t pages = metadata.call()["pages"].sizes[0];
  const auto is_live = [&](std::int64_t pair) { return sources.at(pair) >= 0 && targets.at(pair) >= 0; };
  WrittenOnce written(targets);
  for (std::int64_t pair = 0; pair < sources.size(); ++pair) {
    if (!is_live(pair)) continue;
    for (const IndexTensor& side : {sources, targets}) {
      if (side.at(pair) >= pages)
        refuse("{}[{}] is {}, but there are {} pages", side.name(), pair, side.at(pair), pages);
    }
    written.add(pair);
  }
  for (std::int64_t pair = 0; pair < sources.size(); ++pair) {
    if (const auto writer = written.writer_of(sources.at(pair)); writer && is_live(pair)) {
      refuse("src[{}] is {}, but so is dst[{}], and no page can be both read and written", pair, sources.at(pair),
             *writer);
    }
  }
}

FieldTable KvPackSpec::field_table() { return {}; }

Signature KvPackSpec::signature() {
  using enum TensorRole;
  return {{"pages", kInPlace, DType::kUint8, {Extent::free("P"), Extent::free("page_bytes")}},
          {"entries", kMetadata, DType::kInt32, {Extent::free("E"), Extent::fixed("columns", 3)}},
          {"parts", kMetadata, DType::kInt32, {Extent::free("parts"), Extent::fixed("columns", 4)}},
          {"task", kMetadata, DType::kInt64, {Extent::fixed("columns", 4)}},
          {"packed", kInPlace, DType::kUint8, {Extent::free("N")}, kVectorAlignment},
          {"checksum", kInPlace, DType::kUint8, {Extent::fixed("checksum_bytes", 8)}, 8}};
}

void KvPackSpec::check_metadata(const HostMetadata& metadata) {
  const IndexTensor entries = metadata["entries"];
  const IndexTensor parts = metadata["parts"];
  const IndexTensor task = metadata["task"];
  const auto& pages = metadata.call()["pages"].sizes;
  std::int64_t record = 0;
  for (std::int64_t part = 0; part < parts.size(); ++part) {
    if (std::min({parts.at(part, 0), parts.at(part, 1), parts.at(part, 2), parts.at(part, 3) - record}) < 0) {
      refuse("parts[{}] has a negative number, or ends before the part before it", part);
    }
    record = parts.at(part, 3);
  }
  const std::int64_t first = in_range("task[0]", task.at(0), 0, entries.size() * record);
  const std::int64_t room = metadata.call()["packed"].sizes[0] / kVectorAlignment;
  const std::int64_t end = first + in_range("task[1]", task.at(1), 0, std::min(room, entries.size() * record - first));
  if (first == end) return;
  for (std::int64_t entry = first / record; entry * record < end; ++entry) {
    const std::int64_t page = entries.at(entry, 0);
    if (page < 0 || page >= pages[0]) refuse("entries[{}, 0] is {}, but there are {} pages", entry, page, pages[0]);
    const std::int64_t first_row = entries.at(entry, 1);
    const std::int64_t rows = entries.at(entry, 2);
    for (std::int64_t part = 0; part < parts.size(); ++part) {
      const std::int64_t row_bytes = parts.at(part, 1);
      const std::int64_t bytes = std::min(rows * row_bytes, parts.at(part, 2));
      if (first_row < 0 || rows < 0 || parts.at(part, 0) + first_row * row_bytes + bytes > pages[1]) {
        refuse("entries[{}] has {} rows from {} on, which in parts[{}] leave a page of {} bytes", entry, rows,
               first_row, part, pages[1]);
      }
    }
  }
}

}  // namespace kernelgen
