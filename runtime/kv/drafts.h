// The shape of a sequence's new tokens in a step: a chain, or a tree of drafts as in SpecInfer (Miao et al., 2024).
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace kernelgen::kv {

class DraftTree {
 public:
  static constexpr std::int64_t kMostTokens = 64;  // the bits of a row of tree_mask

  // A chain, of any length.
  DraftTree() = default;
  // Refuses a parent that is neither -1 nor an earlier token.
  DraftTree(std::int64_t sequence, std::span<const std::int32_t> parents, std::int64_t max_draft_tokens);

  bool is_chain() const { return masks_.empty(); }
  // The token and its ancestors, as bits.
  std::uint64_t mask(std::int64_t token) const;
  std::int64_t depth(std::int64_t token) const;
  std::int64_t parent(std::int64_t token) const;

 private:
  std::vector<std::uint64_t> masks_;
};

// Which of its new tokens a sequence keeps.
struct Branch {
  std::int64_t count = 0;
  const std::int32_t* tokens = nullptr;  // or null for the first ones

  std::int64_t at(std::int64_t depth) const { return tokens != nullptr ? tokens[depth] : depth; }
  // How many of them already lie at their positions.
  std::int64_t in_place() const;
};

// Refuses more tokens than were drafted, and a set that is no path from a root.
void check_branch(std::int64_t sequence, const DraftTree& tree, std::int64_t new_tokens, Branch branch);

}  // namespace kernelgen::kv
