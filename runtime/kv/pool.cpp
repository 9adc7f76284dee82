#include "runtime/kv/pool.h"

#include <algorithm>
#include <utility>

#include "specs/shape_check.h"

namespace kernelgen::kv {
namespace {

constexpr std::int64_t kMostBudgetBytes = std::int64_t{1} << 44;
// A cache line of the GPU, which also satisfies every operator.
constexpr std::int64_t kTensorAlignment = 128;

// Large budgets get larger chunks, since each takes four calls into the driver.
std::int64_t chunk_bytes_for(std::int64_t budget_bytes, std::int64_t granularity) {
  constexpr std::int64_t kChunksInBudget = 1024;
  constexpr std::int64_t kMostGranules = 16;
  return granularity * std::clamp<std::int64_t>(budget_bytes / kChunksInBudget / granularity, 1, kMostGranules);
}

std::int64_t padded_bytes(const TensorFormat& tensor) { return round_up(tensor.bytes(), kTensorAlignment); }

std::string shortage_text(const Retention& retention, std::int64_t needed, std::int64_t free) {
  return formatted("{} need {} page{} and have {} free", retention.text(), needed, needed == 1 ? "" : "s", free);
}

}  // namespace

Pool::Pool(std::shared_ptr<Engine> engine, kernelgen_device device, const std::vector<Layer>& layers,
           std::int64_t page_size, std::int64_t budget_bytes)
    : engine_(std::move(engine)),
      tensor_device_(device),
      device_(engine_->device_for(device)),
      page_size_(in_range("page_size", page_size, 1, kMaxCount)),
      budget_bytes_(in_range("budget_bytes", budget_bytes, 1, kMostBudgetBytes)) {
  if (layers.empty()) refuse("a KV pool needs at least one layer");
  const DeviceScope scope(device_);
  chunk_bytes_ = chunk_bytes_for(budget_bytes_, MappedRange::granularity(device_));
  form_groups(layers);
  reserve_addresses();
  place_tensors(layers);
  for (Group& group : groups_) group.memory->grow_to(chunks_with(group, 0));
}

void Pool::form_groups(const std::vector<Layer>& layers) {
  for (const Layer& layer : layers) {
    const auto index = std::ranges::find(groups_, layer.retention, &Group::retention) - groups_.begin();
    if (index == group_count()) groups_.push_back({layer.retention});
    for (const TensorFormat& tensor : layer.tensors) groups_[index].page_bytes += padded_bytes(tensor);
    layers_.push_back({static_cast<int>(index)});
  }
}

void Pool::reserve_addresses() {
  std::int64_t least_bytes = 0;
  for (const Group& group : groups_) least_bytes += chunks_with(group, 0) * chunk_bytes_;
  if (least_bytes > budget_bytes_) {
    refuse("budget_bytes is {}, but one page of each group takes {}, as memory is mapped {} bytes at a time",
           budget_bytes_, least_bytes, chunk_bytes_);
  }
  const std::int64_t chunks = budget_bytes_ / chunk_bytes_;
  for (Group& group : groups_) {
    const std::int64_t addressable = group.retention.recurrent ? kMaxCount : kMaxCount / page_size_;  // by int32 slots
    group.most_pages = std::min(chunks * chunk_bytes_ / group.page_bytes, addressable);
    group.memory = std::make_unique<MappedRange>(device_, chunk_bytes_, chunks);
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
      placed.tensors.try_emplace(tensor.name, tensor_device_, group.memory->address() + offsets[placed.group],
                                 tensor.dtype, sizes, group.page_bytes);
      offsets[placed.group] += padded_bytes(tensor);
    }
  }
}

int Pool::group_of(int layer) const { return layers_[in_range("layer", layer, 0, std::ssize(layers_) - 1)].group; }

const NamedViews& Pool::tensors(int layer) const {
  return layers_[in_range("layer", layer, 0, std::ssize(layers_) - 1)].tensors;
}

Pool::Group& Pool::checked_group(int group) { return groups_[in_range("group", group, 0, group_count() - 1)]; }

// Page 0 always stays mapped, so that every tensor starts at memory.
std::int64_t Pool::chunks_with(const Group& group, std::int64_t more_pages) const {
  return ceil_div(std::max<std::int64_t>(group.pages.extent_with(more_pages), 1) * group.page_bytes, chunk_bytes_);
}

void Pool::check_budget(std::span<const std::int64_t> counts) const {
  const auto chunks_wanted = [&](int index) {
    return chunks_with(groups_[index], std::min(counts[index], groups_[index].most_pages));
  };
  std::int64_t spare_chunks = budget_bytes_ / chunk_bytes_;
  for (int index = 0; index < group_count(); ++index) spare_chunks -= chunks_wanted(index);
  std::vector<std::string> shortages;
  for (int index = 0; index < group_count(); ++index) {
    const Group& group = groups_[index];
    const std::int64_t chunks = std::max(chunks_with(group, 0), chunks_wanted(index) + spare_chunks);
    const std::int64_t free = std::min(chunks * chunk_bytes_ / group.page_bytes, group.most_pages) - group.pages.used();
    if (counts[index] > free) shortages.push_back(shortage_text(group.retention, counts[index], free));
  }
  if (shortages.empty()) return;
  fail(ErrorKind::kOutOfMemory, "the KV pool's budget of {} bytes is spent: {}", budget_bytes_,
       joined(shortages, "; "));
}

