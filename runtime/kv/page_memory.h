#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "runtime/kv/basics.h"
#include "runtime/kv/mapped_range.h"

namespace kernelgen::kv {

// A group's pages on the chunks of its range. A page may lie across several chunks, and is backed if they all are.
// A chunk that no used page touches is idle, wherever it lies. Page 0 is always backed, so that tensors start at
// memory.
class PageMemory {
 public:
  // Free pages, with all the chunks that the group needs once it has taken them.
  struct Choice {
    std::vector<Page> pages;
    std::vector<bool> needed;  // by chunk
    std::int64_t chunks = 0;
  };

  PageMemory(Device device, const Scratch& scratch, std::int64_t page_bytes, std::int64_t most_pages);

  CUdeviceptr address() const { return range_.address(); }
  std::int64_t backed_chunks() const { return backed_chunks_; }
  std::int64_t free_backed_pages() const { return std::ssize(free_); }

  // The lowest of the free backed pages, of which there must be enough.
  std::vector<Page> lowest(std::int64_t count) const;
  // Up to `count` pages that need few chunks, and no more than `most_chunks` unless the used pages do.
  Choice choose(std::int64_t count, std::int64_t most_chunks) const;
  std::int64_t missing_chunks(const Choice& choice) const;

  void take(std::span<const Page> pages);
  void put_back(Page page);

  // The device must be idle for these. The first adds to `added` as it goes, so that a failure can be undone.
  void back(const Choice& choice, std::vector<std::int64_t>& added);
  void back_lowest(std::int64_t chunks);
  void give_up(std::int64_t chunk);
  void give_up_all_but(const Choice& choice);

 private:
  struct Interval {
    std::int64_t first;
    std::int64_t end;
  };

  Interval chunks_of(std::int64_t page) const;
  Interval pages_on(std::int64_t chunk) const;
  template <class Flags>
  std::int64_t count_unset(const Flags& by_chunk, std::int64_t page) const;
  void add_user(Page page, int change);
  void back(std::int64_t chunk);

  std::int64_t chunk_bytes_;
  std::int64_t page_bytes_;
  std::int64_t most_pages_;
  std::vector<std::int32_t> users_;  // of each chunk: the used pages that touch it
  std::vector<bool> backed_;
  std::int64_t backed_chunks_ = 0;
  std::set<Page> free_;  // the backed ones only
  MappedRange range_;
};

}  // namespace kernelgen::kv
