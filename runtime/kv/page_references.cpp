#include "runtime/kv/page_references.h"

#include <algorithm>

namespace kernelgen::kv {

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
