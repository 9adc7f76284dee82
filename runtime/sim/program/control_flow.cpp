#include "runtime/sim/program/control_flow.h"

#include <algorithm>

namespace kernelgen::sim {
namespace {

void mark_block_starts(std::vector<Instruction>& code) {
  code[0].starts_block = true;
  for (U32 index = 0; index < code.size(); ++index) {
    for (const U32 target : code[index].targets) code[target].starts_block = true;
    if (code[index].jumps() && index + 1 < code.size()) code[index + 1].starts_block = true;
  }
}

// A weak topological order: strongly connected components in topological order, and the same again inside each loop
// once its head is taken out.
class Ranker {
 public:
  Ranker(const std::vector<BasicBlock>& blocks, std::vector<Instruction>& code)
      : blocks_(blocks), code_(code), open_(blocks.size(), false) {}

  void rank(const std::vector<U32>& region) {
    for (const std::vector<U32>& component : components(region)) {
      const BasicBlock& head = blocks_[component.front()];
      for (U32 index = head.first; index <= head.last; ++index) code_[index].rank = next_rank_++;
      if (component.size() > 1) rank({component.begin() + 1, component.end()});
      code_[head.first].repeat_rank = next_rank_++;
    }
  }

 private:
  // Kosaraju's algorithm. Each component starts with a block by which it is entered.
  std::vector<std::vector<U32>> components(const std::vector<U32>& region) {
    std::vector<U32> finished;
    for (const U32 block : region) open_[block] = true;
    for (const U32 block : entries_first(region)) search(block, &BasicBlock::successors, finished);
    for (const U32 block : region) open_[block] = true;
    std::vector<std::vector<U32>> found;
    std::ranges::reverse(finished);
    for (const U32 block : finished) {
      if (!open_[block]) continue;
      search(block, &BasicBlock::predecessors, found.emplace_back());
      std::ranges::reverse(found.back());
    }
    return found;
  }

  std::vector<U32> entries_first(const std::vector<U32>& region) const {
    std::vector<U32> order;
    for (const U32 block : region) {
      const auto is_outside = [&](U32 predecessor) { return !open_[predecessor]; };
      if (std::ranges::any_of(blocks_[block].predecessors, is_outside)) order.push_back(block);
    }
    order.insert(order.end(), region.begin(), region.end());
    return order;
  }

  // Appends the open blocks that `start` reaches, in post-order, and closes them.
  void search(U32 start, std::vector<U32> BasicBlock::* edges, std::vector<U32>& finished) {
    std::vector<std::pair<U32, std::size_t>> stack;
    const auto enter = [&](U32 block) {
      if (open_[block]) stack.emplace_back(block, 0);
      open_[block] = false;
    };
    for (enter(start); !stack.empty();) {
      auto& [block, next_edge] = stack.back();
      const std::vector<U32>& neighbours = blocks_[block].*edges;
      if (next_edge < neighbours.size()) {
        enter(neighbours[next_edge++]);
      } else {
        finished.push_back(block);
        stack.pop_back();
      }
    }
  }

  const std::vector<BasicBlock>& blocks_;
  std::vector<Instruction>& code_;
  std::vector<bool> open_;
  U32 next_rank_ = 0;
};

}  // namespace

std::vector<BasicBlock> find_basic_blocks(std::vector<Instruction>& code) {
  mark_block_starts(code);
  std::vector<BasicBlock> blocks;
  std::vector<U32> block_of(code.size());
  for (U32 index = 0; index < code.size(); ++index) {
    if (code[index].starts_block) blocks.push_back({.first = index});
    blocks.back().last = index;
    block_of[index] = static_cast<U32>(blocks.size()) - 1;
  }
  for (U32 block = 0; block < blocks.size(); ++block) {
    const Instruction& last = code[blocks[block].last];
    std::vector<U32>& successors = blocks[block].successors;
    for (const U32 target : last.targets) successors.push_back(block_of[target]);
    if (!last.jumps() || last.guard) successors.push_back(block + 1);
    for (const U32 successor : successors) blocks[successor].predecessors.push_back(block);
  }
  return blocks;
}

void rank_instructions(const std::vector<BasicBlock>& blocks, std::vector<Instruction>& code) {
  std::vector<U32> all(blocks.size());
  for (U32 block = 0; block < all.size(); ++block) all[block] = block;
  Ranker(blocks, code).rank(all);
}

}  // namespace kernelgen::sim
