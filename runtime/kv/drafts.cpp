#include "runtime/kv/drafts.h"

#include <bit>

#include "support/error.h"

namespace kernelgen::kv {

DraftTree::DraftTree(std::int64_t sequence, std::span<const std::int32_t> parents, std::int64_t max_draft_tokens) {
  bool is_chain = true;
  for (std::int64_t token = 0; token < std::ssize(parents); ++token) {
    if (parents[token] < -1 || parents[token] >= token) {
      refuse("new token {} of sequence {} has the parent {}, which must be -1 or an earlier new token", token, sequence,
             parents[token]);
    }
    is_chain = is_chain && parents[token] == token - 1;
  }
  if (is_chain) return;
  if (std::ssize(parents) > max_draft_tokens) {
    refuse("sequence {} has a tree of {} tokens, but max_draft_tokens is {}", sequence, parents.size(),
           max_draft_tokens);
  }
  for (const std::int32_t parent : parents) {
    masks_.push_back((parent < 0 ? 0 : masks_[parent]) | std::uint64_t{1} << masks_.size());
  }
}

std::uint64_t DraftTree::mask(std::int64_t token) const {
  if (!is_chain()) return masks_[token];
  return token < kMostTokens ? ~std::uint64_t{0} >> (kMostTokens - 1 - token) : 0;
}

std::int64_t DraftTree::depth(std::int64_t token) const {
  return is_chain() ? token : std::popcount(masks_[token]) - 1;
}

std::int64_t DraftTree::parent(std::int64_t token) const {
  if (is_chain()) return token - 1;
  return static_cast<std::int64_t>(std::bit_width(masks_[token] ^ std::uint64_t{1} << token)) - 1;
}

std::int64_t Branch::in_place() const {
  if (tokens == nullptr) return count;
  std::int64_t depth = 0;
  while (depth < count && tokens[depth] == depth) ++depth;
  return depth;
}

void check_branch(std::int64_t sequence, const DraftTree& tree, std::int64_t new_tokens, Branch branch) {
  if (branch.count < 0 || branch.count > new_tokens) {
    refuse("cannot keep {} tokens of sequence {}: the step drafted {}", branch.count, sequence, new_tokens);
  }
  if (tree.is_chain() && branch.tokens == nullptr) return;
  for (std::int64_t depth = 0; depth < branch.count; ++depth) {
    const std::int64_t token = branch.at(depth);
    if (token < 0 || token >= new_tokens) {
      refuse("cannot keep new token {} of sequence {}: the step drafted {}", token, sequence, new_tokens);
    }
    const std::int64_t before = depth == 0 ? -1 : branch.at(depth - 1);
    if (tree.parent(token) != before) {
      refuse("the tokens to keep of sequence {} are no branch: the parent of new token {} is {}, not {}", sequence,
             token, tree.parent(token), before);
    }
  }
}

}  // namespace kernelgen::kv
