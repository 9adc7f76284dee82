// How a pool finds room for pages. It takes free ones, then grows within its budget, and only then evicts.
#include <algorithm>
#include <utility>

#include "runtime/kv/pool.h"

namespace kernelgen::kv {
namespace {

// A growth waits for the device, so after it has found the device full, so many shortages evict without trying.
constexpr int kShortagesBetweenTries = 256;

std::string shortage_text(const Retention& retention, std::int64_t needed, std::int64_t free) {
  return formatted("{} need {} page{} and have {} free", group_name(retention), needed, needed == 1 ? "" : "s", free);
}

}  // namespace

std::int64_t Pool::backed_slabs() const {
  std::int64_t slabs = 0;
  for (const Group& group : groups_) slabs += group.memory->backed_slabs();
  return slabs;
}

std::int64_t Pool::unused_slabs() const {
  std::int64_t slabs = slabs_in_budget();
  for (const Group& group : groups_) slabs -= group.memory->used_slabs();
  return slabs;
}

bool Pool::backed_pages_suffice(std::span<const std::int64_t> counts, bool evicting) const {
  for (int index = 0; index < group_count(); ++index) {
    const std::int64_t evictable = evicting ? prefixes_->evictable_count(index) : 0;
    if (counts[index] > groups_[index].memory->free_backed_pages() + evictable) return false;
  }
  return true;
}

bool Pool::Plan::suffices() const {
  return std::ranges::all_of(missing, [](std::int64_t pages) { return pages == 0; });
}

Pool::Plan Pool::plan(std::span<const std::int64_t> counts) const {
  Plan plan{.missing = std::vector<std::int64_t>(groups_.size())};
  Choices& choices = plan.choices;
  std::int64_t spare_slabs = slabs_in_budget();
  for (int index = 0; index < group_count(); ++index) {
    choices.push_back(groups_[index].memory->choose(counts[index], slabs_in_budget()));
    spare_slabs -= choices.back().slabs;
  }
  // Each group tries again with what the others leave it. Pages that lie across fewer slabs may still fit.
  bool all_served = true;
  for (int index = 0; index < group_count(); ++index) {
    const bool served = std::ssize(choices[index].pages) == counts[index];
    if (served && spare_slabs >= 0) continue;
    PageMemory::Choice modest = groups_[index].memory->choose(counts[index], choices[index].slabs + spare_slabs);
    plan.missing[index] = counts[index] - std::ssize(modest.pages);
    if (plan.missing[index] == 0) {
      spare_slabs += choices[index].slabs - modest.slabs;
      choices[index] = std::move(modest);
    } else {
      all_served = all_served && served;
    }
  }
  if (all_served && spare_slabs >= 0) std::ranges::fill(plan.missing, 0);
  return plan;
}

// A rehearsal, so that a request which cannot be met evicts nothing.
Pool::Plan Pool::plan_with_all_evicted(std::span<const std::int64_t> counts) {
  if (Plan as_it_is = plan(counts); as_it_is.suffices() || evictable_pages() == 0) return as_it_is;
  for (int index = 0; index < group_count(); ++index) {
    for (const auto& use : prefixes_->evictable(index)) groups_[index].memory->put_back(use.page);
  }
  Plan rehearsed = plan(counts);
  for (int index = 0; index < group_count(); ++index) {
    for (const auto& use : prefixes_->evictable(index)) groups_[index].memory->take({&use.page, 1});
  }
  return rehearsed;
}

bool Pool::can_take(std::span<const std::int64_t> counts) {
  const std::lock_guard lock(mutex_);
  return backed_pages_suffice(counts, true) || plan_with_all_evicted(counts).suffices();
}

void Pool::require_room(std::span<const std::int64_t> counts) {
  if (backed_pages_suffice(counts, true)) return;
  const Plan best = plan_with_all_evicted(counts);
  std::vector<std::string> shortages;
  for (int index = 0; index < group_count(); ++index) {
    if (best.missing[index] == 0) continue;
    shortages.push_back(shortage_text(retention(index), counts[index], counts[index] - best.missing[index]));
  }
  if (shortages.empty()) return;
  fail(ErrorKind::kOutOfMemory, "the KV pool's budget of {} bytes is spent: {}", budget_bytes_,
       joined(shortages, "; "));
}

bool Pool::reclaim(const Choices& choices) {
  const std::int64_t before = backed_slabs();
  for (int index = 0; index < group_count(); ++index) groups_[index].memory->give_up_all_but(choices[index]);
  return backed_slabs() < before;
}

void Pool::grow(const Choices& choices) {
  std::vector<std::vector<std::int64_t>> added(groups_.size());
  int index = 0;
  const auto undone = [&](const Error& error) {
    for (int grown = 0; grown <= index; ++grown) {
      for (const std::int64_t slab : added[grown]) groups_[grown].memory->give_up(slab);
    }
    const Group& group = groups_[index];
    return formatted(
        "{}: {}", error.what(),
        shortage_text(group.retention, std::ssize(choices[index].pages), group.memory->free_backed_pages()));
  };
  try {
    for (; index < group_count(); ++index) groups_[index].memory->back(choices[index], added[index]);
  } catch (const DeviceFull& error) {
    throw DeviceFull(undone(error));
  } catch (const Error& error) {
    throw Error(error.kind(), undone(error));
  }
  for (index = 0; index < group_count(); ++index) {
    if (added[index].empty()) continue;
    ++groups_[index].growths;
    if (tensor_device_.type == KERNELGEN_DEVICE_CUDA) grow_ahead(groups_[index]);
  }
}

// Each growth waits for the GPU, so a large group takes a little more than it needs.
void Pool::grow_ahead(Group& group) {
  constexpr std::int64_t kShare = 16;
  try {
    group.memory->back_lowest(std::min(group.memory->backed_slabs() / kShare, slabs_in_budget() - backed_slabs()));
  } catch (const Error&) {  // NOLINT(*-empty-catch): the growth that needs the memory will report the fault
  }
}

void Pool::make_room_for(const Choices& choices, CUstream stream) {
  const Driver& driver = *device_.driver;
  const DeviceScope scope(device_);
  if (driver.is_capturing(stream)) refuse("the KV pool cannot grow while the stream is being captured");
  const RelaxedCapture relaxed(driver);
  // Queued work may still use released pages, or read the scratch.
  if (has_views_ || !order_.is_current(device_, stream)) {
    wait_for_device(driver);
  } else {
    driver.check(driver.stream_synchronize(stream), "waiting to grow the KV pool");
  }
  std::int64_t slabs = backed_slabs();
  for (int index = 0; index < group_count(); ++index) slabs += groups_[index].memory->missing_slabs(choices[index]);
  if (slabs > slabs_in_budget()) reclaim(choices);
  try {
    grow(choices);
  } catch (const DeviceFull&) {
    if (!reclaim(choices)) throw;
    grow(choices);
  }
}

std::vector<std::int64_t> Pool::missing_backed_pages(std::span<const std::int64_t> counts) const {
  std::vector<std::int64_t> missing(groups_.size());
  for (int index = 0; index < group_count(); ++index) {
    missing[index] = std::max<std::int64_t>(counts[index] - groups_[index].memory->free_backed_pages(), 0);
  }
  return missing;
}

std::vector<std::vector<Page>> Pool::find_pages(std::span<const std::int64_t> counts, CUstream stream) {
  require_room(counts);
  std::vector<std::vector<Page>> pages;
  pages.reserve(groups_.size());
  while (!backed_pages_suffice(counts, false)) {
    if (shortages_until_try_ > 0 && backed_pages_suffice(counts, true)) {
      --shortages_until_try_;
      const std::vector<std::int64_t> missing = missing_backed_pages(counts);
      for (int index = 0; index < group_count(); ++index) evict_own(index, missing[index]);
      break;
    }
    // A server whose cache has filled has no unused slab in most steps, and a plan would take longer than the step.
    Plan next = unused_slabs() == 0 ? Plan{.missing = missing_backed_pages(counts)} : plan(counts);
    if (!next.suffices()) {
      if (!evict_for(next.missing)) require_room(counts);
      continue;
    }
    try {
      make_room_for(next.choices, stream);
      for (PageMemory::Choice& choice : next.choices) pages.push_back(std::move(choice.pages));
      return pages;
    } catch (const DeviceFull&) {
      shortages_until_try_ = kShortagesBetweenTries;
      if (!backed_pages_suffice(counts, true) && !evict_for(missing_backed_pages(counts))) throw;
    }
  }
  for (int index = 0; index < group_count(); ++index) pages.push_back(groups_[index].memory->lowest(counts[index]));
  return pages;
}

std::vector<std::vector<Page>> Pool::take(std::span<const std::int64_t> counts, Holder holder, CUstream stream) {
  const std::lock_guard lock(mutex_);
  std::vector<std::vector<Page>> pages = find_pages(counts, stream);
  for (int index = 0; index < group_count(); ++index) {
    groups_[index].memory->take(pages[index]);
    groups_[index].pages.add(pages[index], holder);
  }
  return pages;
}

bool Pool::give_up_idle_slabs() {
  const std::lock_guard lock(mutex_);
  const Choices in_use = plan(std::vector<std::int64_t>(groups_.size())).choices;
  const auto is_lean = [](const Group& group, const PageMemory::Choice& choice) {
    return group.memory->backed_slabs() == choice.slabs;
  };
  if (std::ranges::equal(groups_, in_use, is_lean)) return false;
  const DeviceScope scope(device_);
  const RelaxedCapture relaxed(*device_.driver);
  wait_for_device(*device_.driver);
  return reclaim(in_use);
}

}  // namespace kernelgen::kv
