#include "runtime/kv/pool.h"

#include <algorithm>
#include <utility>

#include "specs/shape_check.h"

namespace kernelgen::kv {
namespace {

constexpr std::int64_t kMostBudgetBytes = std::int64_t{1} << 44;
// A cache line of the GPU, which also satisfies every operator.
constexpr std::int64_t kTensorAlignment = 128;

// Large budgets get larger slabs, since each takes five calls into the driver.
std::int64_t slab_bytes_for(std::int64_t budget_bytes, std::int64_t granularity) {
  constexpr std::int64_t kSlabsInBudget = 1024;
  constexpr std::int64_t kMostGranules = 16;
  return granularity * std::clamp<std::int64_t>(budget_bytes / kSlabsInBudget / granularity, 1, kMostGranules);
}

std::int64_t padded_bytes(const TensorFormat& tensor) { return round_up(tensor.bytes(), kTensorAlignment); }

}  // namespace

Pool::Pool(std::shared_ptr<Engine> engine, kernelgen_device device, const std::vector<Layer>& layers,
           std::int64_t page_size, std::int64_t budget_bytes)
    : engine_(std::move(engine)),
      tensor_device_(device),
      device_(engine_->device_for(device)),
      page_size_(in_range("page_size", page_size, 1, kMaxCount)),
      budget_bytes_(in_range("budget_bytes", budget_bytes, 1, kMostBudgetBytes)) {
  if (layers.empty()) refuse("a KV pool needs at least one layer");
  free_retired(device_);
  const DeviceScope scope(device_);
  const RelaxedCapture relaxed(*device_.driver);
  slab_bytes_ = slab_bytes_for(budget_bytes_, MappedRange::granularity(device_));
  for (const Layer& layer : layers) add_layer(layer);
  reserve_addresses();
  place_tensors(layers);
  std::vector<Retention> retentions;
  for (const Group& group : groups_) retentions.push_back(group.retention);
  prefixes_ = std::make_unique<PrefixTree>(retentions, page_size_);
}

void Pool::add_layer(const Layer& layer) {
  const auto group = static_cast<int>(std::ranges::find(groups_, layer.retention, &Group::retention) - groups_.begin());
  if (group == group_count()) groups_.push_back({layer.retention});
  for (const TensorFormat& tensor : layer.tensors) groups_[group].page_bytes += padded_bytes(tensor);
  if (layer.retention.recurrent) {
    if (recurrent_group_ && layer.checkpoint_tokens != checkpoint_tokens_) {
      refuse("layers[{}]: has a checkpoint_tokens of {}, but earlier recurrent layers have {}; a checkpoint needs all",
             layer_count(), layer.checkpoint_tokens, checkpoint_tokens_);
    }
    recurrent_group_ = group;
    checkpoint_tokens_ = layer.checkpoint_tokens;
  }
  if (layer.looks_ahead && !layer_that_looks_ahead_) layer_that_looks_ahead_ = layer_count();
  layers_.push_back({group, layer.source.value_or(layer_count())});
}

void Pool::reserve_addresses() {
  std::int64_t least_bytes = 0;
  for (const Group& group : groups_) least_bytes += round_up(group.page_bytes, slab_bytes_);
  if (least_bytes > budget_bytes_) {
    refuse("budget_bytes is {}, but one page of each group takes {}, as memory is mapped {} bytes at a time",
           budget_bytes_, least_bytes, slab_bytes_);
  }
  scratch_.emplace(device_, slab_bytes_, slabs_in_budget());
  for (Group& group : groups_) {
    const std::int64_t addressable = group.retention.recurrent ? kMaxCount : kMaxCount / page_size_;  // slots are int32
    group.most_pages = std::min(slabs_in_budget() * slab_bytes_ / group.page_bytes, addressable);
    group.memory = std::make_unique<PageMemory>(device_, *scratch_, group.page_bytes, group.most_pages);
  }
}

void Pool::place_tensors(const std::vector<Layer>& layers) {
  std::vector<std::int64_t> offsets(groups_.size());
  for (std::size_t index = 0; index < layers.size(); ++index) {
    PlacedLayer& placed = layers_[index];
    const Group& group = groups_[placed.group];
    for (const TensorFormat& tensor : layers[index].tensors) {
      std::vector<std::int64_t> sizes = tensor.sizes;
      sizes.insert(sizes.begin(), group.most_pages);
      const Origin origin{.pool = this,
                          .name = tensor.name,
                          .role = Origin::Role::kMemory,
                          .group = placed.group,
                          .layer = static_cast<int>(index),
                          .convention = tensor.convention};
      placed.tensors.try_emplace(tensor.name, tensor_device_, group.memory->address() + offsets[placed.group],
                                 tensor.dtype, sizes, group.page_bytes, origin);
      offsets[placed.group] += padded_bytes(tensor);
    }
  }
}

const Pool::PlacedLayer& Pool::checked_layer(int layer) const {
  return layers_[in_range("layer", layer, 0, layer_count() - 1)];
}

Pool::Group& Pool::checked_group(int group) { return groups_[in_range("group", group, 0, group_count() - 1)]; }

void Pool::check_process() const {
  if (is_inherited()) refuse("the KV pool belongs to the process that this one was forked from; create one here");
}

std::optional<StreamOrder::StreamId> Pool::use_stream(CUstream stream) {
  free_retired(device_, {&stream, 1});
  return order_.use(device_, stream);
}

std::vector<Page> Pool::allocate(int group, std::int64_t count, CUstream stream) {
  std::vector<std::int64_t> counts(groups_.size());
  counts[in_range("group", group, 0, group_count() - 1)] = in_range("count", count, 0, kMaxCount);
  use_stream(stream);
  return std::move(take(counts, Holder::kCaller, stream)[group]);
}

void Pool::share(int group, std::span<const Page> pages, Holder holder) {
  const std::lock_guard lock(mutex_);
  PageReferences& references = checked_group(group).pages;
  references.check_used(pages);
  references.add(pages, holder);
}

void Pool::release(int group, std::span<const Page> pages, Holder holder) {
  const std::lock_guard lock(mutex_);
  Group& chosen = checked_group(group);
  for (const Page page : chosen.pages.release(pages, holder)) {
    if (prefixes_->holds(group, page)) {
      prefixes_->set_evictable(group, page, true);
    } else {
      chosen.memory->put_back(page);
    }
  }
}

void Pool::check_reusable() const {
  if (!layer_that_looks_ahead_) return;
  refuse(
      "prefixes cannot be reused, since layer {} is not causal or reads a length; give no token ids, or describe the "
      "layer by its tensors if you know that no key depends on later tokens",
      *layer_that_looks_ahead_);
}

PrefixTree::Match Pool::take_prefix(std::string_view salt, std::span<const Token> prompt, std::int64_t rewind_margin) {
  const std::lock_guard lock(mutex_);
  PrefixTree::Match match = prefixes_->match(salt, prompt.first(prompt.size() - 1), rewind_margin);
  for (int group = 0; group < std::ssize(match.runs); ++group) {
    groups_[group].pages.add(match.runs[group].pages, Holder::kCache);
    for (const Page page : match.runs[group].pages) prefixes_->set_evictable(group, page, false);
  }
  queried_tokens_ += std::ssize(prompt);
  hit_tokens_ += match.length;
  return match;
}

void Pool::trim(CUstream stream) {
  if (!use_stream(stream)) refuse("the KV pool cannot be trimmed while the stream is being captured");
  give_up_idle_slabs();
}

void Pool::copy(int group, std::span<const Page> from, std::span<const Page> to, CUstream stream) {
  use_stream(stream);
  const std::lock_guard lock(mutex_);
  const Group& chosen = checked_group(group);
  chosen.pages.check_used(from);
  chosen.pages.check_used(to);
  const auto address = [&](Page page) { return chosen.memory->address() + page * chosen.page_bytes; };
  const DeviceScope scope(device_);
  const Driver& driver = *device_.driver;
  for (std::size_t index = 0; index < from.size(); ++index) {
    if (from[index] == to[index]) continue;
    driver.check(driver.copy_on_device_async(address(to[index]), address(from[index]), chosen.page_bytes, stream),
                 "copying a page");
  }
}

// With evictable pages counted among the free.
std::int64_t Pool::free_pages(const Group& group, std::int64_t more_slabs) const {
  const std::int64_t bytes = (group.memory->used_slabs() + more_slabs) * slab_bytes_;
  return std::min(bytes / group.page_bytes, group.most_pages) - group.pages.used();
}

kernelgen_kv_usage Pool::usage(int group) const {
  in_range("group", group, KERNELGEN_KV_ALL_GROUPS, group_count() - 1);
  const std::lock_guard lock(mutex_);
  kernelgen_kv_usage total{.struct_size = sizeof total, .queried_tokens = queried_tokens_, .hit_tokens = hit_tokens_};
  // Any group may take the unused slabs, so a sum counts them once, for the group with the largest pages.
  const auto largest = std::ranges::max_element(groups_, {}, &Group::page_bytes) - groups_.begin();
  for (int index = 0; index < group_count(); ++index) {
    if (group != KERNELGEN_KV_ALL_GROUPS && group != index) continue;
    const Group& each = groups_[index];
    const std::int64_t evictable = prefixes_->evictable_count(index);
    total.used_pages += each.pages.used();
    total.shared_pages += each.pages.shared();
    total.mapped_pages += each.pages.used() + evictable + each.memory->free_backed_pages();
    total.used_bytes += each.pages.used() * each.page_bytes;
    total.mapped_bytes += each.memory->backed_slabs() * slab_bytes_;
    total.growths += each.growths;
    total.free_pages += free_pages(each, group == index || index == largest ? unused_slabs() : 0) - evictable;
    total.evictable_pages += evictable;
  }
  return total;
}

void retire(std::shared_ptr<Pool> pool, Streams streams) {
  const Pool& retired = *pool;
  retire_object(std::move(pool), retired.device(), retired.is_inherited(), streams);
}

}  // namespace kernelgen::kv
