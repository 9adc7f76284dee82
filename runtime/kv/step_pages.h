#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/kv/pool.h"
#include "runtime/kv/sequence.h"

namespace kernelgen::kv {

// The entries that a sequence of this length has in a group's list.
std::int64_t entries_for(const Pool& pool, int group, std::int64_t length);

// The pages that a step adds to its sequences. Until it is committed, the pages that they replace are kept as well.
class StepPages {
 public:
  // Takes all the pages or none, and puts them into the sequences' lists.
  StepPages(Pool& pool, std::vector<Extension> batch, bool state_in_place, CUstream stream);

  std::span<const Extension> batch() const { return batch_; }
  bool state_in_place() const { return state_in_place_; }

  void queue_copies(CUstream stream) const;
  void release_replaced();
  void undo();

 private:
  // Last pages that the step would write to, but must leave as they are.
  struct Replacements {
    std::vector<Sequence*> sequences;
    std::vector<Page> originals;
    std::vector<Page> copies;
  };

  std::vector<Sequence*> sequences_to_copy(int group) const;
  void hand_out(int group, std::span<const Page> pages);

  Pool& pool_;
  std::vector<Extension> batch_;
  bool state_in_place_;
  std::vector<Replacements> replacements_;  // by group
};

}  // namespace kernelgen::kv
