#include "runtime/kv/prefix_reuse.h"

#include <algorithm>
#include <utility>

namespace kernelgen::kv {
namespace {

using Node = PrefixTree::Node;

// For layers that write no checkpoints, whose states can be cached only between steps.
constexpr std::int64_t kUsualStateInterval = 256;

void offer_pages(const Pool& pool, PrefixTree& tree, Node* node, const Sequence& sequence, std::int64_t entry) {
  for (int group = 0; group < pool.group_count(); ++group) {
    if (!pool.retention(group).recurrent) tree.offer(node, group, sequence.lists[group].at(entry));
  }
}

// The node after `pages` of the sequence's cached pages.
Node* ancestor(const Prefix& prefix, std::int64_t pages) {
  Node* node = prefix.node;
  for (std::int64_t entry = prefix.cached_pages; entry > pages; --entry) node = node->parent;
  return node;
}

void move_to(PrefixTree& tree, Prefix& prefix, Node* pinned, std::int64_t pages) {
  tree.unpin(std::exchange(prefix.node, pinned));
  prefix.cached_pages = pages;
}

}  // namespace

void reuse_prefix(Pool& pool, Sequence& sequence, std::int64_t rewind_margin) {
  Prefix& prefix = sequence.prefix;
  if (prefix.tokens.empty()) return;
  const PrefixTree::Match match = pool.take_prefix(prefix.salt, prefix.tokens, rewind_margin);
  for (std::size_t group = 0; group < match.runs.size(); ++group) {
    sequence.lists[group] = PageList(match.runs[group].first_entry, match.runs[group].pages);
  }
  sequence.length = prefix.last_cached_state = match.length;
  prefix.node = match.last_whole_page;
  prefix.cached_pages = match.length / pool.page_size();
}

void cache_pages(Pool& pool, Sequence& sequence) {
  Prefix& prefix = sequence.prefix;
  const std::int64_t page_size = pool.page_size();
  const std::int64_t known = std::min(sequence.length, std::ssize(prefix.tokens));
  if (known == 0 || (prefix.node != nullptr && known < (prefix.cached_pages + 1) * page_size)) return;
  pool.with_prefixes([&](PrefixTree& tree) {
    if (prefix.node == nullptr) prefix.node = tree.root(prefix.salt);
    for (std::int64_t entry = prefix.cached_pages; entry < known / page_size; ++entry) {
      const auto tokens = std::span(prefix.tokens).subspan(entry * page_size, page_size);
      move_to(tree, prefix, tree.child(prefix.node, tokens), entry + 1);
      offer_pages(pool, tree, prefix.node, sequence, entry);
    }
  });
}

void cache_state(Pool& pool, Sequence& sequence, std::int64_t position, Page state) {
  Prefix& prefix = sequence.prefix;
  if (position == 0 || position > std::ssize(prefix.tokens)) return;
  const std::int64_t entry = (position - 1) / pool.page_size();
  const auto tokens = std::span(prefix.tokens).first(position).subspan(entry * pool.page_size());
  pool.with_prefixes([&](PrefixTree& tree) {
    Node* const node = tree.child(ancestor(prefix, entry), tokens);
    offer_pages(pool, tree, node, sequence, entry);
    tree.offer(node, pool.recurrent_group().value(), state);
    tree.unpin(node);
  });
  prefix.last_cached_state = position;
}

bool state_is_due(const Pool& pool, const Sequence& sequence, std::int64_t start) {
  const std::int64_t interval = pool.checkpoint_tokens() != 0 ? pool.checkpoint_tokens() : kUsualStateInterval;
  const std::int64_t last = sequence.prefix.last_cached_state;
  return start > last && sequence.length - last > interval;
}

void cache_all(Pool& pool, Sequence& sequence) {
  const Prefix& prefix = sequence.prefix;
  if (prefix.node == nullptr) return;
  if (const auto group = pool.recurrent_group(); group && !sequence.state_lost) {
    cache_state(pool, sequence, sequence.length, sequence.lists[*group].last());
  }
  // Another sequence may have cached these tokens first, in pages that have been evicted since.
  pool.with_prefixes([&](PrefixTree& tree) {
    Node* node = prefix.node;
    for (std::int64_t entry = prefix.cached_pages - 1; entry >= 0; --entry, node = node->parent) {
      offer_pages(pool, tree, node, sequence, entry);
    }
  });
}

void touch_prefix(Pool& pool, const Sequence& sequence) {
  if (sequence.prefix.node == nullptr) return;
  pool.with_prefixes([&](PrefixTree& tree) {
    for (const Node* node = sequence.prefix.node; node != nullptr; node = node->parent) {
      for (int group = 0; group < pool.group_count(); ++group) {
        if (pool.retention(group) == Retention{}) tree.touch(group, node->pages[group]);
      }
    }
  });
}

void forget_tokens(Pool& pool, Sequence& sequence, std::int64_t length) {
  Prefix& prefix = sequence.prefix;
  if (length < std::ssize(prefix.tokens)) prefix.tokens.resize(length);
  if (length < prefix.last_cached_state) prefix.last_cached_state = 0;
  const std::int64_t pages = length / pool.page_size();
  if (prefix.node == nullptr || (length > 0 && pages >= prefix.cached_pages)) return;
  pool.with_prefixes([&](PrefixTree& tree) {
    move_to(tree, prefix, length == 0 ? nullptr : PrefixTree::pin(ancestor(prefix, pages)), pages);
  });
}

void fork_prefix(Pool& pool, const Sequence& parent, Sequence& child) {
  child.prefix = parent.prefix;
  if (child.prefix.node != nullptr) pool.with_prefixes([&](PrefixTree&) { PrefixTree::pin(child.prefix.node); });
  forget_tokens(pool, child, parent.length);
}

}  // namespace kernelgen::kv
