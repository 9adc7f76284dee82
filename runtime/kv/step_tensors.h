#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/kv/patched_buffer.h"
#include "runtime/kv/step_pages.h"

namespace kernelgen::kv {

inline bool has_write_indices(const kernelgen_kv_cache_options& options) {
  return (options.flags & KERNELGEN_KV_CACHE_WRITE_INDICES) != 0;
}

// The metadata that a step's layers read, at fixed addresses on the device.
//
// A row holds one sequence's block tables, of all paged groups. Each sequence has a home row, and each place in the
// batch has a row that the kernels read. A step patches the entries that changed in both; for a sequence that is new at
// its place, it patches the home row and copies that on the device. So the host never resends a long table.
class StepTensors {
 public:
  StepTensors(Pool& pool, const kernelgen_kv_cache_options& limits);

  // The step has taken its pages.
  void upload(const StepPages& step, CUstream stream);
  void resize(std::int64_t tokens, std::int64_t sequences);
  std::vector<const View*> views(int layer) const;
  bool has_tensor(std::string_view name) const;

  // Of the last step.
  std::int64_t own_tokens() const { return own_tokens_; }
  std::int64_t padded_tokens() const { return padded_tokens_; }
  bool starts_a_sequence() const { return starts_a_sequence_; }
  bool has_tree() const { return has_tree_; }
  StateWrites writes() const { return writes_; }

 private:
  struct PagedGroup {
    int group;
    std::int64_t line_in_row;
    StepArray<std::int32_t> slot_mapping;
  };
  struct RecurrentGroup {
    int group;
    StepArray<std::int32_t> state_indices;
    StepArray<std::uint8_t> has_state;
    StepArray<std::int32_t> write_indices;
    StepArray<std::int32_t> checkpoint_indices;
    StepArray<std::int32_t> draft_indices;
    StepArray<std::int32_t> num_accepted;
  };

  std::vector<PagedGroup> paged_groups();
  std::vector<RecurrentGroup> recurrent_groups();
  void make_views();
  template <class Action>
  void for_each_array(Action action);

  std::int64_t batch_line(std::int64_t row) const { return array_lines_ + row * row_lines_; }
  std::int64_t home_line(const Sequence& sequence) const {
    return batch_line(limits_.max_step_sequences + sequence.home_row);
  }
  bool holds_row(const Sequence& sequence, std::int64_t row) const {
    return sequence.batch_row == row && row_holders_[row] == sequence.id;
  }

  void fill_arrays(std::span<const Extension> batch);
  void add_to_arrays(const Extension& extension);
  void add_states(RecurrentGroup& recurrent, const Extension& extension, std::int64_t row) const;
  void add_draft_states(RecurrentGroup& recurrent, const Extension& extension) const;
  void patch_table(const Sequence& sequence, const PagedGroup& paged, std::int64_t row);
  void take_row(Sequence& sequence, std::int64_t row, CUstream stream);

  Pool& pool_;
  kernelgen_kv_cache_options limits_;
  std::int64_t table_width_;
  bool takes_trees_;
  // These two are 0 in a cache without such tensors.
  std::int64_t checkpoint_width_;
  std::int64_t draft_width_;
  // These two count up while the members below are made.
  std::int64_t array_lines_ = 0;
  std::int64_t row_lines_ = 0;
  StepArray<std::int32_t> cu_seqlens_;
  StepArray<std::int32_t> seq_lens_;
  StepArray<std::int32_t> positions_;
  StepArray<std::uint64_t> tree_mask_;
  std::vector<PagedGroup> paged_;
  std::vector<RecurrentGroup> recurrent_;  // one at most
  PatchedBuffer buffer_;
  std::vector<std::int64_t> row_holders_;  // sequences' ids
  std::vector<NamedViews> views_;          // by group
  std::int64_t own_tokens_ = 0;
  std::int64_t padded_tokens_ = 0;
  bool starts_a_sequence_ = false;
  bool has_tree_ = false;
  StateWrites writes_;
};

}  // namespace kernelgen::kv
