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
      cu_seqlens_(array_lines_, limits.max_step_sequences + 1, 0),
      seq_lens_(array_lines_, limits.max_step_sequences, 0),
      positions_(array_lines_, limits.max_step_tokens, 0),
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
  std::vector<RecurrentGroup> groups;
  for (int group = 0; group < pool_.group_count(); ++group) {
    if (!pool_.retention(group).recurrent) continue;
    groups.push_back(
        {group, {array_lines_, limits_.max_step_sequences, kNoPage}, {array_lines_, limits_.max_step_sequences, 0}});
  }
  return groups;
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
  for (int group = 0; group < pool_.group_count(); ++group) {
    add(group, "cu_seqlens", Role::kOffsets, cu_seqlens_);
    add(group, "cu_seqlens_q", Role::kOffsets, cu_seqlens_);
    add(group, "seq_lens", Role::kOther, seq_lens_);
    add(group, "positions", Role::kOther, positions_);
  }
  for (const auto& [group, line_in_row, slot_mapping] : paged_) {
    add(group, "slot_mapping", Role::kPages, slot_mapping);
    views_[group].emplace("block_table", View(pool_.tensor_device(), buffer_.address(batch_line(0) + line_in_row),
                                              DType::kInt32, {0, table_width_}, row_lines_ * PatchedBuffer::kLineBytes,
                                              origin(group, "block_table", Role::kPages)));
  }
  for (const auto& [group, state_indices, has_state] : recurrent_) {
    add(group, "state_indices", Role::kStates, state_indices);
    add(group, "has_state", Role::kOther, has_state, DType::kBool);
  }
}

void StepTensors::resize(std::int64_t tokens, std::int64_t sequences) {
  padded_tokens_ = tokens;
  for (NamedViews& views : views_) {
    for (auto& [text, view] : views) {
      const std::string_view name = text;
      const bool by_token = name == "positions" || name == "slot_mapping";
      view.resize(by_token ? tokens : sequences + (name.starts_with("cu_seqlens") ? 1 : 0));
    }
  }
}

const kernelgen_tensor* StepTensors::find(int layer, std::string_view name) const {
  const NamedViews& of_step = views(layer);
  if (const auto found = of_step.find(name); found != of_step.end()) return found->second.get();
  return find_view(pool_.tensors(layer), layer, name, of_step);
}

bool StepTensors::has_tensor(std::string_view name) const {
  return std::ranges::any_of(views_, [&](const NamedViews& views) { return views.contains(name); });
}

template <class Action>
void StepTensors::for_each_array(Action action) {
  action(cu_seqlens_);
  action(seq_lens_);
  action(positions_);
  for (PagedGroup& paged : paged_) action(paged.slot_mapping);
  for (RecurrentGroup& recurrent : recurrent_) {
    action(recurrent.state_indices);
    action(recurrent.has_state);
  }
}

void StepTensors::fill_arrays(std::span<const Extension> batch) {
  for_each_array([](auto& array) { array.restart(); });
  own_tokens_ = 0;
  starts_a_sequence_ = false;
  for (const Extension& extension : batch) {
    cu_seqlens_.push(own_tokens_);
    own_tokens_ += extension.new_tokens;
    if (extension.sequence->length == 0 && extension.new_tokens > 0) starts_a_sequence_ = true;
    add_to_arrays(extension);
  }
  cu_seqlens_.pad_with(static_cast<std::int32_t>(own_tokens_));
}

void StepTensors::add_to_arrays(const Extension& extension) {
  const Sequence& sequence = *extension.sequence;
  const std::int64_t page_size = pool_.page_size();
  seq_lens_.push(extension.new_length());
  for (std::int64_t position = sequence.length; position < extension.new_length(); ++position) {
    positions_.push(position);
    for (PagedGroup& paged : paged_) {
      paged.slot_mapping.push(sequence.lists[paged.group].at(position / page_size) * page_size + position % page_size);
    }
  }
  for (auto& [group, state_indices, has_state] : recurrent_) {
    state_indices.push(extension.new_tokens > 0 ? sequence.lists[group].last() : kNoPage);
    has_state.push(sequence.length > 0 ? 1 : 0);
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
void StepTensors::upload(std::span<const Extension> batch, CUstream stream) {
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
