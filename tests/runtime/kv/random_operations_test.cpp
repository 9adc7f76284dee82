// Random operations on two caches and on plain models of them. Tokens are 0 or 1, and prompts start as earlier texts
// do, so prefixes often meet and part.

#include <deque>
#include <numeric>

#include "tests/runtime/kv/checked_cache.h"
#include "tools/reference/random.h"

namespace kernelgen::plain {
namespace {

enum class Memory : std::uint8_t {
  kAmple,     // nothing is evicted and ids come in time, so a hit must be as long as promised
  kFewPages,  // the caller holds most of each group's only slab
  kFewSlabs,  // pages are large, and the groups compete for slabs
};

struct Scenario {
  const char* name;
  Memory memory;
  Layers layers;
  int operations;
};

void PrintTo(const Scenario& scenario, std::ostream* out) { *out << scenario.name; }

constexpr std::array kSalts = {"", "a", "ab"};
constexpr std::size_t kMostRemembered = 6;

class RandomOperations : public KvTest, public testing::WithParamInterface<Scenario> {
 protected:
  void SetUp() override {
    if (!tapped().driver->is_simulator()) GTEST_SKIP() << "it reads millions of values one by one";
    for (int count = 0; count < (is_ample() ? 1 : 2); ++count) {
      Side& side = sides_.emplace_back(new_pool(), GetParam().layers, seen_);
      side.ballast.resize(side.group_count());
      for (int group = 0; GetParam().memory == Memory::kFewPages && group < side.group_count(); ++group) {
        constexpr std::array<std::int64_t, 4> kPagesLeft = {160, 70, 130, 20};
        side.ballast[group] = side.pool.allocate(group, side.pool.usage(group).free_pages - kPagesLeft[group], nullptr);
      }
      side.free_pages = side.pool.usage().free_pages;
    }
  }

  void perform_one() {
    side_ = one_in(8) ? &sides_.back() : &sides_.front();
    const std::int64_t choice = random_.integer(0, 999);
    if (side_->sequences.empty() || choice < 130) return add();
    if (choice < 170) return fork();
    if (choice < 230) return rewind();
    if (choice < 380) return remove();
    if (choice < 420) return set_tokens();
    if (choice < 445) return refuse();
    if (choice < 465) return allocate_or_release();
    if (choice < 495) return save_or_restore();
    if (choice < 497) return side_->clear();
    if (choice < 500) return evict();
    if (choice < 530) return audit();
    if (choice < 533 && GetParam().layers.checkpoints && !is_ample()) return prefill_with_one_checkpoint();
    step();
  }

  void expect_no_leak() {
    for (Side& side : sides_) {
      side_ = &side;
      while (!side.borrowed.empty()) release();
      side.clear();
      side.evict();
      audit();
      EXPECT_EQ(side.pool.usage().free_pages, side.free_pages);
    }
  }

  static std::vector<std::string> due_events() {
    std::vector<std::string> events = {"commit", "abandon", "fork", "rewind", "sharing", "hit", "rejected draft"};
    const auto add = [&](std::initializer_list<const char*> more) {
      events.insert(events.end(), more.begin(), more.end());
    };
    add({"refused rewind", "refused ids", "refused step", "refused keep", "driver failure", "allocation", "evict"});
    add({"restore", "damaged bytes"});
    add({GetParam().layers.state_name != nullptr ? "hit within a page" : "moved branch"});
    if (GetParam().layers.checkpoints) add({"checkpoint"});
    if (GetParam().layers.checkpoints && !is_ample()) add({"checkpoints left out"});
    if (!is_ample()) add({"eviction", "hit cut short", "budget spent", "step too long", "late ids"});
    if (GetParam().memory == Memory::kFewPages) add({"restore into another pool", "restore that does not fit"});
    return events;
  }

  Events seen_;

 private:
  struct Borrowed {
    int layer;
    KvPool::Pages pages;
  };
  struct Side : CheckedCache {
    using CheckedCache::CheckedCache;

    std::vector<KvPool::Pages> ballast;  // by group
    std::deque<Borrowed> borrowed;
    std::int64_t free_pages = 0;  // when it was new
  };

