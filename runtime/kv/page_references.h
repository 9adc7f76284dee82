#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "runtime/kv/basics.h"

namespace kernelgen::kv {

// Counts the references to a group's pages. The lowest free page goes first, so idle memory gathers at the end, where
// it can be unmapped.
class PageReferences {
 public:
  std::int64_t used() const { return std::ssize(counts_) - std::ssize(holes_); }
  std::int64_t shared() const { return shared_; }
  std::int64_t count(Page page) const { return page >= 0 && page < std::ssize(counts_) ? counts_[page] : 0; }
  // One past the last used page, once `more` have been taken.
  std::int64_t extent_with(std::int64_t more) const;

  Page take();
  // These refuse all of `pages` if one is not in use, or is released more often than it is held.
  void check_used(std::span<const Page> pages) const;
  void share(std::span<const Page> pages);
  void release(std::span<const Page> pages);

 private:
  void check_held(std::span<const Page> pages);

  std::vector<std::int64_t> counts_;  // the last is never 0
  std::set<Page> holes_;
  std::int64_t shared_ = 0;
};

}  // namespace kernelgen::kv
