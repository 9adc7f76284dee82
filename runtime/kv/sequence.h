#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "runtime/kv/basics.h"

namespace kernelgen::kv {

// A sequence's row of one group's block table, or its one state slot. It knows which entries the device has yet to get.
class PageList {
 public:
  // Entries before first() have fallen behind a window.
  std::int64_t first() const { return first_; }
  std::int64_t end() const { return first_ + std::ssize(pages_); }
  Page at(std::int64_t entry) const { return entry >= first_ && entry < end() ? pages_[entry - first_] : kNoPage; }
  Page last() const { return at(end() - 1); }
  std::vector<Page> pages() const { return {pages_.begin(), pages_.end()}; }

  void append(Page page) { pages_.push_back(page); }

  // These two add what they drop to `dropped`.
  void drop_from(std::int64_t entry, std::vector<Page>& dropped) {
    for (; end() > std::max(entry, first_); pages_.pop_back()) dropped.push_back(pages_.back());
    first_ = std::min(first_, entry);
    sent_first_ = std::min(sent_first_, entry);
    sent_end_ = std::min(sent_end_, entry);
  }
  void drop_before(std::int64_t entry, std::vector<Page>& dropped) {
    for (; first_ < entry; ++first_, pages_.pop_front()) dropped.push_back(pages_.front());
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
  std::deque<Page> pages_;
  std::int64_t first_ = 0;
  std::int64_t sent_first_ = 0;
  std::int64_t sent_end_ = 0;
};

struct Sequence {
  static constexpr std::int64_t kNoRow = -1;

  std::int64_t id;
  std::int64_t home_row;        // where the device keeps its tables between steps
  std::vector<PageList> lists;  // by group
  std::int64_t length = 0;
  std::int64_t batch_row = kNoRow;  // in its last step
  std::int64_t last_begin = 0;      // the last attempt at a step that named it
  bool state_lost = false;
};

struct Extension {
  Sequence* sequence;
  std::int64_t new_tokens;

  std::int64_t new_length() const { return sequence->length + new_tokens; }
};

}  // namespace kernelgen::kv
