#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/kv/basics.h"

namespace kernelgen::kv {

// Each can release only the references that it took.
enum class Holder : std::uint8_t { kCaller, kCache };

// Counts the references to a group's pages.
class PageReferences {
 public:
  std::int64_t used() const { return used_; }
  std::int64_t shared() const { return shared_; }
  std::int64_t count(Page page) const;

  // The pages may be free.
  void add(std::span<const Page> pages, Holder holder);
  // These refuse all of `pages` if one is not in use, or is released more often than it is held.
  void check_used(std::span<const Page> pages) const;
  // Gives the pages that have become free.
  std::vector<Page> release(std::span<const Page> pages, Holder holder);

 private:
  std::int64_t& held(Page page, Holder holder) { return counts_[page][static_cast<std::size_t>(holder)]; }
  void check_held(std::span<const Page> pages, Holder holder);

  std::vector<std::array<std::int64_t, 2>> counts_;  // by page and holder
  std::int64_t used_ = 0;
  std::int64_t shared_ = 0;
};

}  // namespace kernelgen::kv
