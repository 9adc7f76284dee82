// A plain model of a sequence, and layers that the host plays. They write and read only through a step's tensors, as
// kernels do. What they store for a token is a hash of its salt and its whole prefix, so no wrong page can pass.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "tests/runtime/kv/fixture.h"

namespace kernelgen::plain {

using Tokens = std::vector<std::int32_t>;

inline constexpr std::int64_t kPageSize = 3;
inline constexpr std::int64_t kMargin = 5;
inline constexpr std::int64_t kCheckpointTokens = 64;
inline constexpr std::array<std::int64_t, 5> kWindows = {0, 7, 0, 60, 7};  // of the paged layers
inline constexpr int kSharedLayer = 4;
inline constexpr int kSourceLayer = 1;  // whose cache it reads
inline constexpr int kStateLayer = kWindows.size();

inline std::uint64_t next_hash(std::uint64_t hash, std::int64_t token) {
  hash = (hash + token + 1) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

inline std::int32_t stored(std::uint64_t hash, int layer) { return static_cast<std::int32_t>(hash + layer); }

struct Sequence {
  explicit Sequence(std::string_view own_salt = {}) : salt(own_salt) {
    for (const char byte : salt) hashes[0] = next_hash(hashes[0], 1000 + byte);
  }

  std::int64_t length() const { return std::ssize(tokens); }
  std::int64_t first_entry(std::int64_t window) const {
    return window == 0 ? 0 : std::max<std::int64_t>(peak - kMargin - window + 1, 0) / kPageSize;
  }
  void append(std::int32_t token) {
    tokens.push_back(token);
    hashes.push_back(next_hash(hashes.back(), token));
  }
  void forget_ids(std::int64_t from) { ids.resize(std::min(from, std::ssize(ids))); }
  void truncate(std::int64_t count) {
    tokens.resize(count);
    hashes.resize(count + 1);
    forget_ids(count);
    if (count == 0) peak = 0;
    state_lost = false;
  }

  std::string salt;
  Tokens tokens;                            // those that were computed
  std::vector<std::uint64_t> hashes = {1};  // of each prefix of them, from the empty one
  Tokens ids;                               // those that the cache was told, which may be more or fewer
  std::int64_t peak = 0;                    // the greatest length since it was last empty
  bool state_lost = false;
};

// A sequence's new tokens in a step.
struct Row {
  std::int64_t id;
  Tokens tokens;
  Tokens parents;

  std::int64_t count() const { return std::ssize(tokens); }
  // From the root to `last`, which may be -1.
  Tokens branch(std::int32_t last) const {
    Tokens path;
    for (; last >= 0; last = parents[last]) path.insert(path.begin(), last);
    return path;
  }
  bool is_chain() const { return std::ssize(branch(static_cast<std::int32_t>(count()) - 1)) == count(); }
};

struct Layers {
  const char* state_name = nullptr;  // null if no layer is recurrent
  bool checkpoints = false;
  bool write_indices = false;
};

// The layers' work in one open step.
class HostStep {
 public:
  HostStep(const KvCache& cache, Layers layers, bool drafts) : cache_(cache), layers_(layers), drafts_(drafts) {}

  // Returns how many checkpoints it wrote.
  std::int64_t run(const std::vector<Row>& rows, const std::map<std::int64_t, Sequence>& sequences) {
    std::vector<std::vector<std::uint64_t>> hashes;
    for (const Row& row : rows) {
      const Sequence& sequence = sequences.at(row.id);
      const std::int64_t index = std::ssize(hashes);
      hashes.push_back(write_tokens(index, row, sequence));
      if (layers_.state_name != nullptr && row.count() > 0) write_states(index, sequence, hashes.back());
    }
    for (std::int64_t index = 0; index < std::ssize(rows); ++index) {
      expect_contents(index, sequences.at(rows[index].id), hashes[index]);
    }
    for (const auto& [slot, index] : readers_) {
      EXPECT_TRUE(!writers_.contains(slot) || writers_[slot] == index) << "slot " << slot << " is read and written";
    }
    return checkpoints_;
  }

 private:
  const kernelgen_tensor* of_states(const char* name) const { return cache_.tensor(kStateLayer, name); }

  // Returns the new tokens' hashes.
  std::vector<std::uint64_t> write_tokens(std::int64_t index, const Row& row, const Sequence& sequence) const {
    const std::int64_t offset = element(cache_.tensor(0, "cu_seqlens"), index);
    EXPECT_EQ(element(cache_.tensor(0, "cu_seqlens"), index + 1), offset + row.count());
    const kernelgen_tensor* positions = cache_.tensor(0, "positions");
    std::vector<std::uint64_t> hashes;
    for (std::int32_t token = 0; token < row.count(); ++token) {
      const std::int32_t parent = row.parents[token];
      hashes.push_back(next_hash(parent < 0 ? sequence.hashes.back() : hashes[parent], row.tokens[token]));
      EXPECT_EQ(element(positions, offset + token),
                parent < 0 ? sequence.length() : element(positions, offset + parent) + 1);
      if (layers_.state_name != nullptr || token >= 64) continue;
      const auto mask = [&](int of) { return element<std::uint64_t>(cache_.tensor(0, "tree_mask"), offset + of); };
      EXPECT_EQ(mask(token), (parent < 0 ? 0 : mask(parent)) | std::uint64_t{1} << token);
    }
    for (int layer = 0; layer < kSharedLayer; ++layer) {
      const kernelgen_tensor* slots = cache_.tensor(layer, "slot_mapping");
      const kernelgen_tensor* values = cache_.tensor(layer, "value");
      for (std::int64_t token = 0; token < row.count(); ++token) {
        const std::int32_t slot = element(slots, offset + token);
        set_element(values, slot / kPageSize, slot % kPageSize * values->strides[1], stored(hashes[token], layer));
      }
    }
    return hashes;
  }

  void write_states(std::int64_t index, const Sequence& sequence, const std::vector<std::uint64_t>& hashes) {
    const kernelgen_tensor* states = of_states(layers_.state_name);
    const kernelgen_tensor* slots = of_states(drafts_ ? "draft_indices" : "state_indices");
    const std::int32_t start = element(slots, index, drafts_ ? element(of_states("num_accepted"), index) - 1 : 0);
    ASSERT_GE(start, 0) << "row " << index << " counts as padding";
    ASSERT_EQ(element<bool>(of_states("has_state"), index), sequence.length() > 0);
    EXPECT_TRUE(sequence.length() == 0 || element(states, start) == stored(sequence.hashes.back(), kStateLayer));
    readers_.emplace(start, index);

    const auto write = [&](std::int32_t slot, std::int64_t after) {
      ASSERT_GE(slot, 0);
      EXPECT_TRUE(writers_.emplace(slot, index).second) << "slot " << slot << " is written twice";
      set_element(states, slot, 0, stored(hashes[after - 1], kStateLayer));
    };
    const std::int64_t count = std::ssize(hashes);
    if (drafts_) {
      for (std::int64_t token = 0; token < count; ++token) write(element(slots, index, token), token + 1);
      return;
    }
    write(layers_.write_indices ? element(of_states("write_indices"), index) : start, count);
    for (std::int64_t column = 0; layers_.checkpoints && column < count / kCheckpointTokens; ++column) {
      const std::int32_t slot = element(of_states("checkpoint_indices"), index, column);
      if (slot < 0) continue;
      write(slot, (column + 1) * kCheckpointTokens);
      ++checkpoints_;
    }
  }

  void expect_contents(std::int64_t index, const Sequence& sequence, const std::vector<std::uint64_t>& added) const {
    std::vector<std::uint64_t> hashes(sequence.hashes.begin() + 1, sequence.hashes.end());
    hashes.insert(hashes.end(), added.begin(), added.end());
    ASSERT_EQ(element(cache_.tensor(0, "seq_lens"), index), std::ssize(hashes));
    std::vector<std::int32_t> pages((hashes.size() + kPageSize - 1) / kPageSize);
    for (int layer = 0; layer < kStateLayer && !pages.empty(); ++layer) {
      const kernelgen_tensor* table = cache_.tensor(layer, "block_table");
      read_device(pages.data(), static_cast<std::int32_t*>(table->data) + index * table->strides[0], 4 * pages.size());
      const kernelgen_tensor* values = cache_.tensor(layer, "value");
      const std::int64_t first_held = sequence.first_entry(kWindows[layer]) * kPageSize;
      for (std::int64_t position = 0; position < std::ssize(hashes); ++position) {
        const std::int32_t page = pages[position / kPageSize];
        const std::int32_t expected = stored(hashes[position], layer == kSharedLayer ? kSourceLayer : layer);
        const bool right =
            position < first_held
                ? page == -1
                : page >= 0 && element(values, page, position % kPageSize * values->strides[1]) == expected;
        if (!right) FAIL() << "layer " << layer << ", row " << index << ", position " << position << ", page " << page;
      }
    }
  }

  const KvCache& cache_;
  Layers layers_;
  bool drafts_;
  std::multimap<std::int32_t, std::int64_t> readers_;  // the rows that read each state slot
  std::map<std::int32_t, std::int64_t> writers_;
  std::int64_t checkpoints_ = 0;
};

}  // namespace kernelgen::plain
