#include "runtime/kv/sequence_cache.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "runtime/kv/prefix_reuse.h"
#include "specs/shape_check.h"

namespace kernelgen::kv {
namespace {

kernelgen_kv_cache_options checked(kernelgen_kv_cache_options options) {
  constexpr std::int64_t kMostRows = std::int64_t{1} << 24;
  in_range("max_sequences", options.max_sequences, 1, kMostRows);
  in_range("max_length", options.max_length, 1, kMaxCount);
  in_range("max_step_tokens", options.max_step_tokens, 1, kMostRows);
  in_range("max_step_sequences", options.max_step_sequences, 0, options.max_sequences);
  in_range("rewind_margin", options.rewind_margin, 0, kMaxCount);
  in_range("max_draft_tokens", options.max_draft_tokens, 0, DraftTree::kMostTokens);
  constexpr std::uint64_t kKnownFlags = KERNELGEN_KV_CACHE_WRITE_INDICES;
  if ((options.flags & ~kKnownFlags) != 0)
    refuse("options.flags has the unknown bits {:#x}", options.flags & ~kKnownFlags);
  if (options.max_step_sequences == 0) options.max_step_sequences = options.max_sequences;
  return options;
}

}  // namespace

std::shared_ptr<SequenceCache> SequenceCache::create(Pool& pool, const kernelgen_kv_cache_options& options) {
  free_retired(pool.device());
  const DeviceScope scope(pool.device());
  const RelaxedCapture relaxed(*pool.device().driver);
  try {
    return std::make_shared<SequenceCache>(pool.shared_from_this(), options);
  } catch (const DeviceFull&) {
    if (!pool.give_up_idle_slabs()) throw;
    return std::make_shared<SequenceCache>(pool.shared_from_this(), options);
  }
}

SequenceCache::SequenceCache(std::shared_ptr<Pool> pool, const kernelgen_kv_cache_options& options)
    : pool_(std::move(pool)), options_(checked(options)), tensors_(*pool_, options_), transfers_(*pool_) {
  if (tensors_.has_tensor("tree_mask")) transfers_.prepare();
}

void SequenceCache::close() {
  if (step_) abandon();
  clear();
}

Sequence& SequenceCache::find(std::int64_t id) {
  const auto found = sequences_.find(id);
  if (found != sequences_.end()) return found->second;
  refuse("unknown sequence {}: it was {}", id, id >= 0 && id < next_id_ ? "removed" : "never added");
}

Sequence& SequenceCache::find_intact(std::int64_t id) {
  Sequence& sequence = find(id);
  if (sequence.state_lost) {
    refuse(
        "sequence {} lost its recurrent state when a step that updated it in place was abandoned; rewind it to 0 "
        "or remove it",
        id);
  }
  return sequence;
}

void SequenceCache::require_no_step(std::string_view action) const {
  if (step_) refuse("cannot {} while a step is open; commit or abandon it first", action);
}

void SequenceCache::require_free_row() const {
  if (std::ssize(sequences_) < options_.max_sequences) return;
  refuse("the cache holds {} sequences, which is its max_sequences", sequences_.size());
}

Sequence& SequenceCache::new_sequence() {
  require_free_row();
  std::int64_t home_row = std::ssize(sequences_);
  if (!free_home_rows_.empty()) {
    home_row = free_home_rows_.back();
    free_home_rows_.pop_back();
  }
  const std::int64_t id = next_id_++;
  return sequences_.emplace(id, Sequence{id, home_row, std::vector<PageList>(pool_->group_count())}).first->second;
}

void SequenceCache::truncate(Sequence& sequence, std::int64_t length) {
  for (int group = 0; group < pool_->group_count(); ++group) {
    std::vector<Page> dropped;
    sequence.lists[group].drop_from(entries_for(*pool_, group, length), dropped);
    pool_->release(group, dropped, Holder::kCache);
  }
  if (length == 0) touch_prefix(*pool_, sequence);
  forget_tokens(*pool_, sequence, length);
  sequence.length = length;
  sequence.state_lost = false;
}

void SequenceCache::erase(Sequence& sequence) {
  cache_all(*pool_, sequence);
  truncate(sequence, 0);
  free_home_rows_.push_back(sequence.home_row);
  sequences_.erase(sequences_.find(sequence.id));
}

std::vector<const View*> SequenceCache::views(int layer) const {
  std::vector<const View*> views = listed(pool_->tensors(layer));
  std::ranges::copy(tensors_.views(layer), std::back_inserter(views));
  return views;
}

std::int64_t SequenceCache::add(std::span<const Token> prompt, std::string_view salt) {
  const std::lock_guard lock(mutex_);
  if (!prompt.empty()) pool_->check_reusable();
  if (std::ssize(prompt) > options_.max_length) {
    refuse("the prompt has {} tokens, but max_length is {}", prompt.size(), options_.max_length);
  }
  Sequence& sequence = new_sequence();
  sequence.prefix = {std::string(salt), {prompt.begin(), prompt.end()}};
  reuse_prefix(*pool_, sequence, options_.rewind_margin);
  return sequence.id;
}

void SequenceCache::set_tokens(std::int64_t id, std::int64_t start, std::span<const Token> tokens) {
  const std::lock_guard lock(mutex_);
  Sequence& sequence = find(id);
  pool_->check_reusable();
  std::vector<Token>& known = sequence.prefix.tokens;
  if (start < 0 || start > std::ssize(known)) {
    refuse("cannot set the token ids of sequence {} from position {}: it has ids for {} tokens", id, start,
           known.size());
  }
  const auto [fresh, old] = std::mismatch(tokens.begin(), tokens.end(), known.begin() + start, known.end());
  if (fresh == tokens.end()) return;
  if (const std::int64_t position = old - known.begin(); old != known.end() && position < sequence.length) {
    refuse("token {} of sequence {} was computed with the id {}, and cannot become {}; rewind it first", position, id,
           *old, *fresh);
  }
  known.erase(old, known.end());
  known.insert(known.end(), fresh, tokens.end());
  cache_pages(*pool_, sequence);
}

std::int64_t SequenceCache::length(std::int64_t id) {
  const std::lock_guard lock(mutex_);
  return find(id).length;
}

std::int64_t SequenceCache::fork(std::int64_t parent_id) {
  const std::lock_guard lock(mutex_);
  require_no_step("fork a sequence");
  const Sequence& parent = find_intact(parent_id);
  Sequence& child = new_sequence();
  child.length = parent.length;
  child.lists = parent.lists;
  fork_prefix(*pool_, parent, child);
  for (int group = 0; group < pool_->group_count(); ++group) {
    child.lists[group].mark_unsent();
    pool_->share(group, child.lists[group].pages(), Holder::kCache);
  }
  return child.id;
}

void SequenceCache::check_rewind(const Sequence& sequence, int group, std::int64_t length) const {
  if (length == 0 || length == sequence.length) return;
  const Retention& retention = pool_->retention(group);
  if (retention.recurrent) {
    refuse("cannot rewind sequence {} to {} tokens: the recurrent layers hold only the state after all {}", sequence.id,
           length, sequence.length);
  }
  const std::int64_t first_held = sequence.lists[group].first() * pool_->page_size();
  if (retention.first_read(length) < first_held) {
    refuse("cannot rewind sequence {} to {} tokens: {} can go back only to {}, with a rewind_margin of {}", sequence.id,
           length, group_name(retention), first_held + retention.window - 1, options_.rewind_margin);
  }
}

void SequenceCache::rewind(std::int64_t id, std::int64_t length) {
  const std::lock_guard lock(mutex_);
  require_no_step("rewind a sequence");
  Sequence& sequence = length == 0 ? find(id) : find_intact(id);
  if (length < 0 || length > sequence.length) {
    refuse("cannot rewind sequence {} to {} tokens: it has {}", id, length, sequence.length);
  }
  for (int group = 0; group < pool_->group_count(); ++group) check_rewind(sequence, group, length);
  truncate(sequence, length);
}

void SequenceCache::remove(std::int64_t id) {
  const std::lock_guard lock(mutex_);
  require_no_step("remove a sequence");
  erase(find(id));
}

void SequenceCache::clear() {
  const std::lock_guard lock(mutex_);
  require_no_step("clear the cache");
  while (!sequences_.empty()) erase(sequences_.begin()->second);
}

void retire(std::shared_ptr<SequenceCache> cache, Streams streams) {
  const Pool& pool = cache->pool();
  if (!pool.is_inherited()) cache->close();
  retire_object(std::move(cache), pool.device(), pool.is_inherited(), streams);
}

}  // namespace kernelgen::kv
