// A sequence cache's steps: checking and beginning one, and keeping all, some or none of its tokens.
#include <algorithm>
#include <utility>

#include "runtime/kv/prefix_reuse.h"
#include "runtime/kv/sequence_cache.h"

namespace kernelgen::kv {
namespace {

// The size of the step's tensors along one dimension.
std::int64_t padded(std::string_view unit, std::int64_t own, std::int64_t asked, std::int64_t most) {
  if (own > most) refuse("the step has {} {}, but max_step_{} is {}", own, unit, unit, most);
  if (asked == 0) return own;
  if (asked < own || asked > most) {
    refuse("padded_{} is {}, but must be from the step's own {} to max_step_{}, {}", unit, asked, own, unit, most);
  }
  return asked;
}

std::int64_t tokens_of(std::span<const Extension> batch) {
  std::int64_t tokens = 0;
  for (const Extension& extension : batch) tokens += extension.new_tokens;
  return tokens;
}

}  // namespace

void SequenceCache::check_once(Sequence& sequence, std::string_view list) const {
  if (std::exchange(sequence.last_named, lists_read_) == lists_read_) {
    refuse("{} names sequence {} twice", list, sequence.id);
  }
}

void SequenceCache::check_drafts(const Extension& extension, bool drafts) const {
  const std::int64_t id = extension.sequence->id;
  if (!extension.tree.is_chain()) {
    if (pool_->recurrent_group()) refuse("sequence {} has a tree of drafts, but recurrent layers take only chains", id);
    for (int group = 0; group < pool_->group_count(); ++group) transfers_.check_movable(group);
  }
  if (drafts && pool_->recurrent_group() && extension.new_tokens > options_.max_draft_tokens) {
    refuse("sequence {} has {} new tokens in a step of drafts, but max_draft_tokens is {}", id, extension.new_tokens,
           options_.max_draft_tokens);
  }
}

std::vector<Extension> SequenceCache::checked_batch(const kernelgen_kv_step& step) {
  ++lists_read_;
  std::vector<Extension> batch;
  batch.reserve(std::min(step.extension_count, sequences_.size()));
  const bool drafts = (step.flags & KERNELGEN_KV_STEP_DRAFTS) != 0;
  const std::int32_t* parents = step.parents;
  for (const auto& [id, new_tokens] : std::span(step.extensions, step.extension_count)) {
    Sequence& sequence = find_intact(id);
    check_once(sequence, "the step");
    if (new_tokens < 0) refuse("new_tokens is {} for sequence {}, but cannot be negative", new_tokens, id);
    if (new_tokens > options_.max_length - sequence.length) {
      refuse("sequence {} has {} tokens, so {} more would take positions past the max_length of {}", id,
             sequence.length, new_tokens, options_.max_length);
    }
    Extension& extension = batch.emplace_back(Extension{&sequence, sequence.length, new_tokens});
    if (parents != nullptr) {
      extension.tree = DraftTree(id, {parents, parents + new_tokens}, options_.max_draft_tokens);
      parents += new_tokens;
    }
    if (drafts || parents != nullptr) check_drafts(extension, drafts);
  }
  return batch;
}

StepPages SequenceCache::planned(const kernelgen_kv_step& step) {
  constexpr std::uint64_t kKnownFlags = KERNELGEN_KV_STEP_STATE_IN_PLACE | KERNELGEN_KV_STEP_DRAFTS;
  if ((step.flags & ~kKnownFlags) != 0) refuse("step.flags has the unknown bits {:#x}", step.flags & ~kKnownFlags);
  const bool drafts = (step.flags & KERNELGEN_KV_STEP_DRAFTS) != 0;
  if (drafts && pool_->recurrent_group() && options_.max_draft_tokens == 0) {
    refuse("a step of drafts with recurrent layers needs a cache with max_draft_tokens");
  }
  const bool in_place = (step.flags & KERNELGEN_KV_STEP_STATE_IN_PLACE) != 0 && !drafts;
  return {*pool_, checked_batch(step), {drafts, in_place, has_write_indices(options_)}};
}

bool SequenceCache::fits(const kernelgen_kv_step& step) {
  const std::lock_guard lock(mutex_);
  require_no_step("ask whether a step fits");
  const StepPages pages = planned(step);
  return tokens_of(pages.batch()) <= options_.max_step_tokens &&
         std::ssize(pages.batch()) <= options_.max_step_sequences && pages.fits();
}

void SequenceCache::begin(const kernelgen_kv_step& step) {
  const std::lock_guard lock(mutex_);
  require_no_step("begin a step");
  StepPages pages = planned(step);
  const auto tokens = padded("tokens", tokens_of(pages.batch()), step.padded_tokens, options_.max_step_tokens);
  const auto sequences =
      padded("sequences", std::ssize(pages.batch()), step.padded_sequences, options_.max_step_sequences);

  const DeviceScope scope(pool_->device());
  auto* const stream = static_cast<CUstream>(step.stream);
  const std::optional<StreamOrder::StreamId> stream_id = pool_->use_stream(stream);
  if (!stream_id) {
    refuse("a step cannot begin while the stream is being captured; begin it first, and capture only the layers");
  }
  pages.take(stream);
  try {
    pages.queue_copies(stream);
    tensors_.upload(pages, stream);
  } catch (...) {
    pages.undo();
    throw;
  }
  tensors_.resize(tokens, sequences);
  step_.emplace(std::move(pages));
  step_stream_ = *stream_id;
}

StepPages& SequenceCache::open_step(std::string_view action) {
  if (!step_) refuse("there is no open step to {}", action);
  return *step_;
}

StepPages SequenceCache::end_step(std::string_view action) {
  StepPages step = std::move(open_step(action));
  step_.reset();
  pool_->order().note_work_on(step_stream_);
  return step;
}

void SequenceCache::choose_kept(StepPages& step, std::span<const kernelgen_kv_kept> kept) {
  const std::span<Extension> batch = step.batch();
  for (Extension& extension : batch) extension.kept = {extension.new_tokens};
  ++lists_read_;
  for (const auto& [id, count, tokens] : kept) {
    Sequence& sequence = find(id);
    check_once(sequence, "the list of tokens to keep");
    const std::int64_t row = sequence.batch_row;
    if (row < 0 || row >= std::ssize(batch) || batch[row].sequence != &sequence) {
      refuse("cannot keep tokens of sequence {}: it is not in the step", id);
    }
    batch[row].kept = {count, tokens};
  }
  if (kept.empty() && !tensors_.has_tree()) return;
  for (const Extension& extension : batch) {
    const std::int64_t id = extension.sequence->id;
    check_branch(id, extension.tree, extension.new_tokens, extension.kept);
    if (extension.kept.count < extension.new_tokens && pool_->recurrent_group() && !step.writes().drafts) {
      refuse(
          "cannot keep {} of the {} new tokens of sequence {}: recurrent layers can do that only in a step of drafts",
          extension.kept.count, extension.new_tokens, id);
    }
  }
}

// A tree's tokens were written in their order, and those that are kept move to the positions of their depths.
void SequenceCache::move_branches(std::span<const Extension> batch, CUstream stream) {
  for (int group = 0; group < pool_->group_count(); ++group) {
    std::vector<TokenMove> moves;
    for (const Extension& extension : batch) {
      const auto slot = [&](std::int64_t token) {
        return static_cast<std::int32_t>(
            extension.sequence->lists[group].slot(extension.start + token, pool_->page_size()));
      };
      for (std::int64_t depth = extension.kept.in_place(); depth < extension.kept.count; ++depth) {
        moves.push_back({slot(extension.kept.at(depth)), slot(depth)});
      }
    }
    if (moves.empty()) return;
    if (!pool_->use_stream(stream)) refuse("a tree's branch cannot be kept while the stream is being captured");
    const DeviceScope scope(pool_->device());
    transfers_.move_tokens(group, moves, stream);
  }
}

void SequenceCache::release_behind_window(int group, std::span<const Extension> batch) {
  std::vector<Page> dropped;
  for (const Extension& extension : batch) {
    Sequence& sequence = *extension.sequence;
    const std::int64_t first_kept = pool_->retention(group).first_read(sequence.length - options_.rewind_margin);
    sequence.lists[group].drop_before(first_kept / pool_->page_size(), dropped);
  }
  pool_->release(group, dropped, Holder::kCache);
}

void SequenceCache::commit(std::span<const kernelgen_kv_kept> kept, CUstream stream) {
  const std::lock_guard lock(mutex_);
  choose_kept(open_step("commit"), kept);
  if (tensors_.has_tree()) move_branches(open_step("commit").batch(), stream);
  StepPages step = end_step("commit");
  step.commit();
  for (int group = 0; group < pool_->group_count(); ++group) {
    if (pool_->retention(group).window != 0) release_behind_window(group, step.batch());
  }
}

void SequenceCache::abandon() {
  const std::lock_guard lock(mutex_);
  StepPages step = end_step("abandon");
  step.undo();
  const bool loses_states = pool_->recurrent_group() && step.writes().in_place;
  for (const Extension& extension : step.batch()) {
    extension.sequence->state_lost = loses_states && extension.start > 0 && extension.new_tokens > 0;
    if (step.writes().drafts || !extension.tree.is_chain()) forget_tokens(*pool_, *extension.sequence, extension.start);
  }
}

}  // namespace kernelgen::kv
