#include "runtime/kv/pages.h"

#include <algorithm>
#include <iterator>

namespace kernelgen::kv {

PageMemory::PageMemory(Device device, const Scratch& scratch, std::int64_t page_bytes, std::int64_t most_pages)
    : slab_bytes_(scratch.slab().bytes()),
      page_bytes_(page_bytes),
      most_pages_(most_pages),
      users_(ceil_div(most_pages * page_bytes, slab_bytes_)),
      backed_(users_.size()),
      range_(device, scratch, std::ssize(users_)) {
  back_lowest(slabs_of(0).end);
  add_user(0, 1);
}

PageMemory::Interval PageMemory::slabs_of(std::int64_t page) const {
  return {page * page_bytes_ / slab_bytes_, ceil_div((page + 1) * page_bytes_, slab_bytes_)};
}

PageMemory::Interval PageMemory::pages_on(std::int64_t slab) const {
  return {slab * slab_bytes_ / page_bytes_, std::min(ceil_div((slab + 1) * slab_bytes_, page_bytes_), most_pages_)};
}

template <class Flags>
std::int64_t PageMemory::count_unset(const Flags& by_slab, std::int64_t page) const {
  const auto [first, end] = slabs_of(page);
  return std::count(by_slab.begin() + first, by_slab.begin() + end, typename Flags::value_type{});
}

std::vector<Page> PageMemory::lowest(std::int64_t count) const {
  return {free_.begin(), std::next(free_.begin(), count)};
}

// First come the gaps in slabs that are in use, then idle slabs, and then addresses that have no memory yet.
PageMemory::Choice PageMemory::choose(std::int64_t count, std::int64_t most_slabs) const {
  Choice choice{.needed = std::vector<bool>(users_.begin(), users_.end())};
  choice.slabs = std::ranges::count(choice.needed, true);
  const auto wants_more = [&] { return std::ssize(choice.pages) < count; };
  const auto offer = [&](std::int64_t page) {
    const std::int64_t cost = count_unset(choice.needed, page);
    if (cost > 0 && choice.slabs + cost > most_slabs) return;
    const auto [first, end] = slabs_of(page);
    std::fill(choice.needed.begin() + first, choice.needed.begin() + end, true);
    choice.slabs += cost;
    choice.pages.push_back(static_cast<Page>(page));
  };
  for (const bool in_gaps : {true, false}) {
    for (auto page = free_.begin(); page != free_.end() && wants_more(); ++page) {
      if ((count_unset(users_, *page) == 0) == in_gaps) offer(*page);
    }
  }
  std::int64_t page = 0;
  for (std::int64_t slab = 0; slab < std::ssize(backed_) && wants_more(); ++slab) {
    if (backed_[slab] || (choice.slabs >= most_slabs && !choice.needed[slab])) continue;
    const auto [first, end] = pages_on(slab);
    for (page = std::max(page, first); page < end && wants_more(); ++page) offer(page);
  }
  std::ranges::sort(choice.pages);
  return choice;
}

std::int64_t PageMemory::missing_slabs(const Choice& choice) const {
  std::int64_t missing = 0;
  for (std::size_t slab = 0; slab < backed_.size(); ++slab) missing += choice.needed[slab] && !backed_[slab] ? 1 : 0;
  return missing;
}

void PageMemory::add_user(Page page, int change) {
  const auto [first, end] = slabs_of(page);
  for (std::int64_t slab = first; slab < end; ++slab) {
    if (users_[slab] == 0 || users_[slab] + change == 0) used_slabs_ += change;
    users_[slab] += change;
  }
}

void PageMemory::take(std::span<const Page> pages) {
  for (const Page page : pages) {
    free_.erase(page);
    add_user(page, 1);
  }
}

void PageMemory::put_back(Page page) {
  free_.insert(page);
  add_user(page, -1);
}

void PageMemory::back(std::int64_t slab) {
  range_.back(slab);
  backed_[slab] = true;
  ++backed_slabs_;
  const auto [first, end] = pages_on(slab);
  for (std::int64_t page = first; page < end; ++page) {
    if (count_unset(backed_, page) == 0) free_.insert(free_.end(), static_cast<Page>(page));
  }
}

void PageMemory::back(const Choice& choice, std::vector<std::int64_t>& added) {
  for (std::int64_t slab = 0; slab < std::ssize(backed_); ++slab) {
    if (!choice.needed[slab] || backed_[slab]) continue;
    back(slab);
    added.push_back(slab);
  }
}

void PageMemory::back_lowest(std::int64_t slabs) {
  const std::int64_t goal = backed_slabs_ + slabs;
  for (std::int64_t slab = 0; slab < std::ssize(backed_) && backed_slabs_ < goal; ++slab) {
    if (!backed_[slab]) back(slab);
  }
}

void PageMemory::give_up(std::int64_t slab) {
  const auto [first, end] = pages_on(slab);
  free_.erase(free_.lower_bound(static_cast<Page>(first)), free_.lower_bound(static_cast<Page>(end)));
  range_.give_up(slab);
  backed_[slab] = false;
  --backed_slabs_;
}

void PageMemory::give_up_all_but(const Choice& choice) {
  for (std::int64_t slab = 0; slab < std::ssize(backed_); ++slab) {
    if (backed_[slab] && !choice.needed[slab]) give_up(slab);
  }
}

std::int64_t PageReferences::count(Page page) const {
  return page >= 0 && page < std::ssize(counts_) ? counts_[page][0] + counts_[page][1] : 0;
}

void PageReferences::add(std::span<const Page> pages, Holder holder) {
  for (const Page page : pages) {
    if (page >= std::ssize(counts_)) counts_.resize(static_cast<std::size_t>(page) + 1);
    ++held(page, holder);
    if (count(page) == 1) ++used_;
    if (count(page) == 2) ++shared_;
  }
}

void PageReferences::check_used(std::span<const Page> pages) const {
  for (const Page page : pages) {
    if (count(page) == 0) refuse("page {} is not allocated", page);
  }
}

// A page may be named more than once, so this rehearses the release.
void PageReferences::check_held(std::span<const Page> pages, Holder holder) {
  check_used(pages);
  for (const Page page : pages) --held(page, holder);
  const auto overdrawn = std::ranges::find_if(pages, [&](Page page) { return held(page, holder) < 0; });
  for (const Page page : pages) ++held(page, holder);
  if (overdrawn == pages.end()) return;
  if (held(*overdrawn, Holder::kCache) > 0) {
    refuse("page {} belongs to a sequence cache, which releases it when its sequence is rewound or removed",
           *overdrawn);
  }
  refuse("page {} is released {} times, but its count of references is {}", *overdrawn,
         std::ranges::count(pages, *overdrawn), count(*overdrawn));
}

std::vector<Page> PageReferences::release(std::span<const Page> pages, Holder holder) {
  check_held(pages, holder);
  std::vector<Page> freed;
  for (const Page page : pages) {
    --held(page, holder);
    if (count(page) == 1) --shared_;
    if (count(page) == 0) freed.push_back(page);
  }
  used_ -= std::ssize(freed);
  return freed;
}

}  // namespace kernelgen::kv
