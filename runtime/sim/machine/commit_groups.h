#pragma once

#include <vector>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

// Asynchronous operations in flight, in the groups that commit_group closes and wait_group counts.
template <class Operation>
class CommitGroups {
 public:
  void add(const Operation& operation) { entries_.push_back({operation, open_group_}); }
  void commit() { ++open_group_; }

  // Finishes the committed operations, except those of the newest `pending_groups` groups.
  template <class Finish>
  void wait(U32 pending_groups, Finish finish) {
    auto entry = entries_.begin();
    for (; entry != entries_.end() && open_group_ - entry->group > pending_groups; ++entry) finish(entry->operation);
    entries_.erase(entries_.begin(), entry);
  }

  // Committed or not.
  template <class Finish>
  void finish_all(Finish finish) {
    for (const Entry& entry : entries_) finish(entry.operation);
    entries_.clear();
  }

 private:
  struct Entry {
    Operation operation;
    U32 group;
  };

  std::vector<Entry> entries_;
  U32 open_group_ = 0;
};

}  // namespace kernelgen::sim
