// A pool and its cache beside their plain model. Each operation is done on both, and they must agree.
#pragma once

#include <optional>
#include <unordered_set>

#include "tests/runtime/kv/plain_model.h"

namespace kernelgen::plain {

inline constexpr std::int64_t kMostSequences = 8;
inline constexpr std::int64_t kMaxLength = 240;
inline constexpr std::int64_t kMostStepTokens = 200;
inline constexpr std::int64_t kMostDrafts = 6;

using Events = std::map<std::string, int>;  // how often each has happened

struct Saved {
  Sequence sequence;
  std::vector<std::byte> bytes;
  const KvPool* origin;
};

class CheckedCache {
 public:
  CheckedCache(KvPool own_pool, Layers layers, Events& seen)
      : pool(std::move(own_pool)),
        cache(pool, {.max_sequences = kMostSequences,
                     .max_length = kMaxLength,
                     .max_step_tokens = kMostStepTokens,
                     .rewind_margin = kMargin,
                     .max_draft_tokens = kMostDrafts,
                     .flags = layers.write_indices ? std::uint64_t{KERNELGEN_KV_CACHE_WRITE_INDICES} : 0}),
        layers_(layers),
        seen_(seen) {}

  bool has_state() const { return layers_.state_name != nullptr; }
  int group_count() const { return has_state() ? 4 : 3; }

  // Every later step checks that the sequences still have their contents.
  template <class Action>
  void expect_refused(const char* event, Action action, kernelgen_status status = KERNELGEN_BAD_INPUT) {
    SCOPED_TRACE(event);
    const auto before = figures_of(pool.usage());
    failure_of(status, action);
    EXPECT_EQ(figures_of(pool.usage()), before);
    for (const auto& [id, sequence] : sequences) EXPECT_EQ(cache.length(id), sequence.length());
    ++seen_[event];
  }

  // With `promised`, nothing has been evicted, and every token had its id in time.
  void add(const Tokens& prompt, const std::string& salt, bool promised) {
    const kernelgen_kv_usage before = pool.usage();
    const std::int64_t id = cache.add(prompt, salt);
    const std::int64_t hit = cache.length(id);
    EXPECT_EQ(pool.usage().hit_tokens - before.hit_tokens, hit);
    EXPECT_EQ(pool.usage().queried_tokens - before.queried_tokens, std::ssize(prompt));

    Sequence sequence(salt);
    std::int64_t ended = 0;
    for (const std::int32_t token : prompt) {
      if (!computed_.contains(next_hash(sequence.hashes.back(), token))) break;
      sequence.append(token);
      if (sequence.length() < std::ssize(prompt) && ended_.contains(sequence.hashes.back())) ended = sequence.length();
    }
    const std::int64_t known = sequence.length();
    const std::int64_t most = std::min(known, std::max<std::int64_t>(std::ssize(prompt) - 1, 0));
    const std::int64_t least = has_state() ? std::max(ended, known - kCheckpointTokens) : most - most % kPageSize;
    ASSERT_LE(hit, most);
    EXPECT_GE(hit, promised ? least : 0) << "of " << known << " known tokens";
    sequence.truncate(hit);
    sequence.ids = prompt;
    sequence.peak = hit;
    sequences[id] = sequence;
    if (hit > 0) ++seen_["hit"];
    if (hit % kPageSize != 0) ++seen_["hit within a page"];
    if (hit < least) ++seen_["hit cut short"];
  }

  void set_tokens(std::int64_t id, const Tokens& ids, std::int64_t start) {
    cache.set_tokens(id, ids, start);
    Sequence& sequence = sequences.at(id);
    for (const std::int32_t token : ids) {
      if (start < std::ssize(sequence.ids) && sequence.ids[start] != token) sequence.forget_ids(start);
      if (start++ == std::ssize(sequence.ids)) sequence.ids.push_back(token);
    }
  }

  void fork(std::int64_t id) {
    if (sequences.at(id).state_lost) return expect_refused("lost state", [&] { cache.fork(id); });
    Sequence& child = sequences[cache.fork(id)] = sequences.at(id);
    child.forget_ids(child.length());
    ++seen_["fork"];
  }

