// Saving a cache's sequence to the host, and restoring it.
#include <utility>

#include "runtime/kv/prefix_reuse.h"
#include "runtime/kv/sequence_cache.h"

namespace kernelgen::kv {
namespace {

SequenceHeader header_of(const Sequence& sequence) {
  SequenceHeader header{sequence.length, {}, sequence.prefix.salt, sequence.prefix.tokens};
  for (const PageList& list : sequence.lists) header.first_entries.push_back(list.first());
  return header;
}

StreamOrder::StreamId use_stream(Pool& pool, CUstream stream, std::string_view action) {
  const std::optional<StreamOrder::StreamId> id = pool.use_stream(stream);
  if (!id) refuse("cannot {} a sequence while the stream is being captured", action);
  return *id;
}

void require_room(Pool& pool, std::span<const std::int64_t> counts) {
  if (pool.can_take(counts)) return;
  std::vector<std::string> needs;
  needs.reserve(counts.size());
  for (int group = 0; group < pool.group_count(); ++group) {
    const kernelgen_kv_usage usage = pool.usage(group);
    needs.push_back(formatted("{} in {}, which have {} free or evictable", counts[group],
                              group_name(pool.retention(group)), usage.free_pages + usage.evictable_pages));
  }
  fail(ErrorKind::kOutOfMemory, "the saved sequence does not fit the KV pool's budget; it needs pages: {}",
       joined(needs, "; "));
}

}  // namespace

std::size_t SequenceCache::saved_size(std::int64_t id) {
  const std::lock_guard lock(mutex_);
  return saved_format_.total_bytes(header_of(find_intact(id)));
}

void SequenceCache::save(std::int64_t id, std::span<std::byte> to, CUstream stream) {
  const std::lock_guard lock(mutex_);
  require_no_step("save a sequence");
  const Sequence& sequence = find_intact(id);
  const SequenceHeader header = header_of(sequence);
  if (const std::size_t bytes = saved_format_.total_bytes(header); to.size() < bytes) {
    refuse("saving sequence {} takes {} bytes, but the destination has {}", id, bytes, to.size());
  }
  std::vector<std::vector<Page>> pages;
  pages.reserve(sequence.lists.size());
  for (const PageList& list : sequence.lists) pages.push_back(list.pages());
  const StreamOrder::StreamId stream_id = use_stream(*pool_, stream, "save");
  transfers_.save(saved_format_.encode(header), saved_format_.entries(header, pages), to.data(), stream);
  pool_->order().note_work_on(stream_id);
}

// The checksum reads every byte, so it is the last check: a scheduler may retry a restore that does not fit.
std::int64_t SequenceCache::restore(std::span<const std::byte> saved, CUstream stream) {
  const std::lock_guard lock(mutex_);
  require_no_step("restore a sequence");
  const StreamOrder::StreamId stream_id = use_stream(*pool_, stream, "restore");
  transfers_.wait_for_saves(saved);
  SequenceHeader header = saved_format_.decode(saved);
  if (header.length > options_.max_length) {
    refuse("the saved sequence has {} tokens, but max_length is {}", header.length, options_.max_length);
  }
  require_free_row();
  const std::vector<std::int64_t> counts = saved_format_.page_counts(header);
  require_room(*pool_, counts);
  const std::byte* const records = SavedFormat::checked_records(saved);
  transfers_.prepare();

  const std::vector<std::vector<Page>> pages = pool_->take(counts, Holder::kCache, stream);
  try {
    transfers_.restore(records, saved_format_.entries(header, pages), stream);
  } catch (...) {
    for (int group = 0; group < pool_->group_count(); ++group) pool_->release(group, pages[group], Holder::kCache);
    throw;
  }
  pool_->order().note_work_on(stream_id);

  Sequence& sequence = new_sequence();
  sequence.length = header.length;
  sequence.prefix = {std::move(header.salt), std::move(header.token_ids)};
  for (int group = 0; group < pool_->group_count(); ++group) {
    sequence.lists[group] = PageList(header.first_entries[group], pages[group]);
  }
  cache_pages(*pool_, sequence);
  return sequence.id;
}

}  // namespace kernelgen::kv
