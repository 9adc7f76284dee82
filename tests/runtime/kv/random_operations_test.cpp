// Random operations on a cache and on a plain model of it. The layers are played by the host, which writes and reads
// only through the step's tensors, as kernels do. Every token has a value of its own.

#include <map>
#include <set>

#include "tests/runtime/kv/fixture.h"
#include "tools/reference/random.h"

namespace kernelgen {
namespace {

using Extensions = std::vector<kernelgen_kv_extension>;

constexpr std::int64_t kPageSize = 3;
constexpr std::int64_t kMargin = 5;
constexpr std::int64_t kMostSequences = 8;
constexpr std::int64_t kMostNewTokens = 40;
constexpr std::int64_t kMaxLength = 200;
constexpr std::int64_t kPageBytes = 32768;
constexpr std::array<std::int64_t, 4> kWindows = {0, 7, 0, 60};  // of the paged layers
constexpr int kStateLayer = kWindows.size();

struct PlainSequence {
  std::vector<std::int32_t> tokens;
  std::int64_t peak = 0;  // the greatest length since it was last empty
  bool state_lost = false;

  std::int64_t length() const { return std::ssize(tokens); }
  std::int64_t first_entry(std::int64_t window) const {
    return window == 0 ? 0 : std::max<std::int64_t>(peak - kMargin - window + 1, 0) / kPageSize;
  }
};

class RandomOperations : public KvTest, public testing::WithParamInterface<bool> {
 protected:
  void perform_one() {
    const std::int64_t choice = random_.integer(0, 999);
    if (plain_.empty() || choice < 50) return add();
    if (choice < 170) return fork();
    if (choice < 300) return rewind();
    if (choice < 400) return remove();
    if (choice < 402) return clear();
    if (choice < 450) return audit();
    step();
  }

  void clear() {
    cache_.clear();
    plain_.clear();
    EXPECT_EQ(pool_.usage().used_pages, 0);
  }

  std::map<std::string, int> seen_;

 private:
  static bool has_state() { return GetParam(); }
  bool one_in(std::int64_t count) { return random_.integer(1, count) == 1; }
  auto& any_sequence() { return *std::next(plain_.begin(), random_.integer(0, std::ssize(plain_) - 1)); }

  std::vector<kernelgen_kv_layer> layers() {
    std::vector<kernelgen_kv_layer> all;
    all.reserve(kWindows.size() + 1);
    for (const std::int64_t window : kWindows) all.push_back(paged(kPageSize, window, kPageBytes));
    if (has_state()) all.push_back(recurrent(kPageBytes));
    return all;
  }

  void add() {
    if (plain_.size() < kMostSequences) plain_[cache_.add()] = {};
  }

  void fork() {
    const auto& [id, parent] = any_sequence();
    if (plain_.size() < kMostSequences && !parent.state_lost) plain_[cache_.fork(id)] = parent;
  }

  void remove() {
    const std::int64_t id = any_sequence().first;
    cache_.remove(id);
    plain_.erase(id);
  }

  static bool can_rewind(const PlainSequence& sequence, std::int64_t length) {
    if (length == 0) return true;
    if (has_state()) return length == sequence.length() && !sequence.state_lost;
    return std::ranges::all_of(kWindows, [&](std::int64_t window) {
      return std::max<std::int64_t>(length - window + 1, 0) >= sequence.first_entry(window) * kPageSize;
    });
  }

  void rewind() {
    auto& entry = any_sequence();
    PlainSequence& sequence = entry.second;
    const std::int64_t length = one_in(8) ? 0 : std::max<std::int64_t>(sequence.length() - random_.integer(0, 9), 0);
    if (!can_rewind(sequence, length)) {
      EXPECT_TRUE(has_state() || length < sequence.peak - kMargin);
      failure_of(KERNELGEN_BAD_INPUT, [&] { cache_.rewind(entry.first, length); });
      ++seen_["refused rewind"];
      return;
    }
    cache_.rewind(entry.first, length);
    sequence.tokens.resize(length);
    if (length == 0) sequence = {};
  }