void Pool::reclaim_if_needed(std::span<const std::int64_t> counts, CUstream stream) {
  std::int64_t chunks = 0;
  for (int index = 0; index < group_count(); ++index) {
    chunks += std::max(groups_[index].memory->chunks(), chunks_with(groups_[index], counts[index]));
  }
  if (chunks * chunk_bytes_ <= budget_bytes_) return;
  // Queued kernels may still use pages that have been released.
  device_.driver->check(device_.driver->stream_synchronize(stream), "waiting to unmap idle KV memory");
  for (int index = 0; index < group_count(); ++index) {
    groups_[index].memory->shrink_to(chunks_with(groups_[index], counts[index]));
  }
}

void Pool::grow(std::span<const std::int64_t> counts) {
  std::vector<std::int64_t> before;
  before.reserve(groups_.size());
  for (const Group& group : groups_) before.push_back(group.memory->chunks());
  int index = 0;
  try {
    for (; index < group_count(); ++index) groups_[index].memory->grow_to(chunks_with(groups_[index], counts[index]));
  } catch (const Error& error) {
    for (int grown = 0; grown <= index; ++grown) groups_[grown].memory->shrink_to(before[grown]);
    const Group& group = groups_[index];
    fail(error.kind(), "{}: {}", error.what(),
         shortage_text(group.retention, counts[index], group.mapped_pages() - group.pages.used()));
  }
  for (index = 0; index < group_count(); ++index) {
    if (groups_[index].memory->chunks() > before[index]) ++groups_[index].growths;
  }
}

std::vector<std::vector<Page>> Pool::allocate(std::span<const std::int64_t> counts, CUstream stream) {
  const std::lock_guard lock(mutex_);
  const auto fits = [](const Group& group, std::int64_t count) {
    return group.pages.extent_with(count) <= group.mapped_pages();
  };
  if (!std::ranges::equal(groups_, counts, fits)) {
    check_budget(counts);
    const DeviceScope scope(device_);
    if (device_.driver->is_capturing(stream)) refuse("the KV pool cannot grow while the stream is being captured");
    reclaim_if_needed(counts, stream);
    grow(counts);
  }
  std::vector<std::vector<Page>> pages(groups_.size());
  for (int index = 0; index < group_count(); ++index) {
    pages[index].resize(counts[index]);
    for (Page& page : pages[index]) page = groups_[index].pages.take();
  }
  return pages;
}

std::vector<Page> Pool::allocate(int group, std::int64_t count, CUstream stream) {
  std::vector<std::int64_t> counts(groups_.size());
  counts[in_range("group", group, 0, group_count() - 1)] = in_range("count", count, 0, kMaxCount);
  return std::move(allocate(counts, stream)[group]);
}

void Pool::share(int group, std::span<const Page> pages) {
  const std::lock_guard lock(mutex_);
  checked_group(group).pages.share(pages);
}

void Pool::release(int group, std::span<const Page> pages) {
  const std::lock_guard lock(mutex_);
  checked_group(group).pages.release(pages);
}

void Pool::copy(int group, std::span<const Page> from, std::span<const Page> to, CUstream stream) {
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

std::int64_t Pool::references(int group, Page page) const {
  const std::lock_guard lock(mutex_);
  return groups_[group].pages.count(page);
}

kernelgen_kv_usage Pool::usage(int group) const {
  in_range("group", group, KERNELGEN_KV_ALL_GROUPS, group_count() - 1);
  const std::lock_guard lock(mutex_);
  kernelgen_kv_usage total{sizeof total};
  const std::span all(groups_);
  for (const Group& each : group == KERNELGEN_KV_ALL_GROUPS ? all : all.subspan(group, 1)) {
    total.used_pages += each.pages.used();
    total.shared_pages += each.pages.shared();
    total.mapped_pages += each.mapped_pages();
    total.used_bytes += each.pages.used() * each.page_bytes;
    total.mapped_bytes += each.memory->mapped_bytes();
    total.growths += each.growths;
  }
  return total;
}

const kernelgen_tensor* find_view(const NamedViews& views, int layer, std::string_view name,
                                  const NamedViews& also_known) {
  if (const auto found = views.find(name); found != views.end()) return found->second.get();
  std::vector<std::string_view> names;
  for (const NamedViews* each : {&views, &also_known}) {
    for (const auto& [known, view] : *each) names.push_back(known);
  }
  refuse("layer {} has no tensor \"{}\"; it has {}", layer, name, joined(names));
}

}  // namespace kernelgen::kv
