#include "runtime/kv/step_tensors.h"

#include <algorithm>

namespace kernelgen::kv {
namespace {

constexpr std::int64_t kLineWords = PatchedBuffer::kLineWords;
constexpr std::int64_t kNoSequence = -1;

}  // namespace

StepTensors::StepTensors(Pool& pool, const kernelgen_kv_cache_options& limits)
    : pool_(pool),
      limits_(limits),
      table_width_(ceil_div(limits.max_length, pool.page_size())),
      takes_trees_(limits.max_draft_tokens != 0 && !pool.recurrent_group()),
      checkpoint_width_(pool.checkpoint_tokens() == 0 ? 0 : ceil_div(limits.max_step_tokens, pool.checkpoint_tokens())),
      draft_width_(limits.max_draft_tokens == 0 ? 0 : limits.max_draft_tokens + 1),
      cu_seqlens_(array_lines_, limits.max_step_sequences + 1, 0),
      seq_lens_(array_lines_, limits.max_step_sequences, 0),
      positions_(array_lines_, limits.max_step_tokens, 0),
      tree_mask_(array_lines_, takes_trees_ ? limits.max_step_tokens : 0, 0),
      paged_(paged_groups()),
      recurrent_(recurrent_groups()),
      buffer_(pool, batch_line(limits.max_step_sequences + limits.max_sequences),
              batch_line(limits.max_step_sequences)),
      row_holders_(limits.max_step_sequences, kNoSequence),
      views_(pool.group_count()) {
  make_views();
  resize(limits.max_step_tokens, limits.max_step_sequences);
}

std::vector<StepTensors::PagedGroup> StepTensors::paged_groups() {
  std::vector<PagedGroup> groups;
  for (int group = 0; group < pool_.group_count(); ++group) {
    if (pool_.retention(group).recurrent) continue;
    groups.push_back({group, row_lines_, {array_lines_, limits_.max_step_tokens, kNoPage}});
    row_lines_ += ceil_div(table_width_, kLineWords);
  }
  return groups;
}

std::vector<StepTensors::RecurrentGroup> StepTensors::recurrent_groups() {
  const std::optional<int> group = pool_.recurrent_group();
  if (!group) return {};
  const std::int64_t rows = limits_.max_step_sequences;
  return {{.group = *group,
           .state_indices = {array_lines_, rows, kNoPage},
           .has_state = {array_lines_, rows, 0},
           .write_indices = {array_lines_, has_write_indices(limits_) ? rows : 0, kNoPage},
           .checkpoint_indices = {array_lines_, rows * checkpoint_width_, kNoPage},
           .draft_indices = {array_lines_, rows * draft_width_, kNoPage},
           .num_accepted = {array_lines_, draft_width_ == 0 ? 0 : rows, static_cast<std::int32_t>(draft_width_)}}};
}

void StepTensors::make_views() {
  using Role = Origin::Role;
  const auto origin = [&](int group, const char* name, Role role) {
    const bool of_group = role == Role::kPages || role == Role::kStates;
    return Origin{&pool_, this, name, role, of_group ? group : Origin::kAny};
  };
  const auto add = [&](int group, const char* name, Role role, const auto& array, DType dtype = DType::kInt32) {
    views_[group].emplace(name, View(pool_.tensor_device(), buffer_.address(array.first_line()), dtype, {0},
                                     bytes_of(dtype), origin(group, name, role)));
  };
  const auto add_table = [&](int group, const char* name, Role role, std::int64_t line, std::int64_t width,
                             std::int64_t row_words) {
    views_[group].emplace(name, View(pool_.tensor_device(), buffer_.address(line), DType::kInt32, {0, width},
                                     row_words * bytes_of(DType::kInt32), origin(group, name, role)));
  };
  for (int group = 0; group < pool_.group_count(); ++group) {
    add(group, "cu_seqlens", Role::kOffsets, cu_seqlens_);
    add(group, "cu_seqlens_q", Role::kOffsets, cu_seqlens_);
    add(group, "seq_lens", Role::kOther, seq_lens_);
    add(group, "positions", Role::kOther, positions_);
    if (takes_trees_) add(group, "tree_mask", Role::kOther, tree_mask_, DType::kInt64);
  }
  for (const auto& [group, line_in_row, slot_mapping] : paged_) {
    add(group, "slot_mapping", Role::kPages, slot_mapping);
    add_table(group, "block_table", Role::kPages, batch_line(0) + line_in_row, table_width_, row_lines_ * kLineWords);
  }
  for (const auto& [group, state_indices, has_state, write_indices, checkpoints, drafts, num_accepted] : recurrent_) {
    add(group, "state_indices", Role::kStates, state_indices);
    add(group, "has_state", Role::kOther, has_state, DType::kBool);
    if (has_write_indices(limits_)) add(group, "write_indices", Role::kOther, write_indices);
    if (const std::int64_t width = checkpoint_width_; width != 0) {
      add_table(group, "checkpoint_indices", Role::kOther, checkpoints.first_line(), width, width);
    }
    if (draft_width_ != 0) {
      add_table(group, "draft_indices", Role::kStates, drafts.first_line(), draft_width_, draft_width_);
      add(group, "num_accepted", Role::kOther, num_accepted);
    }
  }
}

void StepTensors::resize(std::int64_t tokens, std::int64_t sequences) {
  padded_tokens_ = tokens;
  for (NamedViews& views : views_) {
    for (auto& [text, view] : views) {
      const std::string_view name = text;
      const bool by_token = name == "positions" || name == "slot_mapping" || name == "tree_mask";
      view.resize(by_token ? tokens : sequences + (view.origin().role == Origin::Role::kOffsets ? 1 : 0));
    }
  }
}

std::vector<const View*> StepTensors::views(int layer) const {
  std::vector<const View*> views = listed(views_[pool_.group_of(layer)]);
  // An append in a shared layer would overwrite the keys of the layer that owns them.
  if (pool_.is_shared(layer))
    std::erase_if(views, [](const View* view) { return view->origin().name == "slot_mapping"; });
  return views;
}

bool StepTensors::has_tensor(std::string_view name) const {
  return std::ranges::any_of(views_, [&](const NamedViews& views) { return views.contains(name); });
}

template <class Action>
void StepTensors::for_each_array(Action action) {
  action(cu_seqlens_);
  action(seq_lens_);
  action(positions_);
  action(tree_mask_);
  for (PagedGroup& paged : paged_) action(paged.slot_mapping);
  for (RecurrentGroup& recurrent : recurrent_) {
    action(recurrent.state_indices);
    action(recurrent.has_state);
    action(recurrent.write_indices);
    action(recurrent.checkpoint_indices);
    action(recurrent.draft_indices);
    action(recurrent.num_accepted);
  }
}

void StepTensors::fill_arrays(std::span<const Extension> batch) {
  for_each_array([](auto& array) { array.restart(); });
  own_tokens_ = 0;
  starts_a_sequence_ = has_tree_ = false;
  for (std::int64_t row = 0; row < std::ssize(batch); ++row) {
    const Extension& extension = batch[row];
    cu_seqlens_.push(own_tokens_);
    own_tokens_ += extension.new_tokens;
    if (extension.start == 0 && extension.new_tokens > 0) starts_a_sequence_ = true;
    if (!extension.tree.is_chain()) has_tree_ = true;
    add_to_arrays(extension);
    for (RecurrentGroup& recurrent : recurrent_) add_states(recurrent, extension, row);
  }
  cu_seqlens_.pad_with(static_cast<std::int32_t>(own_tokens_));
}

void StepTensors::add_to_arrays(const Extension& extension) {
  seq_lens_.push(extension.end());
  for (std::int64_t token = 0; token < extension.new_tokens; ++token) {
    positions_.push(extension.start + extension.tree.depth(token));
    if (takes_trees_) tree_mask_.push(static_cast<std::int64_t>(extension.tree.mask(token)));
    for (PagedGroup& paged : paged_) {
      paged.slot_mapping.push(extension.sequence->lists[paged.group].slot(extension.start + token, pool_.page_size()));
    }
  }
}

void StepTensors::add_states(RecurrentGroup& recurrent, const Extension& extension, std::int64_t row) const {
  recurrent.has_state.push(extension.start > 0 ? 1 : 0);
  if (writes_.drafts) {
    add_draft_states(recurrent, extension);
    return;
  }
  const Page written = extension.new_tokens > 0 ? extension.sequence->lists[recurrent.group].last() : kNoPage;
  const bool reads_start = writes_.write_indices && extension.start > 0 && written != kNoPage;
  recurrent.state_indices.push(reads_start ? extension.start_state : written);
  if (writes_.write_indices) recurrent.write_indices.push(written);
  if (extension.passing_states.empty()) return;
  recurrent.checkpoint_indices.skip_to(row * checkpoint_width_ + extension.first_checkpoint);
  for (const Page state : extension.passing_states) recurrent.checkpoint_indices.push(state);
}

// The start state lies in the last column, which no token writes and num_accepted always names. A sequence that starts
// needs a slot there too, or it would count as padding.
void StepTensors::add_draft_states(RecurrentGroup& recurrent, const Extension& extension) const {
  StepArray<std::int32_t>& table = recurrent.draft_indices;
  const std::int64_t last_column = table.size() + draft_width_ - 1;
  for (const Page state : extension.passing_states) table.push(state);
  table.skip_to(last_column);
  if (extension.new_tokens == 0) {
    table.push(kNoPage);
  } else {
    table.push(extension.start > 0 ? extension.start_state : extension.passing_states.front());
  }
}

void StepTensors::patch_table(const Sequence& sequence, const PagedGroup& paged, std::int64_t row) {
  const PageList& list = sequence.lists[paged.group];
  std::int64_t line = 0;  // never goes back, since two patches for one line would race
  const auto patch_entries = [&](std::int64_t first, std::int64_t end) {
    if (first >= end) return;
    for (line = std::max(line, first / kLineWords); line * kLineWords < end; ++line) {
      PatchedBuffer::Line words{};
      for (std::int64_t word = 0; word < kLineWords; ++word) words[word] = list.at(line * kLineWords + word);
      buffer_.patch(home_line(sequence) + paged.line_in_row + line, words);
      if (holds_row(sequence, row)) buffer_.repeat_patch(batch_line(row) + paged.line_in_row + line);
    }
  };
  patch_entries(list.sent_first(), list.first());
  patch_entries(list.sent_end(), list.end());
}

void StepTensors::take_row(Sequence& sequence, std::int64_t row, CUstream stream) {
  if (!holds_row(sequence, row) && row_lines_ != 0) {
    const Driver& driver = *pool_.device().driver;
    row_holders_[row] = kNoSequence;
    driver.check(driver.copy_on_device_async(buffer_.address(batch_line(row)), buffer_.address(home_line(sequence)),
                                             row_lines_ * PatchedBuffer::kLineBytes, stream),
                 "moving a block table");
  }
  row_holders_[row] = sequence.id;
  sequence.batch_row = row;
  for (PageList& list : sequence.lists) list.mark_sent();
}

// Nothing counts as sent until the driver has taken it, so the step after a failure sends it again.
void StepTensors::upload(const StepPages& step, CUstream stream) {
  const std::span<const Extension> batch = step.batch();
  writes_ = step.writes();
  fill_arrays(batch);
  buffer_.discard_patches();
  for_each_array([&](auto& array) { array.add_patches(buffer_); });
  for (std::int64_t row = 0; row < std::ssize(batch); ++row) {
    for (const PagedGroup& paged : paged_) patch_table(*batch[row].sequence, paged, row);
  }
  buffer_.flush(stream);
  for_each_array([](auto& array) { array.mark_sent(); });
  for (std::int64_t row = 0; row < std::ssize(batch); ++row) take_row(*batch[row].sequence, row, stream);
}

}  // namespace kernelgen::kv