  void rewind(std::int64_t id, std::int64_t length) {
    Sequence& sequence = sequences.at(id);
    if (!can_rewind(sequence, length)) {
      EXPECT_TRUE(has_state() || length < sequence.peak - kMargin);
      return expect_refused("refused rewind", [&] { cache.rewind(id, length); });
    }
    cache.rewind(id, length);
    sequence.truncate(length);
    ++seen_["rewind"];
  }

  void remove(std::int64_t id) {
    cache.remove(id);
    const Sequence& sequence = sequences.at(id);
    if (std::ssize(sequence.ids) >= sequence.length()) ended_.insert(sequence.hashes.back());
    sequences.erase(id);
  }

  void clear() {
    cache.clear();
    sequences.clear();
  }

  void evict() {
    pool.evict();
    EXPECT_EQ(pool.usage().evictable_pages, 0);
    computed_.clear();
    ended_.clear();
    for (const auto& [id, sequence] : sequences) note_computed(sequence);
  }

  Saved save(std::int64_t id) {
    Saved saved{sequences.at(id), std::vector<std::byte>(cache.saved_size(id)), &pool};
    cache.save(id, saved.bytes.data(), saved.bytes.size());
    return saved;
  }

  // The pool looks for room before it checks all of the bytes, so damaged ones may be refused for either.
  void restore(const Saved& saved, bool damaged) {
    const auto before = figures_of(pool.usage());
    try {
      note_computed(sequences[cache.restore(saved.bytes.data(), saved.bytes.size())] = saved.sequence);
      EXPECT_FALSE(damaged);
      ++seen_[saved.origin == &pool ? "restore" : "restore into another pool"];
    } catch (const Exception& error) {
      const bool full = error.status() == KERNELGEN_OUT_OF_MEMORY;
      EXPECT_TRUE(full || (damaged && error.status() == KERNELGEN_BAD_INPUT)) << error.what();
      EXPECT_EQ(figures_of(pool.usage()), before);
      ++seen_[full ? "restore that does not fit" : "damaged bytes"];
    }
  }

  // Begins a step and plays its layers, unless it does not fit or `fault` strikes.
  bool begin(const std::vector<Row>& rows, std::uint64_t flags, const Tap& fault = {}) {
    Extensions batch;
    Tokens parents;
    for (const Row& row : rows) {
      batch.push_back({row.id, row.count()});
      parents.insert(parents.end(), row.parents.begin(), row.parents.end());
    }
    const bool chains = std::ranges::all_of(rows, &Row::is_chain);
    const KvStepOptions options{.flags = flags, .parents = chains ? nullptr : parents.data()};
    const kernelgen_kv_usage before = pool.usage();
    if (!cache.fits(batch, options)) {
      const bool too_long = std::ssize(parents) > kMostStepTokens;
      expect_refused(
          too_long ? "step too long" : "budget spent", [&] { cache.begin(batch, options); },
          too_long ? KERNELGEN_BAD_INPUT : KERNELGEN_OUT_OF_MEMORY);
      return false;
    }
    EXPECT_EQ(figures_of(pool.usage()), figures_of(before));
    try {
      cache.begin(batch, options);
    } catch (const Exception& error) {
      EXPECT_TRUE(fault.failing_call >= 0 && fault.calls > fault.failing_call) << error.what();
      EXPECT_EQ(pool.usage().used_pages, before.used_pages);
      ++seen_["driver failure"];
      return false;
    }
    if (pool.usage().evictable_pages < before.evictable_pages) ++seen_["eviction"];
    if (HostStep(cache, layers_, (flags & KERNELGEN_KV_STEP_DRAFTS) != 0).run(rows, sequences) > 0)
      ++seen_["checkpoint"];
    return true;
  }

