// A group's pages: which have memory, which are free, and who holds the others.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "runtime/kv/mapped_range.h"

namespace kernelgen::kv {

// The entry of a group, and the number of that entry in all its layers. In a recurrent group it is one state.
using Page = std::int32_t;
inline constexpr Page kNoPage = -1;

// A group's pages on the slabs of its range. A page may lie across several slabs, and is backed if they all are.
// A slab that no used page touches is idle, wherever it lies. Page 0 is always backed, so that tensors start at
// memory.
class PageMemory {
 public:
  // Free pages, with all the slabs that the group needs once it has taken them.
  struct Choice {
    std::vector<Page> pages;
    std::vector<bool> needed;  // by slab
    std::int64_t slabs = 0;
  };

  struct Interval {
    std::int64_t first;
    std::int64_t end;
  };

  PageMemory(Device device, const Scratch& scratch, std::int64_t page_bytes, std::int64_t most_pages);

  CUdeviceptr address() const { return range_.address(); }
  std::int64_t slab_count() const { return std::ssize(users_); }
  Interval slabs_of(std::int64_t page) const;
  std::int64_t users(std::int64_t slab) const { return users_[slab]; }
  std::int64_t backed_slabs() const { return backed_slabs_; }
  std::int64_t used_slabs() const { return used_slabs_; }
  std::int64_t free_backed_pages() const { return std::ssize(free_); }

  // The lowest of the free backed pages, of which there must be enough.
  std::vector<Page> lowest(std::int64_t count) const;
  // Up to `count` pages that need few slabs, and no more than `most_slabs` unless the used pages do.
  Choice choose(std::int64_t count, std::int64_t most_slabs) const;
  std::int64_t missing_slabs(const Choice& choice) const;

  void take(std::span<const Page> pages);
  void put_back(Page page);

  // The device must be idle for these. The first adds to `added` as it goes, so that a failure can be undone.
  void back(const Choice& choice, std::vector<std::int64_t>& added);
  void back_lowest(std::int64_t slabs);
  void give_up(std::int64_t slab);
  void give_up_all_but(const Choice& choice);

 private:
  Interval pages_on(std::int64_t slab) const;
  template <class Flags>
  std::int64_t count_unset(const Flags& by_slab, std::int64_t page) const;
  void add_user(Page page, int change);
  void back(std::int64_t slab);

  std::int64_t slab_bytes_;
  std::int64_t page_bytes_;
  std::int64_t most_pages_;
  std::vector<std::int32_t> users_;  // of each slab: the used pages that touch it
  std::vector<bool> backed_;
  std::int64_t backed_slabs_ = 0;
  std::int64_t used_slabs_ = 0;
  std::set<Page> free_;  // the backed ones only
  MappedRange range_;
};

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
