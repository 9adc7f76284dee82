// The pages that a step adds to its sequences, with copy-on-write as in vLLM's PagedAttention (Kwon et al., 2023).
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/kv/drafts.h"
#include "runtime/kv/sequence.h"

namespace kernelgen::kv {

// A sequence's part in a step.
struct Extension {
  Sequence* sequence;
  std::int64_t start;  // its length before the step
  std::int64_t new_tokens;
  DraftTree tree;
  Branch kept;

  // Recurrent layers start from `start_state`. On their way they fill `passing_states`: one after each draft, or one
  // at each checkpoint from number `first_checkpoint` on.
  Page start_state = kNoPage;
  std::span<const Page> passing_states;
  std::int64_t first_checkpoint = 0;

  std::int64_t end() const { return start + new_tokens; }
};

// How a step's recurrent layers write their states.
struct StateWrites {
  bool drafts = false;         // after every token
  bool in_place = false;       // over the old one, unless that is shared
  bool write_indices = false;  // to another slot than they read, so that nothing is copied
};

// Until the step is committed, the pages that its own replace are kept as well.
class StepPages {
 public:
  // Only plans.
  StepPages(Pool& pool, std::vector<Extension> batch, StateWrites writes);

  std::span<Extension> batch() { return batch_; }
  std::span<const Extension> batch() const { return batch_; }
  StateWrites writes() const { return writes_; }

  // Checkpoints are left out where there is no room for them, so they do not count.
  bool fits() const { return pool_.can_take(counts_); }
  // Takes all the pages or none, and puts them into the sequences' lists.
  void take(CUstream stream);
  void queue_copies(CUstream stream) const;

  // Gives each sequence the tokens that it keeps, and caches its new prefixes.
  void commit();
  void undo();

 private:
  // Last pages that the step would write to, but must leave as they are.
  struct Replacements {
    std::vector<Sequence*> sequences;
    std::vector<Page> originals;
    std::vector<Page> copies;
  };

  bool drafts_states(int group) const { return writes_.drafts && pool_.retention(group).recurrent; }
  std::vector<Sequence*> sequences_to_copy(int group) const;
  std::int64_t checkpoints_of(const Extension& extension) const;
  std::int64_t passing_states_of(const Extension& extension, std::int64_t most_checkpoints) const;
  std::vector<std::int64_t> counts_with(std::int64_t most_checkpoints) const;
  void hand_out(int group, std::span<const Page> pages);
  void hand_out_states(int group, std::span<const Page> states, std::int64_t most_checkpoints);
  void drop_rejected(int group);
  void cache_states(int group, const Extension& extension) const;

  Pool& pool_;
  std::vector<Extension> batch_;
  StateWrites writes_;
  std::vector<Replacements> replacements_;  // by group
  std::vector<std::int64_t> counts_;        // likewise, without checkpoints
  std::vector<Page> passing_states_;
};

}  // namespace kernelgen::kv
