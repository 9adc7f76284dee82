// Which cached pages a pool evicts. A group's own pages can be reused as they are, so it evicts the least recently
// used. Another group's help only once a whole slab is idle and has been remapped, which waits for the device. So a
// group takes such slabs only if they are much staler than its own pages, or if it has none left.
#include <algorithm>
#include <limits>

#include "runtime/kv/pool.h"

namespace kernelgen::kv {
namespace {

// How many times as old as a group's own pages a slab must be. Above 1, two groups do not pass one back and forth.
constexpr std::int64_t kStalerBy = 2;
// A search for slabs reads every evictable page. So it takes at least this share of the budget if it finds any, and
// otherwise is not repeated until this share of the pages has been used.
constexpr std::int64_t kBudgetShare = 128;
constexpr std::int64_t kPageShare = 16;

// One that holds nothing but evictable pages.
struct CachedSlab {
  int group;
  std::vector<Page> pages;
  double mean_use = 0;
};

void add_cached_slabs(int group, const PageMemory& memory, const PrefixTree& tree, std::vector<CachedSlab>& found) {
  std::vector<CachedSlab> slabs(memory.slab_count(), {group});
  for (const auto& [page, time] : tree.evictable(group)) {
    const auto [first, end] = memory.slabs_of(page);
    for (std::int64_t slab = first; slab < end; ++slab) {
      slabs[slab].pages.push_back(page);
      slabs[slab].mean_use += static_cast<double>(time) / static_cast<double>(memory.users(slab));
    }
  }
  for (std::int64_t slab = 0; slab < std::ssize(slabs); ++slab) {
    const std::int64_t pages = std::ssize(slabs[slab].pages);
    if (pages > 0 && pages == memory.users(slab)) found.push_back(std::move(slabs[slab]));
  }
}

}  // namespace

std::int64_t Pool::evictable_pages() const {
  std::int64_t pages = 0;
  for (int group = 0; group < group_count(); ++group) pages += prefixes_->evictable_count(group);
  return pages;
}

void Pool::evict(int group, Page page) {
  prefixes_->forget(group, page);
  groups_[group].memory->put_back(page);
}

bool Pool::evict_own(int group, std::int64_t count) {
  count = std::min(count, prefixes_->evictable_count(group));
  for (std::int64_t left = count; left > 0; --left) evict(group, prefixes_->evictable(group).front().page);
  return count > 0;
}

bool Pool::evict_every_page() {
  const bool any = evictable_pages() > 0;
  for (int group = 0; group < group_count(); ++group) evict_own(group, prefixes_->evictable_count(group));
  return any;
}

// Empties the other groups' slabs that were used longest ago, and before `time`, to hold `count` pages of `taker`.
bool Pool::evict_slabs(int taker, std::int64_t count, std::int64_t time) {
  std::vector<CachedSlab> slabs;
  for (int group = 0; group < group_count(); ++group) {
    if (group != taker) add_cached_slabs(group, *groups_[group].memory, *prefixes_, slabs);
  }
  std::erase_if(slabs, [&](const CachedSlab& slab) { return slab.mean_use >= static_cast<double>(time); });
  std::ranges::sort(slabs, {}, &CachedSlab::mean_use);
  const std::int64_t needed = ceil_div(count * groups_[taker].page_bytes, slab_bytes_);
  const std::int64_t goal = unused_slabs() + std::max(needed, slabs_in_budget() / kBudgetShare);
  for (auto slab = slabs.begin(); slab != slabs.end() && unused_slabs() < goal; ++slab) {
    for (const Page page : slab->pages) {
      if (prefixes_->holds(slab->group, page)) evict(slab->group, page);  // it may lie on an earlier slab too
    }
  }
  return !slabs.empty();
}

bool Pool::evict_staler_slabs(int taker, std::int64_t count) {
  const std::int64_t now = prefixes_->now();
  const auto& own = prefixes_->evictable(taker);
  if (own.empty() || now < next_slab_search_) return false;
  const std::int64_t stale = now - kStalerBy * (now - own.front().time);
  bool any_is_stale = false;
  for (int group = 0; group < group_count(); ++group) {
    const auto& uses = prefixes_->evictable(group);
    any_is_stale = any_is_stale || (group != taker && !uses.empty() && uses.front().time < stale);
  }
  if (!any_is_stale) return false;
  if (evict_slabs(taker, count, stale)) return true;
  next_slab_search_ = now + evictable_pages() / kPageShare;
  return false;
}

// For one group at a time, since what it gains may leave more of the budget to the others.
bool Pool::evict_for(std::span<const std::int64_t> missing) {
  for (int group = 0; group < group_count(); ++group) {
    if (missing[group] > 0 && (evict_staler_slabs(group, missing[group]) || evict_own(group, missing[group])))
      return true;
  }
  for (int group = 0; group < group_count(); ++group) {
    if (missing[group] > 0 && evict_slabs(group, missing[group], std::numeric_limits<std::int64_t>::max())) return true;
  }
  return evict_every_page();
}

void Pool::evict_all() {
  const std::lock_guard lock(mutex_);
  evict_every_page();
  prefixes_->forget_all();
}

}  // namespace kernelgen::kv