  static bool is_ample() { return GetParam().memory == Memory::kAmple; }
  bool one_in(std::int64_t count) { return random_.integer(1, count) == 1; }
  bool has_room() const { return side_->sequences.size() < kMostSequences; }
  auto& any_of(auto& items) { return *std::next(items.begin(), random_.integer(0, std::ssize(items) - 1)); }
  static void remember(auto& items, auto item) {
    if (items.size() == kMostRemembered) items.pop_front();
    items.push_back(std::move(item));
  }
  void extend(Tokens& tokens, std::int64_t count) {
    while (std::ssize(tokens) < count) tokens.push_back(static_cast<std::int32_t>(random_.integer(0, 1)));
  }

  KvPool new_pool() {
    const Layers& own = GetParam().layers;
    std::vector<kernelgen_kv_layer> layers;
    for (int layer = 0; layer < kSharedLayer; ++layer) {
      layers.push_back({.tensors = &format_, .tensor_count = 1, .kind = KERNELGEN_KV_PAGED, .window = kWindows[layer]});
    }
    layers.push_back(kv_shared_layer(kSourceLayer));
    if (own.state_name != nullptr) layers.push_back(own.checkpoints ? kv_layer(kda_) : recurrent(1 << 17));
    const std::int64_t groups = own.state_name != nullptr ? 4 : 3;
    const std::int64_t spare_slabs = is_ample() ? 256 : GetParam().memory == Memory::kFewSlabs ? 5 : 0;
    return {context, device, layers, kPageSize, (groups + spare_slabs) * kGranule};
  }

  void add() {
    if (!has_room()) return;
    const Sequence earlier = texts_.empty() || one_in(10) ? Sequence() : any_of(texts_);
    Tokens prompt = earlier.tokens;
    if (one_in(2)) prompt.resize(random_.integer(0, earlier.length()));
    extend(prompt, std::min(std::ssize(prompt) + random_.integer(0, one_in(3) ? 150 : 6), kMaxLength));
    side_->add(prompt, one_in(4) ? any_of(kSalts) : earlier.salt, is_ample());
  }

  void fork() {
    if (has_room()) side_->fork(any_of(side_->sequences).first);
  }

  void rewind() {
    const auto& [id, sequence] = any_of(side_->sequences);
    side_->rewind(id, one_in(8) ? 0 : std::max<std::int64_t>(sequence.length() - random_.integer(0, 9), 0));
  }

  void remove() {
    const auto& [id, sequence] = any_of(side_->sequences);
    if (sequence.length() > 0) remember(texts_, sequence);
    side_->remove(id);
  }

  // Gives the ids of all computed tokens, and new ones for `more` after them.
  void give_ids(std::int64_t id, std::int64_t more) {
    const Sequence& sequence = side_->sequences.at(id);
    if (std::ssize(sequence.ids) < sequence.length()) ++seen_["late ids"];
    const std::int64_t start = random_.integer(0, std::min(sequence.length(), std::ssize(sequence.ids)));
    Tokens ids(sequence.tokens.begin() + start, sequence.tokens.end());
    extend(ids, std::ssize(ids) + more);
    side_->set_tokens(id, ids, start);
  }

  void set_tokens() {
    const auto& [id, sequence] = any_of(side_->sequences);
    give_ids(id, std::min(random_.integer(0, 4), kMaxLength - sequence.length()));
  }

  void refuse() {
    const auto& entry = any_of(side_->sequences);
    const std::int64_t id = entry.first;
    const Sequence& sequence = entry.second;
    const KvCache& cache = side_->cache;
    side_->expect_refused("refused ids", [&] { cache.set_tokens(id, {0}, std::ssize(sequence.ids) + 1); });
    if (sequence.length() > 0 && !sequence.ids.empty()) {
      side_->expect_refused("refused ids", [&] { cache.set_tokens(id, {1 - sequence.ids[0]}); });
    }
    side_->expect_refused("refused step", [&] { cache.begin({{id, 1}, {id, 1}}); });
    const std::array<std::int32_t, 3> parents = {-1, 0, side_->has_state() ? 0 : 2};
    side_->expect_refused("refused step", [&] { cache.begin({{id, 3}}, {.parents = parents.data()}); });
  }

  // The caller marks its pages, and must find the marks when it gives them back.
  const kernelgen_tensor* values_of_layer(int layer) const {
    return side_->pool.tensor(layer, layer == kStateLayer ? GetParam().layers.state_name : "value");
  }

