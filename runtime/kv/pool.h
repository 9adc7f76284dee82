#pragma once

#include <kernelgen/kv.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "runtime/kv/pages.h"
#include "runtime/kv/prefix_tree.h"
#include "runtime/kv/streams.h"
#include "runtime/kv/tensors.h"
#include "runtime/launch/engine.h"
#include "support/fork.h"

namespace kernelgen::kv {

// What stands behind a kernelgen_kv_pool. Thread-safe. How it finds room for pages is in pool_room.cpp.
//
// A group has one range of addresses, and a page holds that page of all its layers, side by side. So the driver's
// granularity is paid once a group, not once a layer, and a page is copied in one piece.
class Pool : public std::enable_shared_from_this<Pool> {
 public:
  Pool(std::shared_ptr<Engine> engine, kernelgen_device device, const std::vector<Layer>& layers,
       std::int64_t page_size, std::int64_t budget_bytes);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  Engine& engine() const { return *engine_; }
  kernelgen_device tensor_device() const { return tensor_device_; }
  Device device() const { return device_; }
  std::int64_t page_size() const { return page_size_; }
  int group_count() const { return static_cast<int>(groups_.size()); }
  const Retention& retention(int group) const { return groups_[group].retention; }
  std::optional<int> recurrent_group() const { return recurrent_group_; }
  // How far apart the recurrent layers write checkpoints, or 0.
  std::int64_t checkpoint_tokens() const { return checkpoint_tokens_; }

  int layer_count() const { return static_cast<int>(layers_.size()); }
  int group_of(int layer) const { return checked_layer(layer).group; }
  // Whether its tensors are those of an earlier layer.
  bool is_shared(int layer) const { return checked_layer(layer).owner != layer; }
  const NamedViews& tensors(int layer) const { return layers_[checked_layer(layer).owner].tensors; }

  // Whether this process is a forked child of the one that made the pool. Nothing else may be called then.
  bool is_inherited() const { return process_generation() != generation_; }
  void check_process() const;

  StreamOrder& order() { return order_; }
  std::optional<StreamOrder::StreamId> use_stream(CUstream stream);
  // From now on another library may touch any page, on streams that the pool is not told of.
  void note_view() { has_views_ = true; }

  // counts[g] pages of each group g, or none at all. It evicts only if the budget has no room. The caller has called
  // use_stream().
  std::vector<std::vector<Page>> take(std::span<const std::int64_t> counts, Holder holder, CUstream stream);
  // Whether the budget has room for them, once cached pages are evicted.
  bool can_take(std::span<const std::int64_t> counts);
  std::vector<Page> allocate(int group, std::int64_t count, CUstream stream);
  void share(int group, std::span<const Page> pages, Holder holder);
  void release(int group, std::span<const Page> pages, Holder holder);
  void copy(int group, std::span<const Page> from, std::span<const Page> to, CUstream stream);
  void trim(CUstream stream);
  // Gives all idle slabs back to the device, and says whether there were any.
  bool give_up_idle_slabs();
  // Gives `action` a function that counts a page's references. Being cached is one, so such a page is copied on write.
  template <class Action>
  void with_references(int group, Action action) const {
    const std::lock_guard lock(mutex_);
    action([&](Page page) { return groups_[group].pages.count(page) + (prefixes_->holds(group, page) ? 1 : 0); });
  }
  kernelgen_kv_usage usage(int group) const;

  // Refuses a model in which a prefix's ids do not decide its keys.
  void check_reusable() const;
  // Matches all of a prompt but its last token, and takes a cache's reference to each page of the match.
  PrefixTree::Match take_prefix(std::string_view salt, std::span<const Token> prompt, std::int64_t rewind_margin);
  template <class Action>
  void with_prefixes(Action action) {
    const std::lock_guard lock(mutex_);
    action(*prefixes_);
  }
  void evict_all();

 private:
  struct Group {
    Retention retention;
    std::int64_t page_bytes = 0;
    std::int64_t most_pages = 0;
    std::unique_ptr<PageMemory> memory;
    PageReferences pages;
    std::int64_t growths = 0;
  };
  using Choices = std::vector<PageMemory::Choice>;  // by group
  // The pages that would be taken if nothing were evicted.
  struct Plan {
    Choices choices;
    std::vector<std::int64_t> missing;  // pages, by group

    bool suffices() const;
  };
  struct PlacedLayer {
    int group;
    int owner;
    NamedViews tensors;
  };

  void add_layer(const Layer& layer);
  void reserve_addresses();
  void place_tensors(const std::vector<Layer>& layers);
  Group& checked_group(int group);
  const PlacedLayer& checked_layer(int layer) const;
  std::int64_t free_pages(const Group& group, std::int64_t more_slabs) const;

  std::int64_t slabs_in_budget() const { return budget_bytes_ / slab_bytes_; }
  std::int64_t backed_slabs() const;
  std::int64_t unused_slabs() const;
  bool backed_pages_suffice(std::span<const std::int64_t> counts, bool evicting) const;
  Plan plan(std::span<const std::int64_t> counts) const;
  Plan plan_with_all_evicted(std::span<const std::int64_t> counts);
  void require_room(std::span<const std::int64_t> counts);
  std::vector<std::vector<Page>> find_pages(std::span<const std::int64_t> counts, CUstream stream);
  void evict(int group, std::int64_t count);
  bool evict_oldest(std::int64_t count);
  bool evict_own_pages(std::span<const std::int64_t> missing);
  bool evict_in_place(std::span<const std::int64_t> counts);
  void make_room_for(const Choices& choices, CUstream stream);
  bool reclaim(const Choices& choices);
  void grow(const Choices& choices);
  void grow_ahead(Group& group);

  std::shared_ptr<Engine> engine_;
  kernelgen_device tensor_device_;
  Device device_;
  std::int64_t page_size_;
  std::int64_t budget_bytes_;
  std::int64_t slab_bytes_ = 0;
  std::uint32_t generation_ = process_generation();
  std::optional<Scratch> scratch_;
  std::vector<Group> groups_;
  std::vector<PlacedLayer> layers_;
  std::optional<int> recurrent_group_;
  std::int64_t checkpoint_tokens_ = 0;
  std::optional<int> layer_that_looks_ahead_;
  std::unique_ptr<PrefixTree> prefixes_;
  std::int64_t queried_tokens_ = 0;
  std::int64_t hit_tokens_ = 0;
  StreamOrder order_;
  std::atomic<bool> has_views_ = false;
  mutable std::mutex mutex_;
};

void retire(std::shared_ptr<Pool> pool, Streams streams);

}  // namespace kernelgen::kv
