#include "specs/paging.h"

#include <algorithm>

#include "specs/shape_check.h"
#include "support/error.h"

namespace kernelgen {

TensorSignature token_indices(std::string_view name) {
  return {.name = name,
          .role = TensorRole::kMetadata,
          .dtype = DType::kInt32,
          .extents = {Extent::free("T")},
          .may_be_wide = true};
}

TensorSignature query_offsets() {
  return {"cu_seqlens_q", TensorRole::kMetadata, DType::kInt32, {Extent::free("B", 1)}};
}

TensorSignature block_table() {
  return {"block_table", TensorRole::kMetadata, DType::kInt32, {Extent::free("B"), Extent::free("max_pages")}};
}

TensorSignature sequence_lengths() { return {"seq_lens", TensorRole::kMetadata, DType::kInt32, {Extent::free("B")}}; }

void PagedCacheCheck::check_read_slots() const {
  const IndexTensor slots = metadata_["slot_mapping"];
  const std::int64_t pages = page_count();
  for (std::int64_t token = 0; token < slots.size(); ++token) {
    if (slots.at(token) >= pages * page_size_) {
      refuse("slot_mapping[{}] is {}, but {} has {} slots ({} pages of {})", token, slots.at(token), cache_,
             pages * page_size_, pages, page_size_);
    }
  }
}

void PagedCacheCheck::check_written_slots() const {
  check_read_slots();
  const IndexTensor slots = metadata_["slot_mapping"];
  WrittenOnce written(slots);
  for (std::int64_t token = 0; token < slots.size(); ++token) {
    if (slots.at(token) >= 0) written.add(token);
  }
}

std::int64_t PagedCacheCheck::checked_length(std::int64_t sequence) const {
  const std::int64_t length = metadata_["seq_lens"].at(sequence);
  const std::int64_t width = metadata_["block_table"].size(1);
  const std::int64_t capacity = std::min(width * page_size_, kMaxCount);
  if (length < 0) refuse("seq_lens[{}] is {}, but a length cannot be negative", sequence, length);
  if (length > capacity) {
    refuse("seq_lens[{}] is {}, but a row of block_table holds {} tokens ({} pages of {})", sequence, length, capacity,
           width, page_size_);
  }
  return length;
}

void PagedCacheCheck::refuse_page(std::string_view place, std::int64_t page, std::int64_t length) const {
  refuse("{} is {}, but {} has {} pages and the sequence's {} tokens need this entry", place, page, cache_,
         page_count(), length);
}

void PagedCacheCheck::check_dense_table() const {
  const IndexTensor table = metadata_["block_table"];
  for (std::int64_t sequence = 0; sequence < table.size(); ++sequence) {
    if (!metadata_.has_queries(sequence)) continue;
    check_pages(
        sequence, checked_length(sequence), [&](std::int64_t entry) { return table.at(sequence, entry); },
        [&](std::int64_t entry) { return formatted("block_table[{}, {}]", sequence, entry); });
  }
}

void PagedCacheCheck::check_listed_positions() const {
  const IndexTensor table = metadata_["block_table"];
  const IndexTensor lengths = metadata_["seq_lens"];
  const std::int64_t pages = page_count();
  for (std::int64_t sequence = 0; sequence < table.size(); ++sequence) {
    if (metadata_.has_queries(sequence)) checked_length(sequence);
  }
  for_each_listed_position(metadata_, [&](auto sequence, auto row, auto column, auto position) {
    const std::int64_t length = lengths.at(sequence);
    if (length == 0) return;  // as engines pad a batch
    if (position >= length) {
      refuse("indices[{}, {}] is {}, but the row's sequence has {} tokens (seq_lens[{}])", row, column, position,
             length, sequence);
    }
    const std::int64_t entry = position / page_size_;
    if (const std::int64_t page = table.at(sequence, entry); page < 0 || page >= pages) {
      refuse_page(formatted("block_table[{}, {}]", sequence, entry), page, length);
    }
  });
}

void PagedCacheCheck::check_pages(std::int64_t sequence, std::int64_t length, const PageAt& page_at,
                                  const PlaceOf& place_of) const {
  const IndexTensor offsets = metadata_["cu_seqlens_q"];
  const std::int64_t queries = offsets.at(sequence + 1) - offsets.at(sequence);
  const std::int64_t pages = page_count();
  const std::int64_t first_key = window_ ? std::max<std::int64_t>(length - queries - *window_ + 1, 0) : 0;
  for (std::int64_t entry = first_key / page_size_; entry * page_size_ < length; ++entry) {
    if (const std::int64_t page = page_at(entry); page < 0 || page >= pages) refuse_page(place_of(entry), page, length);
  }
}

void WrittenOnce::add(std::int64_t entry) {
  const std::int64_t first = writers_.try_emplace(targets_.at(entry), entry).first->second;
  if (first != entry) {
    refuse("{0}[{1}] is {2}, but so is {0}[{3}], and each can be written only once", targets_.name(), entry,
           targets_.at(entry), first);
  }
}

std::optional<std::int64_t> WrittenOnce::writer_of(std::int64_t target) const {
  const auto found = writers_.find(target);
  return found == writers_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace kernelgen