  void allocate_or_release() {
    if (side_->borrowed.size() > 1) return release();
    const auto layer = static_cast<int>(random_.integer(0, side_->has_state() ? kStateLayer : kSharedLayer));
    const KvPool& pool = side_->pool;
    const kernelgen_kv_usage usage = pool.usage(pool.group(layer));
    const std::int64_t count = random_.integer(1, layer == kStateLayer ? 3 : 12);
    try {
      side_->borrowed.push_back({layer, pool.allocate(pool.group(layer), count, nullptr)});
    } catch (const Exception& error) {
      EXPECT_LT(usage.free_pages + usage.evictable_pages, count) << error.what();
      EXPECT_EQ(figures_of(pool.usage(pool.group(layer))), figures_of(usage));
      return;
    }
    for (const std::int32_t page : side_->borrowed.back().pages) set_element(values_of_layer(layer), page, 0, ~page);
    ++seen_["allocation"];
  }

  void release() {
    const auto& [layer, pages] = side_->borrowed.front();
    for (const std::int32_t page : pages) EXPECT_EQ(element(values_of_layer(layer), page), ~page);
    side_->pool.release(side_->pool.group(layer), pages);
    side_->borrowed.pop_front();
  }

  void save_or_restore() {
    if (saved_.empty() || one_in(3)) {
      const auto& [id, sequence] = any_of(side_->sequences);
      // The simulator would take long to move many large pages.
      if (sequence.state_lost || (GetParam().memory == Memory::kFewSlabs && sequence.length() > 9)) return;
      return remember(saved_, side_->save(id));
    }
    side_ = &any_of(sides_);
    if (!has_room()) return;
    Saved saved = any_of(saved_);
    const bool damaged = one_in(4);
    if (damaged) any_of(saved.bytes) ^= std::byte{4};
    side_->restore(saved, damaged);
  }

  void evict() {
    if (is_ample()) {  // what outlived it would have lost the earlier windows and states that a hit needs
      side_->clear();
      saved_.clear();
    }
    side_->evict();
    ++seen_["evict"];
  }

  void audit() {
    std::vector<std::int64_t> callers_pages(side_->group_count());
    for (int group = 0; group < side_->group_count(); ++group) callers_pages[group] = std::ssize(side_->ballast[group]);
    for (const auto& [layer, pages] : side_->borrowed) callers_pages[side_->pool.group(layer)] += std::ssize(pages);
    side_->audit(callers_pages);
  }

  // Its tokens are those whose ids the cache has, and then any.
  Row random_row(std::int64_t id, bool drafts) {
    const Sequence& sequence = side_->sequences.at(id);
    const std::int64_t length = sequence.length();
    const std::int64_t pending = std::ssize(sequence.ids) - length;
    const std::int64_t chunk = pending > 0 && one_in(2) ? pending : random_.integer(0, one_in(6) ? 70 : 2);
    const std::int64_t count = std::min(drafts ? random_.integer(0, kMostDrafts) : chunk, kMaxLength - length);
    if (pending < count && (is_ample() || !one_in(4))) give_ids(id, count);
    Row row{id, Tokens(sequence.ids.begin() + std::min(length, std::ssize(sequence.ids)), sequence.ids.end())};
    extend(row.tokens, count);
    row.tokens.resize(count);
    const bool tree = drafts && !side_->has_state() && one_in(2);
    for (std::int64_t token = 0; token < count; ++token) {
      row.parents.push_back(static_cast<std::int32_t>(token - (tree ? random_.integer(1, token + 1) : 1)));
    }
    return row;
  }

  bool begin_with_faults(const std::vector<Row>& rows, std::uint64_t flags) {
    const std::array faults = {&taps().create, &taps().upload, &taps().launch, &taps().device_copy};
    Tap& fault = *any_of(faults);
    if (one_in(10)) fault.fail_after(&fault == &taps().device_copy ? random_.integer(0, 4) : 0);
    const bool begun = side_->begin(rows, flags, fault);
    fault.failing_call = -1;
    return begun;
  }

  void refuse_to_keep(const Row& row) {
    const KvCache& cache = side_->cache;
    side_->expect_refused("refused keep", [&] { cache.commit({{row.id, row.count() + 1, nullptr}}, nullptr); });
    const std::array<std::int32_t, 2> twice = {0, 0};
    side_->expect_refused("refused keep", [&] { cache.commit({{row.id, 2, twice.data()}}, nullptr); });
  }

