// The cached prefixes of a pool, as a tree of pages keyed by their token ids, after SGLang's RadixAttention (Zheng et
// al., 2024).
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/kv/pages.h"
#include "specs/caches.h"

namespace kernelgen::kv {

using Token = std::int32_t;

// A root stands for a salt, and any other node for the next page of tokens. A node's key is its parent and its very
// ids, so no collision of hashes can make a false match. A state that lies within a page is a leaf with fewer ids.
//
// A cached page that no sequence holds is evictable. The pool says when that changes, and guards the tree with its
// lock.
class PrefixTree {
 public:
  // It lives while it has a page, a child or a pin.
  struct Node {
    Node* parent;
    std::string key;
    std::vector<Page> pages;                      // by group; a recurrent one has the state after the last token
    std::map<std::int64_t, std::int64_t> leaves;  // how many children have each count of tokens below a page's
    std::int64_t holds = 0;
  };

  struct Use {
    Page page;
    std::int64_t time;
  };

  struct Match {
    struct Run {
      std::int64_t first_entry;
      std::vector<Page> pages;
    };

    std::int64_t length = 0;
    Node* last_whole_page = nullptr;  // or the root; pinned
    std::vector<Run> runs;            // by group
  };

  PrefixTree(const std::vector<Retention>& groups, std::int64_t page_size);

  // The longest prefix of `tokens` that every group can serve, with `margin` more tokens of each window.
  Match match(std::string_view salt, std::span<const Token> tokens, std::int64_t margin);

  // These find or add a node, and pin it.
  Node* root(std::string_view salt) { return pinned(nullptr, salt); }
  Node* child(Node* parent, std::span<const Token> tokens);
  static Node* pin(Node* node);
  void unpin(Node* node);

  // Caches a page that a sequence holds. If the node has one already, that one counts as used.
  void offer(Node* node, int group, Page page);

  bool holds(int group, Page page) const {
    const std::vector<CachedPage>& pages = groups_[group].pages;
    return page >= 0 && page < std::ssize(pages) && !pages[page].nodes.empty();
  }
  // The page, if it is cached, has lost its last reference or gained its first.
  void set_evictable(int group, Page page, bool evictable);
  void touch(int group, Page page);

  std::int64_t evictable_count(int group) const { return std::ssize(groups_[group].evictable); }
  // The least recently used first. Time counts uses.
  const std::list<Use>& evictable(int group) const { return groups_[group].evictable; }
  std::int64_t now() const { return time_; }

  // The caller frees an evictable page.
  void forget(int group, Page page);
  void forget_all();

 private:
  struct Key {
    const Node* parent;
    std::string_view bytes;

    bool operator==(const Key&) const = default;
  };
  struct KeyHash {
    std::size_t operator()(const Key& key) const;
  };
  struct CachedPage {
    std::vector<Node*> nodes;  // that of the whole page, and leaves that end within it
    std::optional<std::list<Use>::iterator> last_use;
  };
  struct Group {
    Retention retention;
    std::vector<CachedPage> pages;
    std::list<Use> evictable;
  };

  Node* find(const Node* parent, std::string_view bytes) const;
  Node* pinned(Node* parent, std::string_view bytes);
  std::optional<std::int64_t> leaf_tokens(const Node& node) const;
  std::int64_t first_entry(int group, std::int64_t length, std::int64_t margin) const;
  bool serves(const Node& last, std::int64_t length, std::span<const std::int64_t> run_starts,
              std::int64_t margin) const;
  Match match_ending_at(Node* last, std::int64_t length, std::int64_t margin) const;

  std::vector<Group> groups_;
  std::int64_t page_size_;
  std::unordered_map<Key, std::unique_ptr<Node>, KeyHash> nodes_;
  std::int64_t time_ = 0;
};

}  // namespace kernelgen::kv
