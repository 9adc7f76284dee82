#include "runtime/kv/page_references.h"

#include <algorithm>

namespace kernelgen::kv {

std::int64_t PageReferences::extent_with(std::int64_t more) const {
  return std::max<std::int64_t>(std::ssize(counts_), used() + more);
}

Page PageReferences::take() {
  if (holes_.empty()) {
    counts_.push_back(1);
    return static_cast<Page>(counts_.size() - 1);
  }
  const Page page = holes_.extract(holes_.begin()).value();
  counts_[page] = 1;
  return page;
}

void PageReferences::check_used(std::span<const Page> pages) const {
  for (const Page page : pages) {
    if (count(page) == 0) refuse("page {} is not allocated", page);
  }
}

void PageReferences::share(std::span<const Page> pages) {
  check_used(pages);
  for (const Page page : pages) {
    if (++counts_[page] == 2) ++shared_;
  }
}

// A page may be named more than once, so this rehearses the release.
void PageReferences::check_held(std::span<const Page> pages) {
  check_used(pages);
  for (const Page page : pages) --counts_[page];
  const auto overdrawn = std::ranges::find_if(pages, [&](Page page) { return counts_[page] < 0; });
  for (const Page page : pages) ++counts_[page];
  if (overdrawn != pages.end()) {
    refuse("page {} is released {} times, but its count of references is {}", *overdrawn,
           std::ranges::count(pages, *overdrawn), counts_[*overdrawn]);
  }
}

void PageReferences::release(std::span<const Page> pages) {
  check_held(pages);
  for (const Page page : pages) {
    const std::int64_t left = --counts_[page];
    if (left == 1) --shared_;
    if (left == 0) holes_.insert(page);
  }
  while (!counts_.empty() && counts_.back() == 0) {
    counts_.pop_back();
    holes_.erase(static_cast<Page>(counts_.size()));
  }
}

}  // namespace kernelgen::kv
