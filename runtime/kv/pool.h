#pragma once

#include <kernelgen/kv.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/engine.h"
#include "runtime/kv/layer.h"
#include "runtime/kv/mapped_range.h"
#include "runtime/kv/page_references.h"
#include "runtime/kv/view.h"

namespace kernelgen::kv {

using NamedViews = std::map<std::string, View, std::less<>>;

// What stands behind a kernelgen_kv_pool. Thread-safe.
//
// A group has one range of addresses, and a page holds that page of all its layers, side by side. So the driver's
// granularity is paid once a group, not once a layer, and a page is copied in one piece.
class Pool {
 public:
  Pool(std::shared_ptr<Engine> engine, kernelgen_device device, const std::vector<Layer>& layers,
       std::int64_t page_size, std::int64_t budget_bytes);

  Engine& engine() const { return *engine_; }
  kernelgen_device tensor_device() const { return tensor_device_; }
  Device device() const { return device_; }
  std::int64_t page_size() const { return page_size_; }
  int group_count() const { return static_cast<int>(groups_.size()); }
  const Retention& retention(int group) const { return groups_[group].retention; }

  int group_of(int layer) const;
  const NamedViews& tensors(int layer) const;

  // counts[g] pages of each group g, or none at all.
  std::vector<std::vector<Page>> allocate(std::span<const std::int64_t> counts, CUstream stream);
  std::vector<Page> allocate(int group, std::int64_t count, CUstream stream);
  void share(int group, std::span<const Page> pages);
  void release(int group, std::span<const Page> pages);
  void copy(int group, std::span<const Page> from, std::span<const Page> to, CUstream stream);
  std::int64_t references(int group, Page page) const;
  kernelgen_kv_usage usage(int group) const;

 private:
  struct Group {
    Retention retention;
    std::int64_t page_bytes = 0;
    std::int64_t most_pages = 0;
    std::unique_ptr<MappedRange> memory;
    PageReferences pages;
    std::int64_t growths = 0;

    std::int64_t mapped_pages() const { return std::min(memory->mapped_bytes() / page_bytes, most_pages); }
  };
  struct PlacedLayer {
    int group;
    NamedViews tensors;
  };

  void form_groups(const std::vector<Layer>& layers);
  void reserve_addresses();
  void place_tensors(const std::vector<Layer>& layers);
  Group& checked_group(int group);

  std::int64_t chunks_with(const Group& group, std::int64_t more_pages) const;
  void check_budget(std::span<const std::int64_t> counts) const;
  void reclaim_if_needed(std::span<const std::int64_t> counts, CUstream stream);
  void grow(std::span<const std::int64_t> counts);

  std::shared_ptr<Engine> engine_;
  kernelgen_device tensor_device_;
  Device device_;
  std::int64_t page_size_;
  std::int64_t budget_bytes_;
  std::int64_t chunk_bytes_ = 0;
  std::vector<Group> groups_;
  std::vector<PlacedLayer> layers_;
  mutable std::mutex mutex_;
};

// Refuses a name that is not among `views`, and lists their names and those of `also_known`.
const kernelgen_tensor* find_view(const NamedViews& views, int layer, std::string_view name,
                                  const NamedViews& also_known = {});

}  // namespace kernelgen::kv