  // Mostly in the order of the last batch, so that tables are patched in place as well as moved.
  void step() {
    const bool drafts = one_in(4);
    // States that are overwritten cannot be cached, so such steps promise no hit.
    const bool in_place = !drafts && !is_ample() && one_in(2);
    const std::uint64_t flags =
        (drafts ? KERNELGEN_KV_STEP_DRAFTS : 0) | (in_place ? KERNELGEN_KV_STEP_STATE_IN_PLACE : 0);
    std::vector<Row> rows;
    for (const auto& [id, sequence] : side_->sequences) {
      if (!sequence.state_lost && !one_in(3)) rows.push_back(random_row(id, drafts));
    }
    if (one_in(5)) std::ranges::reverse(rows);
    if (!begin_with_faults(rows, flags)) return;
    if (!rows.empty() && one_in(30)) refuse_to_keep(any_of(rows));
    if (one_in(in_place ? 20 : 6)) return side_->abandon(rows, flags);

    std::vector<Tokens> branches;
    for (const Row& row : rows) {
      const bool partly = drafts || (!side_->has_state() && one_in(10));
      const std::int64_t last = partly ? random_.integer(-1, row.count() - 1) : row.count() - 1;
      branches.push_back(row.branch(static_cast<std::int32_t>(last)));
    }
    side_->commit(rows, branches);
    for (const Row& row : rows) {
      if (is_ample() && !row.is_chain()) give_ids(row.id, 0);
    }
    if (!rows.empty() && one_in(10)) remember(texts_, side_->sequences.at(any_of(rows).id));
  }

  void prefill(const Tokens& prompt) {
    side_->add(prompt, "", false);
    const auto& [id, sequence] = *side_->sequences.rbegin();
    Row row{id, Tokens(prompt.begin() + sequence.length(), prompt.end())};
    row.parents.resize(row.count());
    std::iota(row.parents.begin(), row.parents.end(), -1);
    if (side_->begin({row}, 0)) side_->commit({row}, {row.branch(static_cast<std::int32_t>(row.count()) - 1)});
  }

  // Chance alone seldom leaves room for only some of a step's checkpoints, and then asks for one of them.
  void prefill_with_one_checkpoint() {
    side_->clear();
    const KvPool& pool = side_->pool;
    const int group = pool.group(kStateLayer);
    const kernelgen_kv_usage usage = pool.usage(group);
    const KvPool::Pages taken = pool.allocate(group, usage.free_pages + usage.evictable_pages - 2, nullptr);
    Tokens prompt;
    extend(prompt, random_.integer(2 * kCheckpointTokens + 1, kMostStepTokens));
    prefill(prompt);
    pool.release(group, taken);
    prefill(prompt);
    ++seen_["checkpoints left out"];
  }

  harness::Random random_{2024};
  std::array<std::int64_t, 2> page_shape_ = {kPageSize, GetParam().memory == Memory::kFewSlabs ? 2048 : 4};
  kernelgen_kv_format format_ = {"value", kInt32, 2, page_shape_.data()};
  Operator kda_ = context.load_json(
      R"({"op": "kda", "num_heads": 1, "head_dim": 32, "state_layout": "vk", "checkpoint_tokens": 64})");
  std::deque<Side> sides_;
  Side* side_ = nullptr;
  std::deque<Sequence> texts_;
  std::deque<Saved> saved_;
};

TEST_P(RandomOperations, AgreeWithAPlainModel) {
  const int operations = random_rounds(GetParam().operations);
  for (int operation = 0; operation < operations; ++operation) {
    perform_one();
    ASSERT_FALSE(HasFailure()) << "at operation " << operation;
  }
  expect_no_leak();
  for (const std::string& event : due_events()) EXPECT_GT(seen_[event], operations / 2000) << event;
  for (const auto& [event, count] : seen_) RecordProperty(event, count);
}

// A recurrent layer rules out trees and most rewinds, so the model runs without one too.
constexpr Layers kKda{.state_name = "state", .checkpoints = true, .write_indices = true};
constexpr std::array kScenarios = {
    Scenario{"Attention", Memory::kFewPages, {}, 10'000},
    Scenario{"Hybrid", Memory::kFewPages, kKda, 10'000},
    Scenario{"HybridWithCopiedStates", Memory::kFewSlabs, {.state_name = "value"}, 5'000},
    Scenario{"AttentionWithAmpleMemory", Memory::kAmple, {}, 2'500},
    Scenario{"HybridWithAmpleMemory", Memory::kAmple, {.state_name = "state", .checkpoints = true}, 2'500},
};

INSTANTIATE_TEST_SUITE_P(KvCache, RandomOperations, testing::ValuesIn(kScenarios),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace kernelgen::plain