  // Mostly in the order of the last batch, so that tables are patched in place as well as moved.
  Extensions random_batch() {
    Extensions batch;
    for (const auto& [id, sequence] : plain_) {
      if (sequence.state_lost || one_in(6)) continue;
      const std::int64_t wanted = random_.integer(0, one_in(6) ? kMostNewTokens : 2);
      batch.push_back({id, std::min(wanted, kMaxLength - sequence.length())});
    }
    if (one_in(5)) std::ranges::reverse(batch);
    return batch;
  }

  bool try_to_begin(const Extensions& batch, bool in_place) {
    const std::array faults = {&taps().create, &taps().upload, &taps().launch, &taps().device_copy};
    Tap& fault = *faults[random_.integer(0, faults.size() - 1)];
    if (one_in(10)) fault.fail_after(&fault == &taps().device_copy ? random_.integer(0, 4) : 0);
    const std::int64_t used = pool_.usage().used_pages;
    bool begun = true;
    try {
      cache_.begin(batch, {.flags = in_place ? std::uint64_t{KERNELGEN_KV_STEP_STATE_IN_PLACE} : 0});
    } catch (const Exception& error) {
      const bool injected = fault.failing_call >= 0 && fault.calls > fault.failing_call;
      EXPECT_TRUE(injected || error.status() == KERNELGEN_OUT_OF_MEMORY) << error.what();
      EXPECT_EQ(pool_.usage().used_pages, used);
      ++seen_[injected ? "driver failure" : "budget spent"];
      begun = false;
    }
    fault.failing_call = -1;
    return begun;
  }

  void step() {
    const Extensions batch = random_batch();
    const bool in_place = one_in(2);
    if (!try_to_begin(batch, in_place)) return;
    std::vector<PlainSequence> extended;
    extended.reserve(batch.size());
    for (const kernelgen_kv_extension& extension : batch) extended.push_back(write(extension, std::ssize(extended)));
    for (std::int64_t row = 0; row < std::ssize(batch); ++row) expect_contents(extended[row], row);
    const bool abandoned = one_in(in_place ? 20 : 5);
    abandoned ? cache_.abandon() : cache_.commit();
    ++seen_[abandoned ? "abandon" : "commit"];
    for (std::size_t row = 0; row < batch.size(); ++row) {
      PlainSequence& sequence = plain_[batch[row].sequence];
      if (!abandoned) sequence = extended[row];
      sequence.peak = std::max(sequence.peak, sequence.length());
      sequence.state_lost = abandoned && in_place && has_state() && sequence.length() > 0 && batch[row].new_tokens > 0;
    }
  }

  // A state is its sequence's last token, which stands for all before it.
  PlainSequence write(const kernelgen_kv_extension& extension, std::int64_t row) {
    PlainSequence sequence = plain_[extension.sequence];
    const kernelgen_tensor* offsets = cache_.tensor(0, "cu_seqlens");
    EXPECT_EQ(element(offsets, row + 1) - element(offsets, row), extension.new_tokens);
    if (has_state() && extension.new_tokens > 0) {
      const kernelgen_tensor* states = cache_.tensor(kStateLayer, "value");
      const std::int32_t slot = element(cache_.tensor(kStateLayer, "state_indices"), row);
      EXPECT_EQ(element<bool>(cache_.tensor(kStateLayer, "has_state"), row), sequence.length() > 0);
      EXPECT_TRUE(sequence.tokens.empty() || element(states, slot) == sequence.tokens.back());
      set_element(states, slot, 0, last_token_ + static_cast<std::int32_t>(extension.new_tokens));
    }
    for (std::int64_t token = element(offsets, row); token < element(offsets, row + 1); ++token) {
      EXPECT_EQ(element(cache_.tensor(0, "positions"), token), sequence.length());
      sequence.tokens.push_back(++last_token_);
      for (int layer = 0; layer < kStateLayer; ++layer) {
        const std::int32_t slot = element(cache_.tensor(layer, "slot_mapping"), token);
        set_element(cache_.tensor(layer, "value"), slot / kPageSize, slot % kPageSize,
                    last_token_ * kStateLayer + layer);
      }
    }
    return sequence;
  }