  // Each row keeps its branch. Those that keep all go unnamed.
  void commit(const std::vector<Row>& rows, const std::vector<Tokens>& branches) {
    std::vector<kernelgen_kv_kept> kept;
    for (std::size_t index = 0; index < rows.size(); ++index) {
      const Row& row = rows[index];
      const Tokens& branch = branches[index];
      Sequence& sequence = sequences.at(row.id);
      if (std::ssize(branch) < row.count()) {
        kept.push_back({row.id, std::ssize(branch), row.is_chain() ? nullptr : branch.data()});
        std::int64_t in_place = 0;
        while (in_place < std::ssize(branch) && branch[in_place] == in_place) ++in_place;
        sequence.forget_ids(sequence.length() + in_place);
        ++seen_[in_place < std::ssize(branch) ? "moved branch" : "rejected draft"];
      }
      for (const std::int32_t token : branch) {
        sequence.append(row.tokens[token]);
        computed_.insert(sequence.hashes.back());
      }
      sequence.peak = std::max(sequence.peak, sequence.length());
    }
    kept.empty() ? cache.commit() : cache.commit(kept, nullptr);
    ++seen_["commit"];
  }

  void abandon(const std::vector<Row>& rows, std::uint64_t flags) {
    cache.abandon();
    for (const Row& row : rows) {
      Sequence& sequence = sequences.at(row.id);
      sequence.state_lost =
          has_state() && flags == KERNELGEN_KV_STEP_STATE_IN_PLACE && sequence.length() > 0 && row.count() > 0;
      if (flags == KERNELGEN_KV_STEP_DRAFTS) sequence.forget_ids(sequence.length());
    }
    ++seen_["abandon"];
  }

  // The pool must hold exactly the pages that the tables name, and the caller's. None may serve two salts.
  void audit(const std::vector<std::int64_t>& callers_pages) {
    std::vector<Row> rows;
    std::multiset<std::uint64_t> states;
    for (const auto& [id, sequence] : sequences) {
      if (sequence.state_lost) rewind(id, 0);
      if (sequence.length() > 0) states.insert(sequence.hashes.back());
      EXPECT_EQ(cache.length(id), sequence.length());
      rows.push_back({id});
    }
    ASSERT_TRUE(begin(rows, 0));
    for (int layer = 0; layer < kStateLayer; ++layer) audit_tables(layer, rows, callers_pages[pool.group(layer)]);
    cache.commit();
    if (!has_state()) return;
    // Sequences that came to the same tokens by themselves each have a state.
    const std::int64_t used = pool.usage(pool.group(kStateLayer)).used_pages - callers_pages[pool.group(kStateLayer)];
    EXPECT_GE(used, std::ssize(std::set(states.begin(), states.end())));
    EXPECT_LE(used, std::ssize(states));
  }

  KvPool pool;
  KvCache cache;
  std::map<std::int64_t, Sequence> sequences;

 private:
  void note_computed(const Sequence& sequence) { computed_.insert(sequence.hashes.begin(), sequence.hashes.end()); }

  bool can_rewind(const Sequence& sequence, std::int64_t length) const {
    if (length == 0) return true;
    if (has_state()) return length == sequence.length() && !sequence.state_lost;
    return std::ranges::all_of(kWindows, [&](std::int64_t window) {
      return std::max<std::int64_t>(length - window + 1, 0) >= sequence.first_entry(window) * kPageSize;
    });
  }

  void audit_tables(int layer, const std::vector<Row>& rows, std::int64_t callers_pages) {
    const kernelgen_tensor* table = cache.tensor(layer, "block_table");
    std::map<std::int32_t, std::vector<std::string>> salts;  // of each page's holders
    for (std::int64_t index = 0; index < std::ssize(rows); ++index) {
      const Sequence& sequence = sequences.at(rows[index].id);
      for (std::int64_t entry = sequence.first_entry(kWindows[layer]); entry * kPageSize < sequence.length(); ++entry) {
        salts[element(table, index, entry)].push_back(sequence.salt);
      }
    }
    std::int64_t shared = 0;
    for (const auto& [page, holders] : salts) {
      EXPECT_THAT(holders, testing::Each(holders.front())) << "page " << page;
      if (holders.size() > 1) ++shared;
    }
    EXPECT_EQ(pool.usage(pool.group(layer)).used_pages, std::ssize(salts) + callers_pages);
    EXPECT_EQ(pool.usage(pool.group(layer)).shared_pages, shared);
    if (shared > 0) ++seen_["sharing"];
  }

  Layers layers_;
  Events& seen_;
  // The hashes of all prefixes that the pool could have cached, and of those with which a sequence was removed.
  std::unordered_set<std::uint64_t> computed_;
  std::unordered_set<std::uint64_t> ended_;
};

}  // namespace kernelgen::plain
