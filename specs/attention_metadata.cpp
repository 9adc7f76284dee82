#include <algorithm>

#include "specs/attention.h"
#include "specs/shape_check.h"
#include "support/error.h"

namespace kernelgen {
namespace {

std::int64_t span_of(const IndexTensor& offsets, std::int64_t sequence) {
  return offsets.at(sequence + 1) - offsets.at(sequence);
}

// Checks the page numbers that a sequence's queries can reach; the others may be anything.
template <class PageAt, class PlaceOf>
void check_pages(const AttentionSpec& spec, const HostMetadata& metadata, std::int64_t sequence, std::int64_t length,
                 PageAt page_at, PlaceOf place_of) {
  const std::int64_t queries = span_of(metadata["cu_seqlens_q"], sequence);
  if (queries == 0) return;
  const std::int64_t pages = metadata.call()["k_cache"].sizes[0];
  const std::int64_t first_key =
      spec.sliding_window ? std::max<std::int64_t>(length - queries - *spec.sliding_window + 1, 0) : 0;
  for (std::int64_t entry = first_key / *spec.page_size; entry * *spec.page_size < length; ++entry) {
    if (const std::int64_t page = page_at(entry); page < 0 || page >= pages) {
      refuse("{} is {}, but k_cache has {} pages and the sequence's {} tokens need this entry", place_of(entry), page,
             pages, length);
    }
  }
}

void check_dense_table(const AttentionSpec& spec, const HostMetadata& metadata) {
  const IndexTensor lengths = metadata["seq_lens"];
  const IndexTensor table = metadata["block_table"];
  const std::int64_t capacity = table.size(1) * *spec.page_size;
  for (std::int64_t sequence = 0; sequence < lengths.size(); ++sequence) {
    const std::int64_t length = lengths.at(sequence);
    if (length < 0) refuse("seq_lens[{}] is {}, but a length cannot be negative", sequence, length);
    if (length > capacity) {
      refuse("seq_lens[{}] is {}, but a row of block_table holds {} tokens ({} pages of {})", sequence, length,
             capacity, table.size(1), *spec.page_size);
    }
    check_pages(
        spec, metadata, sequence, length, [&](std::int64_t entry) { return table.at(sequence, entry); },
        [&](std::int64_t entry) { return formatted("block_table[{}, {}]", sequence, entry); });
  }
}

std::int64_t checked_csr_length(const HostMetadata& metadata, std::int64_t sequence, std::int64_t page_size) {
  const std::int64_t pages = span_of(metadata["kv_indptr"], sequence);
  if (pages == 0) return 0;
  const std::int64_t last = metadata["kv_last_page_len"].at(sequence);
  if (last < 1 || last > page_size) {
    refuse("kv_last_page_len[{}] is {}, but must be from 1 to the page_size, {}", sequence, last, page_size);
  }
  const std::int64_t length = (pages - 1) * page_size + last;
  if (length > kMaxCount) {
    refuse("kv_indptr[{}] gives sequence {} a length of {} tokens, but the limit is {}", sequence + 1, sequence, length,
           kMaxCount);
  }
  return length;
}

void check_csr_table(const AttentionSpec& spec, const HostMetadata& metadata) {
  metadata.check_offsets("kv_indptr", "kv_indices");
  const IndexTensor offsets = metadata["kv_indptr"];
  const IndexTensor pages = metadata["kv_indices"];
  for (std::int64_t sequence = 0; sequence + 1 < offsets.size(); ++sequence) {
    const std::int64_t first = offsets.at(sequence);
    check_pages(
        spec, metadata, sequence, checked_csr_length(metadata, sequence, *spec.page_size),
        [&](std::int64_t entry) { return pages.at(first + entry); },
        [&](std::int64_t entry) { return formatted("kv_indices[{}]", first + entry); });
  }
}

void check_tree_sizes(const IndexTensor& offsets) {
  for (std::int64_t sequence = 0; sequence + 1 < offsets.size(); ++sequence) {
    if (span_of(offsets, sequence) <= AttentionSpec::kMostTreeTokens) continue;
    refuse("cu_seqlens_q[{}] is {}, so sequence {} has {} new tokens, but tree_mask allows {}", sequence + 1,
           offsets.at(sequence + 1), sequence, span_of(offsets, sequence), AttentionSpec::kMostTreeTokens);
  }
}

}  // namespace

void AttentionSpec::check_metadata(const HostMetadata& metadata) const {
  metadata.check_offsets("cu_seqlens_q", "q");
  if (tree_mask) check_tree_sizes(metadata["cu_seqlens_q"]);
  if (!page_size) {
    metadata.check_offsets("cu_seqlens_k", "k");
  } else if (csr_table) {
    check_csr_table(*this, metadata);
  } else {
    check_dense_table(*this, metadata);
  }
}

}  // namespace kernelgen
