#include "runtime/kv/step_pages.h"

#include <algorithm>
#include <utility>

#include "runtime/kv/prefix_reuse.h"

namespace kernelgen::kv {

StepPages::StepPages(Pool& pool, std::vector<Extension> batch, StateWrites writes)
    : pool_(pool),
      batch_(std::move(batch)),
      writes_(writes),
      replacements_(pool.group_count()),
      counts_(pool.group_count()) {
  for (int group = 0; group < pool.group_count(); ++group) {
    if (drafts_states(group)) {
      for (const Extension& extension : batch_) counts_[group] += extension.new_tokens;
      continue;
    }
    replacements_[group].sequences = sequences_to_copy(group);
    counts_[group] = std::ssize(replacements_[group].sequences);
    for (const Extension& extension : batch_) {
      counts_[group] += entries_for(pool, group, extension.end()) - extension.sequence->lists[group].end();
    }
  }
}

std::vector<Sequence*> StepPages::sequences_to_copy(int group) const {
  const bool recurrent = pool_.retention(group).recurrent;
  const auto last_page = [group](const Sequence* sequence) { return sequence->lists[group].last(); };
  std::vector<Sequence*> writers;
  writers.reserve(batch_.size());
  for (const Extension& extension : batch_) {
    const bool continues_page = extension.start > 0 && (recurrent || extension.start % pool_.page_size() != 0);
    if (extension.new_tokens > 0 && continues_page) writers.push_back(extension.sequence);
  }
  if (recurrent && !writes_.in_place) return writers;
  pool_.with_references(group, [&](const auto& references) {
    std::erase_if(writers, [&](const Sequence* writer) { return references(last_page(writer)) == 1; });
  });
  // With write_indices, the others read a shared state during the step.
  if (writers.empty() || (recurrent && writes_.write_indices)) return writers;

  // If all who hold a page write to it, the longest may keep it: it writes past what any of them could go back to.
  std::ranges::sort(writers, {}, [&](const Sequence* each) { return std::pair(last_page(each), each->length); });
  std::vector<Sequence*> copiers;
  pool_.with_references(group, [&](const auto& references) {
    for (auto first = writers.begin(); first != writers.end();) {
      const auto end = std::ranges::upper_bound(first, writers.end(), last_page(*first), {}, last_page);
      const bool all_write = end - first == references(last_page(*first));
      copiers.insert(copiers.end(), first, all_write ? end - 1 : end);
      first = end;
    }
  });
  return copiers;
}

// Those that could be cached. One at the step's end is needless if the next step will leave that state as it is.
std::int64_t StepPages::checkpoints_of(const Extension& extension) const {
  const std::int64_t with_ids = std::ssize(extension.sequence->prefix.tokens) - extension.start;
  const std::int64_t tokens = std::min(with_ids, extension.new_tokens - (writes_.in_place ? 0 : 1));
  return tokens > 0 && pool_.checkpoint_tokens() != 0 ? tokens / pool_.checkpoint_tokens() : 0;
}

std::int64_t StepPages::passing_states_of(const Extension& extension, std::int64_t most_checkpoints) const {
  return writes_.drafts ? extension.new_tokens : std::min(checkpoints_of(extension), most_checkpoints);
}

std::vector<std::int64_t> StepPages::counts_with(std::int64_t most_checkpoints) const {
  std::vector<std::int64_t> counts = counts_;
  for (const Extension& extension : batch_) {
    counts[pool_.recurrent_group().value()] += passing_states_of(extension, most_checkpoints);
  }
  return counts;
}

void StepPages::take(CUstream stream) {
  std::int64_t most_checkpoints = 0;
  if (pool_.checkpoint_tokens() != 0 && !writes_.drafts) {
    for (const Extension& extension : batch_) most_checkpoints = std::max(most_checkpoints, checkpoints_of(extension));
    while (most_checkpoints > 0 && !pool_.can_take(counts_with(most_checkpoints))) most_checkpoints /= 2;
    if (most_checkpoints > 0) counts_ = counts_with(most_checkpoints);
  }
  const std::vector<std::vector<Page>> pages = pool_.take(counts_, Holder::kCache, stream);
  for (int group = 0; group < pool_.group_count(); ++group) {
    if (pool_.retention(group).recurrent) {
      hand_out_states(group, pages[group], most_checkpoints);
    } else {
      hand_out(group, pages[group]);
    }
  }
}

void StepPages::hand_out(int group, std::span<const Page> pages) {
  auto next = pages.begin();
  auto& [sequences, originals, copies] = replacements_[group];
  for (Sequence* sequence : sequences) {
    PageList& list = sequence->lists[group];
    list.drop_from(list.end() - 1, originals);
    list.append(copies.emplace_back(*next++));
  }
  for (const Extension& extension : batch_) {
    PageList& list = extension.sequence->lists[group];
    while (list.end() < entries_for(pool_, group, extension.end())) list.append(*next++);
  }
}

void StepPages::hand_out_states(int group, std::span<const Page> states, std::int64_t most_checkpoints) {
  passing_states_.assign(states.begin(), states.end());
  std::size_t taken = 0;
  for (Extension& extension : batch_) {
    const std::int64_t count = passing_states_of(extension, most_checkpoints);
    extension.start_state = extension.sequence->lists[group].last();
    extension.passing_states = std::span(passing_states_).subspan(taken, count);
    // The latest checkpoints save the most work.
    extension.first_checkpoint = checkpoints_of(extension) - count;
    taken += count;
  }
  passing_states_.resize(taken);
  if (!writes_.drafts) hand_out(group, states.subspan(taken));
}

void StepPages::queue_copies(CUstream stream) const {
  for (int group = 0; group < pool_.group_count(); ++group) {
    const auto& [sequences, originals, copies] = replacements_[group];
    if (copies.empty() || (pool_.retention(group).recurrent && writes_.write_indices)) continue;
    pool_.copy(group, originals, copies, stream);
  }
}

// What it drops joins the replaced pages.
void StepPages::drop_rejected(int group) {
  std::vector<Page>& dropped = replacements_[group].originals;
  for (const Extension& extension : batch_) {
    PageList& list = extension.sequence->lists[group];
    if (drafts_states(group) && extension.kept.count > 0) {
      const auto state = extension.passing_states.subspan(extension.kept.count - 1, 1);
      pool_.share(group, state, Holder::kCache);
      list.drop_from(0, dropped);
      list.append(state.front());
    } else if (extension.kept.count < extension.new_tokens) {
      list.drop_from(entries_for(pool_, group, extension.sequence->length), dropped);
    }
  }
}

void StepPages::cache_states(int group, const Extension& extension) const {
  Sequence& sequence = *extension.sequence;
  const bool start_is_intact = extension.start_state != sequence.lists[group].last();
  if (start_is_intact && state_is_due(pool_, sequence, extension.start)) {
    cache_state(pool_, sequence, extension.start, extension.start_state);
  }
  if (writes_.drafts) return;
  std::int64_t checkpoints = extension.first_checkpoint;
  for (const Page state : extension.passing_states) {
    cache_state(pool_, sequence, extension.start + ++checkpoints * pool_.checkpoint_tokens(), state);
  }
}

void StepPages::commit() {
  for (const Extension& extension : batch_) extension.sequence->length = extension.start + extension.kept.count;
  const auto rejects = [](const Extension& extension) { return extension.kept.count < extension.new_tokens; };
  if (writes_.drafts || std::ranges::any_of(batch_, rejects)) {
    for (int group = 0; group < pool_.group_count(); ++group) drop_rejected(group);
  }
  const std::optional<int> recurrent = pool_.recurrent_group();
  for (const Extension& extension : batch_) {
    Sequence& sequence = *extension.sequence;
    if (sequence.prefix.tokens.empty()) continue;
    if (rejects(extension)) forget_tokens(pool_, sequence, extension.start + extension.kept.in_place());
    cache_pages(pool_, sequence);
    if (recurrent) cache_states(*recurrent, extension);
  }
  for (int group = 0; group < pool_.group_count(); ++group) {
    pool_.release(group, replacements_[group].originals, Holder::kCache);
  }
  if (recurrent) pool_.release(*recurrent, passing_states_, Holder::kCache);
}

void StepPages::undo() {
  for (int group = 0; group < pool_.group_count(); ++group) {
    std::vector<Page> taken = pool_.retention(group).recurrent ? passing_states_ : std::vector<Page>();
    for (const Extension& extension : batch_) {
      extension.sequence->lists[group].drop_from(entries_for(pool_, group, extension.start), taken);
    }
    const auto& [sequences, originals, copies] = replacements_[group];
    for (std::size_t index = 0; index < sequences.size(); ++index) {
      PageList& list = sequences[index]->lists[group];
      list.drop_from(list.end() - 1, taken);
      list.append(originals[index]);
    }
    pool_.release(group, taken, Holder::kCache);
  }
}

}  // namespace kernelgen::kv
