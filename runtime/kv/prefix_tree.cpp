#include "runtime/kv/prefix_tree.h"

#include <algorithm>
#include <utility>

namespace kernelgen::kv {
namespace {

std::string_view key_of(std::span<const Token> tokens) {
  return {reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()};
}

}  // namespace

std::size_t PrefixTree::KeyHash::operator()(const Key& key) const {
  return std::hash<std::string_view>()(key.bytes) ^ std::hash<const Node*>()(key.parent);
}

PrefixTree::PrefixTree(const std::vector<Retention>& groups, std::int64_t page_size) : page_size_(page_size) {
  for (const Retention& retention : groups) groups_.push_back({retention});
}

PrefixTree::Node* PrefixTree::find(const Node* parent, std::string_view bytes) const {
  const auto found = nodes_.find({parent, bytes});
  return found == nodes_.end() ? nullptr : found->second.get();
}

std::optional<std::int64_t> PrefixTree::leaf_tokens(const Node& node) const {
  const auto tokens = static_cast<std::int64_t>(node.key.size() / sizeof(Token));
  return node.parent != nullptr && tokens < page_size_ ? std::optional(tokens) : std::nullopt;
}

PrefixTree::Node* PrefixTree::pinned(Node* parent, std::string_view bytes) {
  if (Node* const found = find(parent, bytes)) return pin(found);
  auto owned = std::make_unique<Node>(Node{parent, std::string(bytes), std::vector(groups_.size(), kNoPage)});
  Node* const node = owned.get();
  nodes_.emplace(Key{parent, node->key}, std::move(owned));
  pin(parent);
  if (const auto tokens = leaf_tokens(*node)) ++parent->leaves[*tokens];
  return pin(node);
}

PrefixTree::Node* PrefixTree::child(Node* parent, std::span<const Token> tokens) {
  return pinned(parent, key_of(tokens));
}

PrefixTree::Node* PrefixTree::pin(Node* node) {
  if (node != nullptr) ++node->holds;
  return node;
}

void PrefixTree::unpin(Node* node) {
  while (node != nullptr && --node->holds == 0) {
    Node* const parent = node->parent;
    if (const auto tokens = leaf_tokens(*node); tokens && --parent->leaves[*tokens] == 0) parent->leaves.erase(*tokens);
    nodes_.erase(nodes_.find({parent, node->key}));
    node = parent;
  }
}

// The first page that a sequence of this length needs of a group. A recurrent one needs only that of its last token.
std::int64_t PrefixTree::first_entry(int group, std::int64_t length, std::int64_t margin) const {
  const Retention& retention = groups_[group].retention;
  return (retention.recurrent ? length - 1 : retention.first_read(length - margin)) / page_size_;
}

// Each group has all pages from its entry of `run_starts` up to `last`'s parent.
bool PrefixTree::serves(const Node& last, std::int64_t length, std::span<const std::int64_t> run_starts,
                        std::int64_t margin) const {
  const std::int64_t end = ceil_div(length, page_size_);
  for (int group = 0; group < std::ssize(groups_); ++group) {
    if (first_entry(group, length, margin) < (last.pages[group] == kNoPage ? end : run_starts[group])) return false;
  }
  return true;
}

PrefixTree::Match PrefixTree::match(std::string_view salt, std::span<const Token> tokens, std::int64_t margin) {
  Node* best = nullptr;
  std::int64_t best_length = 0;
  std::vector<std::int64_t> run_starts(groups_.size());
  Node* node = find(nullptr, salt);
  for (std::int64_t start = 0; node != nullptr; start += page_size_) {
    const auto try_child = [&](std::int64_t count) -> Node* {
      if (start + count > std::ssize(tokens)) return nullptr;
      Node* const found = find(node, key_of(tokens.subspan(start, count)));
      if (found != nullptr && serves(*found, start + count, run_starts, margin)) {
        best = found;
        best_length = start + count;
      }
      return found;
    };
    for (const auto& [count, leaves] : node->leaves) try_child(count);
    node = try_child(page_size_);
    for (std::size_t group = 0; node != nullptr && group < groups_.size(); ++group) {
      if (node->pages[group] == kNoPage) run_starts[group] = start / page_size_ + 1;
    }
  }
  return best == nullptr ? Match{} : match_ending_at(best, best_length, margin);
}

PrefixTree::Match PrefixTree::match_ending_at(Node* last, std::int64_t length, std::int64_t margin) const {
  Match match{length};
  for (int group = 0; group < std::ssize(groups_); ++group) {
    const std::int64_t first = first_entry(group, length, margin);
    std::vector<Page> pages(ceil_div(length, page_size_) - first);
    const Node* node = last;
    for (auto page = pages.rbegin(); page != pages.rend(); ++page, node = node->parent) *page = node->pages[group];
    match.runs.push_back({groups_[group].retention.recurrent ? 0 : first, std::move(pages)});
  }
  match.last_whole_page = pin(leaf_tokens(*last) ? last->parent : last);
  return match;
}

void PrefixTree::offer(Node* node, int group, Page page) {
  if (node->pages[group] != kNoPage) {
    touch(group, node->pages[group]);
  } else if (page != kNoPage) {
    std::vector<CachedPage>& pages = groups_[group].pages;
    if (page >= std::ssize(pages)) pages.resize(static_cast<std::size_t>(page) + 1);
    pages[page].nodes.push_back(node);
    pin(node)->pages[group] = page;
  }
}

void PrefixTree::set_evictable(int group, Page page, bool evictable) {
  std::list<Use>& uses = groups_[group].evictable;
  auto& last_use = groups_[group].pages[page].last_use;
  if (last_use) uses.erase(*last_use);
  last_use = evictable ? std::optional(uses.insert(uses.end(), {page, ++time_})) : std::nullopt;
}

void PrefixTree::touch(int group, Page page) {
  if (holds(group, page) && groups_[group].pages[page].last_use) set_evictable(group, page, true);
}

void PrefixTree::forget(int group, Page page) {
  set_evictable(group, page, false);
  for (Node* node : std::exchange(groups_[group].pages[page].nodes, {})) {
    node->pages[group] = kNoPage;
    unpin(node);
  }
}

void PrefixTree::forget_all() {
  for (int group = 0; group < std::ssize(groups_); ++group) {
    for (Page page = 0; page < std::ssize(groups_[group].pages); ++page) forget(group, page);
  }
}

}  // namespace kernelgen::kv
