#pragma once

#include <kernelgen/kv.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/kv/offload.h"
#include "runtime/kv/sequence.h"
#include "runtime/kv/step_tensors.h"
#include "runtime/kv/transfer.h"

namespace kernelgen::kv {

// What stands behind a kernelgen_kv_cache; the members are the C functions of the same names. Thread-safe. Its
// steps are in sequence_cache_steps.cpp, and saving and restoring in sequence_cache_offload.cpp.
class SequenceCache {
 public:
  static std::shared_ptr<SequenceCache> create(Pool& pool, const kernelgen_kv_cache_options& options);

  // For create(). The device's context must be current.
  SequenceCache(std::shared_ptr<Pool> pool, const kernelgen_kv_cache_options& options);
  SequenceCache(const SequenceCache&) = delete;
  SequenceCache& operator=(const SequenceCache&) = delete;

  Pool& pool() const { return *pool_; }

  std::int64_t add(std::span<const Token> prompt, std::string_view salt);
  void set_tokens(std::int64_t id, std::int64_t start, std::span<const Token> tokens);
  std::int64_t length(std::int64_t id);
  std::int64_t fork(std::int64_t parent_id);
  void rewind(std::int64_t id, std::int64_t length);
  void remove(std::int64_t id);
  void clear();

  std::size_t saved_size(std::int64_t id);
  void save(std::int64_t id, std::span<std::byte> to, CUstream stream);
  std::int64_t restore(std::span<const std::byte> saved, CUstream stream);

  bool fits(const kernelgen_kv_step& step);
  void begin(const kernelgen_kv_step& step);
  void commit(std::span<const kernelgen_kv_kept> kept, CUstream stream);
  void abandon();
  // Gives all pages back, even those of an open step.
  void close();
  const StepTensors& step_tensors() const { return tensors_; }
  // The layer's tensors, both the pool's and the step's.
  std::vector<const View*> views(int layer) const;

 private:
  Sequence& find(std::int64_t id);
  Sequence& find_intact(std::int64_t id);
  void require_free_row() const;
  Sequence& new_sequence();
  void truncate(Sequence& sequence, std::int64_t length);
  void erase(Sequence& sequence);
  void check_rewind(const Sequence& sequence, int group, std::int64_t length) const;
  void check_once(Sequence& sequence, std::string_view list) const;
  std::vector<Extension> checked_batch(const kernelgen_kv_step& step);
  void check_drafts(const Extension& extension, bool drafts) const;
  StepPages planned(const kernelgen_kv_step& step);
  void choose_kept(StepPages& step, std::span<const kernelgen_kv_kept> kept);
  void move_branches(std::span<const Extension> batch, CUstream stream);
  void release_behind_window(int group, std::span<const Extension> batch);
  void require_no_step(std::string_view action) const;
  StepPages& open_step(std::string_view action);
  StepPages end_step(std::string_view action);

  std::shared_ptr<Pool> pool_;
  kernelgen_kv_cache_options options_;
  StepTensors tensors_;
  Transfers transfers_;
  SavedFormat saved_format_{*pool_, transfers_};
  std::unordered_map<std::int64_t, Sequence> sequences_;
  std::vector<std::int64_t> free_home_rows_;  // among those that have been in use
  std::int64_t next_id_ = 0;
  std::int64_t lists_read_ = 0;
  std::optional<StepPages> step_;
  StreamOrder::StreamId step_stream_ = 0;
  std::mutex mutex_;
};

// Its pages go back at once. Its tables are freed as a pool is.
void retire(std::shared_ptr<SequenceCache> cache, Streams streams);

}  // namespace kernelgen::kv
