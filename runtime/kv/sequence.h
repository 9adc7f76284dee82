// A sequence: its pages in each group, and its token ids.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "runtime/kv/pool.h"

namespace kernelgen::kv {

// A sequence's row of one group's block table, or the page of its state. It knows which entries the device has yet to
// get.
class PageList {
 public:
  PageList() = default;
  PageList(std::int64_t first, std::span<const Page> pages) : pages_(first, kNoPage), first_(first) {
    pages_.insert(pages_.end(), pages.begin(), pages.end());
  }

  // Entries before first() have fallen behind a window.
  std::int64_t first() const { return first_; }
  std::int64_t end() const { return std::ssize(pages_); }
  Page at(std::int64_t entry) const { return entry >= first_ && entry < end() ? pages_[entry] : kNoPage; }
  Page last() const { return at(end() - 1); }
  std::int64_t slot(std::int64_t position, std::int64_t page_size) const {
    return at(position / page_size) * page_size + position % page_size;
  }
  std::vector<Page> pages() const { return {pages_.begin() + first_, pages_.end()}; }

  void append(Page page) { pages_.push_back(page); }

  // These two add what they drop to `dropped`.
  void drop_from(std::int64_t entry, std::vector<Page>& dropped) {
    for (; end() > std::max(entry, first_); pages_.pop_back()) dropped.push_back(pages_.back());
    first_ = std::min(first_, entry);
    pages_.resize(std::min(end(), entry));
    sent_first_ = std::min(sent_first_, entry);
    sent_end_ = std::min(sent_end_, entry);
  }
  void drop_before(std::int64_t entry, std::vector<Page>& dropped) {
    for (; first_ < entry; ++first_) dropped.push_back(pages_[first_]);
  }

  // The device lacks the entries from sent_first() to first(), and from sent_end() to end().
  std::int64_t sent_first() const { return sent_first_; }
  std::int64_t sent_end() const { return sent_end_; }
  void mark_sent() {
    sent_first_ = first_;
    sent_end_ = end();
  }
  void mark_unsent() { sent_first_ = sent_end_ = 0; }

 private:
  std::vector<Page> pages_;  // by entry
  std::int64_t first_ = 0;
  std::int64_t sent_first_ = 0;
  std::int64_t sent_end_ = 0;
};

// What a sequence's tokens are, as far as the caller has said, and how much of it the prefix tree has been offered.
struct Prefix {
  std::string salt;
  std::vector<Token> tokens;         // they may run past the sequence's length, or stop short of it
  PrefixTree::Node* node = nullptr;  // pinned; that of its last cached page, or the root
  std::int64_t cached_pages = 0;
  std::int64_t last_cached_state = 0;  // a position
};

struct Sequence {
  static constexpr std::int64_t kNoRow = -1;

  std::int64_t id;
  std::int64_t home_row;        // where the device keeps its tables between steps
  std::vector<PageList> lists;  // by group
  std::int64_t length = 0;
  std::int64_t batch_row = kNoRow;  // in its last step
  std::int64_t last_named = 0;      // the last call whose list of sequences named it
  bool state_lost = false;
  Prefix prefix;
};

// The entries that a sequence of this length has in a group's list.
inline std::int64_t entries_for(const Pool& pool, int group, std::int64_t length) {
  return pool.retention(group).recurrent ? std::min<std::int64_t>(length, 1) : ceil_div(length, pool.page_size());
}

}  // namespace kernelgen::kv
