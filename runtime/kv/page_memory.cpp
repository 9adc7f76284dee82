#include "runtime/kv/page_memory.h"

#include <algorithm>
#include <iterator>

namespace kernelgen::kv {

PageMemory::PageMemory(Device device, const Scratch& scratch, std::int64_t page_bytes, std::int64_t most_pages)
    : chunk_bytes_(scratch.chunk().bytes()),
      page_bytes_(page_bytes),
      most_pages_(most_pages),
      users_(ceil_div(most_pages * page_bytes, chunk_bytes_)),
      backed_(users_.size()),
      range_(device, scratch, std::ssize(users_)) {
  back_lowest(chunks_of(0).end);
  add_user(0, 1);
}

PageMemory::Interval PageMemory::chunks_of(std::int64_t page) const {
  return {page * page_bytes_ / chunk_bytes_, ceil_div((page + 1) * page_bytes_, chunk_bytes_)};
}

PageMemory::Interval PageMemory::pages_on(std::int64_t chunk) const {
  return {chunk * chunk_bytes_ / page_bytes_, std::min(ceil_div((chunk + 1) * chunk_bytes_, page_bytes_), most_pages_)};
}

template <class Flags>
std::int64_t PageMemory::count_unset(const Flags& by_chunk, std::int64_t page) const {
  const auto [first, end] = chunks_of(page);
  return std::count(by_chunk.begin() + first, by_chunk.begin() + end, typename Flags::value_type{});
}

std::vector<Page> PageMemory::lowest(std::int64_t count) const {
  return {free_.begin(), std::next(free_.begin(), count)};
}

// First come the gaps in chunks that are in use, then idle chunks, and then addresses that have no memory yet.
PageMemory::Choice PageMemory::choose(std::int64_t count, std::int64_t most_chunks) const {
  Choice choice{.needed = std::vector<bool>(users_.begin(), users_.end())};
  choice.chunks = std::ranges::count(choice.needed, true);
  const auto wants_more = [&] { return std::ssize(choice.pages) < count; };
  const auto offer = [&](std::int64_t page) {
    const std::int64_t cost = count_unset(choice.needed, page);
    if (cost > 0 && choice.chunks + cost > most_chunks) return;
    const auto [first, end] = chunks_of(page);
    std::fill(choice.needed.begin() + first, choice.needed.begin() + end, true);
    choice.chunks += cost;
    choice.pages.push_back(static_cast<Page>(page));
  };
  for (const bool in_gaps : {true, false}) {
    for (auto page = free_.begin(); page != free_.end() && wants_more(); ++page) {
      if ((count_unset(users_, *page) == 0) == in_gaps) offer(*page);
    }
  }
  std::int64_t page = 0;
  for (std::int64_t chunk = 0; chunk < std::ssize(backed_) && wants_more(); ++chunk) {
    if (backed_[chunk] || (choice.chunks >= most_chunks && !choice.needed[chunk])) continue;
    const auto [first, end] = pages_on(chunk);
    for (page = std::max(page, first); page < end && wants_more(); ++page) offer(page);
  }
  std::ranges::sort(choice.pages);
  return choice;
}

std::int64_t PageMemory::missing_chunks(const Choice& choice) const {
  std::int64_t missing = 0;
  for (std::size_t chunk = 0; chunk < backed_.size(); ++chunk)
    missing += choice.needed[chunk] && !backed_[chunk] ? 1 : 0;
  return missing;
}

void PageMemory::add_user(Page page, int change) {
  const auto [first, end] = chunks_of(page);
  for (std::int64_t chunk = first; chunk < end; ++chunk) users_[chunk] += change;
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

void PageMemory::back(std::int64_t chunk) {
  range_.back(chunk);
  backed_[chunk] = true;
  ++backed_chunks_;
  const auto [first, end] = pages_on(chunk);
  for (std::int64_t page = first; page < end; ++page) {
    if (count_unset(backed_, page) == 0) free_.insert(free_.end(), static_cast<Page>(page));
  }
}

void PageMemory::back(const Choice& choice, std::vector<std::int64_t>& added) {
  for (std::int64_t chunk = 0; chunk < std::ssize(backed_); ++chunk) {
    if (!choice.needed[chunk] || backed_[chunk]) continue;
    back(chunk);
    added.push_back(chunk);
  }
}

void PageMemory::back_lowest(std::int64_t chunks) {
  const std::int64_t goal = backed_chunks_ + chunks;
  for (std::int64_t chunk = 0; chunk < std::ssize(backed_) && backed_chunks_ < goal; ++chunk) {
    if (!backed_[chunk]) back(chunk);
  }
}

void PageMemory::give_up(std::int64_t chunk) {
  const auto [first, end] = pages_on(chunk);
  free_.erase(free_.lower_bound(static_cast<Page>(first)), free_.lower_bound(static_cast<Page>(end)));
  range_.give_up(chunk);
  backed_[chunk] = false;
  --backed_chunks_;
}

void PageMemory::give_up_all_but(const Choice& choice) {
  for (std::int64_t chunk = 0; chunk < std::ssize(backed_); ++chunk) {
    if (backed_[chunk] && !choice.needed[chunk]) give_up(chunk);
  }
}

}  // namespace kernelgen::kv