  void expect_contents(const PlainSequence& sequence, std::int64_t row) {
    ASSERT_EQ(element(cache_.tensor(0, "seq_lens"), row), sequence.length());
    for (int layer = 0; layer < kStateLayer; ++layer) {
      const kernelgen_tensor* table = cache_.tensor(layer, "block_table");
      const kernelgen_tensor* values = cache_.tensor(layer, "value");
      const std::int64_t first_held = sequence.first_entry(kWindows[layer]) * kPageSize;
      for (std::int64_t position = 0; position < sequence.length(); ++position) {
        const std::int32_t page = element(table, row, position / kPageSize);
        const bool right = position < first_held ? page == -1
                                                 : page >= 0 && element(values, page, position % kPageSize) ==
                                                                    sequence.tokens[position] * kStateLayer + layer;
        if (!right) FAIL() << "layer " << layer << ", row " << row << ", position " << position << ", page " << page;
      }
    }
  }

  // The pool must hold exactly the pages that the tables name.
  void audit() {
    Extensions everyone;
    std::multiset<std::int32_t> states;
    for (auto& [id, sequence] : plain_) {
      if (sequence.state_lost) {
        cache_.rewind(id, 0);
        sequence = {};
      }
      if (!sequence.tokens.empty()) states.insert(sequence.tokens.back());
      EXPECT_EQ(cache_.length(id), sequence.length());
      everyone.push_back({id, 0});
    }
    cache_.begin(everyone);
    for (std::int64_t row = 0; row < std::ssize(everyone); ++row) expect_contents(plain_[everyone[row].sequence], row);
    for (int layer = 0; layer < kStateLayer; ++layer) expect_usage(layer, pages_in_tables(layer));
    if (has_state()) expect_usage(kStateLayer, states);
    cache_.commit();
  }

  std::multiset<std::int32_t> pages_in_tables(int layer) {
    std::multiset<std::int32_t> pages;
    for (std::int64_t row = 0; row < std::ssize(plain_); ++row) {
      for (std::int64_t entry = 0; entry * kPageSize < element(cache_.tensor(0, "seq_lens"), row); ++entry) {
        pages.insert(element(cache_.tensor(layer, "block_table"), row, entry));
      }
    }
    pages.erase(-1);
    return pages;
  }

  void expect_usage(int layer, const std::multiset<std::int32_t>& references) {
    const std::set<std::int32_t> used(references.begin(), references.end());
    const auto shared = std::ranges::count_if(used, [&](std::int32_t page) { return references.count(page) > 1; });
    EXPECT_EQ(pool_.usage(pool_.group(layer)).used_pages, std::ssize(used));
    EXPECT_EQ(pool_.usage(pool_.group(layer)).shared_pages, shared);
    if (shared > 0) ++seen_["sharing"];
  }

  harness::Random random_{2024};
  KvPool pool_{context, device, layers(), kPageSize, 9 * kGranule};
  KvCache cache_{pool_,
                 {.max_sequences = kMostSequences,
                  .max_length = kMaxLength,
                  .max_step_tokens = kMostSequences * kMostNewTokens,
                  .rewind_margin = kMargin}};
  std::map<std::int64_t, PlainSequence> plain_;
  std::int32_t last_token_ = 0;
};

TEST_P(RandomOperations, AgreeWithAPlainModel) {
  if (!tapped().driver->is_simulator()) GTEST_SKIP() << "it reads millions of values one by one";
  constexpr int kOperations = random_rounds(10'000);
  for (int operation = 0; operation < kOperations; ++operation) {
    perform_one();
    ASSERT_FALSE(HasFailure()) << "at operation " << operation;
  }
  clear();
  for (const char* event : {"commit", "abandon", "sharing", "refused rewind", "driver failure", "budget spent"}) {
    EXPECT_GT(seen_[event], kOperations / 200) << event;
  }
}

// A recurrent layer rules out most rewinds, so the model runs without one too.
INSTANTIATE_TEST_SUITE_P(KvCache, RandomOperations, testing::Bool(),
                         [](const auto& test) { return test.param ? "WithState" : "WithoutState"; });

}  // namespace
}  // namespace kernelgen
