// Prefix reuse, eviction and admission. random_operations_test.cpp checks what the pages hold.
#include <numeric>

#include "tests/runtime/kv/fixture.h"

namespace kernelgen {
namespace {

using testing::ElementsAre;
using Ids = std::vector<std::int32_t>;

constexpr kernelgen_kv_cache_options kLimits{.max_sequences = 8, .max_length = 2000, .max_step_tokens = 1000};
constexpr const char* kCheckpointed =
    R"({"op": "kda", "num_heads": 1, "head_dim": 32, "state_layout": "vk", "checkpoint_tokens": 64})";

Ids ids_from(std::int32_t first, std::size_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

// Computes the rest of the prompt in chunks, and gives the sequence.
std::int64_t prefill(const KvCache& cache, const Ids& prompt, std::int64_t chunk = 1000, std::string_view salt = {}) {
  const std::int64_t sequence = cache.add(prompt, salt);
  while (const std::int64_t left = std::ssize(prompt) - cache.length(sequence)) {
    step(cache, {{sequence, std::min(left, chunk)}});
  }
  return sequence;
}

std::int64_t hit(const KvCache& cache, const Ids& prompt, std::string_view salt = {}) {
  const std::int64_t sequence = cache.add(prompt, salt);
  const std::int64_t length = cache.length(sequence);
  cache.remove(sequence);
  return length;
}

using KvPrefix = KvTest;

TEST_F(KvPrefix, AHitIsTheWholePagesThatMatchUnderTheSameSalt) {
  const KvPool pool(context, device, {paged(4)}, 4, kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t first = prefill(cache, ids_from(0, 14), 1000, "a");
  EXPECT_EQ(hit(cache, ids_from(0, 14), "a"), 12);
  EXPECT_EQ(hit(cache, ids_from(0, 12), "a"), 8);  // the last token is left to compute
  EXPECT_EQ(hit(cache, {0, 1, 2, 3, 4, 5, 6, 99, 8, 9, 10, 11, 12}, "a"), 4);
  EXPECT_EQ(hit(cache, ids_from(4, 10), "a"), 0);  // the same page of ids, at another position
  for (const std::string_view salt : {std::string_view(), std::string_view("b"), std::string_view("a\0", 2)}) {
    EXPECT_EQ(hit(cache, ids_from(0, 14), salt), 0);
  }
  EXPECT_EQ(pool.usage().hit_tokens, 24);
  EXPECT_EQ(pool.usage().queried_tokens, 105);

  cache.remove(first);
  EXPECT_EQ(pool.usage().used_pages, 0);
  EXPECT_EQ(pool.usage().evictable_pages, 3);
  EXPECT_EQ(hit(KvCache(pool, kLimits), ids_from(0, 14), "a"), 12);
  pool.evict();
  EXPECT_EQ(pool.usage().evictable_pages, 0);
  EXPECT_EQ(hit(cache, ids_from(0, 14), "a"), 0);
}

TEST_F(KvPrefix, GeneratedTokensAreCachedOnceTheyHaveIds) {
  const KvPool pool(context, device, {paged(4)}, 4, kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t sequence = prefill(cache, ids_from(0, 6));
  step(cache, {{sequence, 7}});
  EXPECT_EQ(hit(cache, ids_from(0, 20)), 4);
  EXPECT_REFUSED(cache.set_tokens(sequence, {7}, 7), "from position 7: it has ids for 6 tokens");
  EXPECT_REFUSED(cache.set_tokens(sequence, {9, 6}, 5), "token 5 of sequence 0 was computed with the id 5");
  cache.set_tokens(sequence, ids_from(6, 14), 6);
  EXPECT_EQ(hit(cache, ids_from(0, 20)), 12);
  EXPECT_REFUSED(cache.add(ids_from(0, 2001)), "the prompt has 2001 tokens, but max_length is 2000");
}

TEST_F(KvPrefix, IdsStayUntilTheyAreInDoubt) {
  const KvPool pool(context, device, {paged(4)}, 4, kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t sequence = cache.add(ids_from(0, 20));
  const auto expect_ids_for = [&](int count) {
    EXPECT_REFUSED(cache.set_tokens(sequence, {}, 99), formatted("it has ids for {} tokens", count));
  };
  cache.set_tokens(sequence, {2, 3}, 2);
  cache.begin({{sequence, 4}});
  cache.abandon();
  expect_ids_for(20);
  cache.set_tokens(sequence, {14, 77}, 14);
  expect_ids_for(16);
  cache.begin({{sequence, 9}});
  cache.commit({{sequence, 7}}, nullptr);
  expect_ids_for(7);
  cache.set_tokens(sequence, {7, 8}, 7);
  cache.begin({{sequence, 2}}, {.flags = KERNELGEN_KV_STEP_DRAFTS});
  cache.abandon();
  expect_ids_for(7);
}

TEST_F(KvPrefix, WhatFollowsARewindOrAForkIsNotCachedUnderTheOldIds) {
  const KvPool pool(context, device, {paged(4)}, 4, kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t sequence = cache.add(ids_from(0, 20));
  step(cache, {{sequence, 8}});
  step(cache, {{cache.fork(sequence), 12}});
  cache.rewind(sequence, 6);
  cache.begin({{sequence, 14}});
  EXPECT_NE(element(cache.tensor(0, "block_table"), 0, 1), 1) << "the cached page must be copied";
  cache.commit();
  EXPECT_EQ(hit(cache, ids_from(0, 20)), 8);
}

TEST_F(KvPrefix, TheLeastRecentlyUsedPagesGoFirstAndOnlyAsNeeded) {
  const KvPool pool(context, device, {paged(4, 0, kGranule / 2)}, 4, 6 * kGranule);
  const KvCache cache(pool, kLimits);
  for (const int first : {0, 100, 200}) cache.remove(prefill(cache, ids_from(first, 12)));
  EXPECT_EQ(hit(cache, ids_from(0, 13)), 12);
  EXPECT_EQ(pool.usage().free_pages, 3);
  EXPECT_EQ(pool.usage().evictable_pages, 9);

  const std::int64_t large = cache.add();
  EXPECT_TRUE(cache.fits({{large, 48}}));
  EXPECT_FALSE(cache.fits({{large, 49}}));
  EXPECT_THAT(failure_of(KERNELGEN_OUT_OF_MEMORY, [&] { cache.begin({{large, 49}}); }),
              testing::HasSubstr("need 13 pages and have 12 free"));
  EXPECT_EQ(pool.usage().evictable_pages, 9);

  step(cache, {{large, 16}});
  EXPECT_EQ(pool.usage().evictable_pages, 8);
  pool.allocate(0, 3, nullptr);
  EXPECT_THAT((std::array{hit(cache, ids_from(0, 13)), hit(cache, ids_from(100, 13)), hit(cache, ids_from(200, 13))}),
              ElementsAre(12, 0, 8));
}

TEST_F(KvPrefix, AGroupEvictsAnothersPagesForTheirMemory) {
  const KvPool pool(context, device, {paged(4, 0, kGranule / 2), paged(4, 8, kGranule / 2)}, 4, 6 * kGranule);
  const KvCache cache(pool, kLimits);
  cache.remove(prefill(cache, ids_from(0, 24)));
  EXPECT_EQ(pool.usage().free_pages, 0);
  EXPECT_EQ(pool.allocate(0, 10, nullptr).size(), 10);
  EXPECT_EQ(pool.usage(0).used_pages, 10);
}

// One load leaves nearly all memory to the states, and the next one needs it for pages, or the other way round.
TEST_F(KvPrefix, MemoryFollowsAChangingLoadAndThenStaysPut) {
  const KvPool pool(context, device, {paged(16, 0, kGranule / 32), recurrent(kGranule)}, 16, 32 * kGranule);
  const KvCache cache(pool, kLimits);
  std::int32_t next_id = 0;
  const auto request = [&](const Ids& prompt) {
    const std::int64_t length = hit(cache, prompt);
    cache.remove(prefill(cache, prompt));
    return length;
  };
  // Gives the share of the chats' last turns that found their previous turn.
  const auto chat = [&](int chats, int length) {
    int hits = 0;
    for (int turn = 0; turn < 4; ++turn) {
      for (int each = 0; each < chats; ++each) {
        const std::int64_t found = request(ids_from(next_id + each, length + 8 * turn));
        if (turn == 3 && found == length + 8 * (turn - 1)) ++hits;
      }
    }
    next_id += chats;
    return static_cast<double>(hits) / chats;
  };
  for (int round = 0; round < 40; ++round) request(ids_from(next_id++, 20));
  EXPECT_EQ(chat(4, 990), 1);
  std::vector<std::int64_t> busy;
  for (int each = 0; each < 6; ++each) busy.push_back(prefill(cache, ids_from(next_id++, 2000)));
  for (const std::int64_t sequence : busy) cache.remove(sequence);
  EXPECT_GT(chat(8, 100), 0.8) << "a stale slab may take a fresh page with it";

  for (int round = 0; round < 10; ++round) chat(8, 100);
  const std::int64_t growths = pool.usage().growths;
  for (int round = 0; round < 10; ++round) EXPECT_EQ(chat(8, 100), 1);
  EXPECT_LE(pool.usage().growths, growths + 2);
}

TEST_F(KvPrefix, AnotherGroupLosesOnlyTheSlabsThatAreTaken) {
  const KvPool pool(context, device, {paged(4, 0, kGranule / 8), recurrent(kGranule)}, 4, 10 * kGranule);
  const KvCache cache(pool, kLimits);
  Extensions batch;
  for (int each = 0; each < 4; ++each) batch.push_back({cache.add(ids_from(each, 48)), 4});
  for (int page = 0; page < 12; ++page) step(cache, batch, {.flags = KERNELGEN_KV_STEP_STATE_IN_PLACE});
  cache.clear();
  ASSERT_EQ(pool.usage(0).evictable_pages, 48);
  pool.allocate(1, 5, nullptr);
  EXPECT_EQ(pool.usage(0).evictable_pages, 40);
}

TEST_F(KvPrefix, AFullDeviceEvictsAsASpentBudgetDoes) {
  const KvPool pool(context, device, {paged(4, 0, kGranule / 2)}, 4, 6 * kGranule);
  const KvCache cache(pool, kLimits);
  cache.remove(prefill(cache, ids_from(0, 16)));
  taps().create.fail_after(0);
  step(cache, {{cache.add(), 4}});
  EXPECT_EQ(pool.usage().mapped_pages, 4);
  EXPECT_EQ(hit(cache, ids_from(0, 17)), 12);
  const std::int64_t waits = taps().waits();
  step(cache, {{cache.add(), 4}});
  EXPECT_EQ(taps().waits(), waits) << "it must not try to grow in every step";
}

TEST_F(KvPrefix, ASequenceThatComputedAPrefixTooCachesItAgain) {
  const KvPool pool(context, device, {paged(4, 0, kGranule)}, 4, 5 * kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t first = cache.add(ids_from(0, 8));
  const std::int64_t second = cache.add(ids_from(0, 12));
  step(cache, {{first, 8}, {second, 12}});
  cache.remove(first);
  pool.allocate(0, 2, nullptr);
  EXPECT_EQ(hit(cache, ids_from(0, 13)), 0);
  cache.remove(second);
  EXPECT_EQ(hit(cache, ids_from(0, 13)), 12);
}

TEST_F(KvPrefix, AHitTakesOnlyTheWindowAndItsMargin) {
  const KvPool pool(context, device, {paged(4), paged(4, 9)}, 4, 2 * kGranule);
  kernelgen_kv_cache_options limits = kLimits;
  limits.rewind_margin = 4;
  const KvCache cache(pool, limits);
  cache.remove(prefill(cache, ids_from(0, 100), 10));
  const std::int64_t sequence = cache.add(ids_from(0, 42));
  EXPECT_EQ(cache.length(sequence), 40);
  EXPECT_EQ(pool.usage(1).used_pages, 3);
  cache.rewind(sequence, 36);
}

TEST_F(KvPrefix, AHybridRecomputesAtMostAnIntervalHoweverItWasChunked) {
  const Operator kda = context.load_json(kCheckpointed);
  const KvPool pool(context, device, {paged(16), paged(16, 40), kv_layer(kda)}, 16, 4 * kGranule);
  const KvCache cache(pool, kLimits);
  for (const int chunk : {1000, 253, 128, 65, 37, 1}) {
    cache.remove(prefill(cache, ids_from(chunk, 1000), chunk));
    for (const int length : {1000, 961, 960, 500, 129}) {
      const std::int64_t computed = length - hit(cache, ids_from(chunk, length));
      EXPECT_TRUE(computed >= 1 && computed <= 64) << computed << " of " << length << " in chunks of " << chunk;
    }
    EXPECT_EQ(hit(cache, ids_from(chunk, 1010)), 1000) << "the next turn of a chat";
    pool.evict();
  }
  EXPECT_EQ(pool.usage().used_pages + pool.usage().evictable_pages, 0);
}

TEST_F(KvPrefix, TheLatestCheckpointsAreTakenIfNotAllFit) {
  const Operator kda = context.load_json(
      R"({"op": "kda", "num_heads": 8, "head_dim": 128, "state_layout": "vk", "checkpoint_tokens": 64})");
  const KvPool pool(context, device, {kv_layer(kda)}, 16, kGranule);
  const KvCache cache(pool, kLimits);
  cache.begin({{cache.add(ids_from(0, 400)), 400}});
  std::vector<bool> taken;
  for (int column = 0; column < 7; ++column)
    taken.push_back(element(cache.tensor(0, "checkpoint_indices"), 0, column) >= 0);
  EXPECT_THAT(taken, ElementsAre(false, false, false, true, true, true, false));
  cache.abandon();
  EXPECT_EQ(pool.usage().free_pages, 4);
}

TEST_F(KvPrefix, RecurrentLayersMustAgreeOnTheirCheckpoints) {
  const Operator kda = context.load_json(kCheckpointed);
  EXPECT_REFUSED(KvPool(context, device, {kv_layer(kda), recurrent()}, 4, kGranule),
                 "layers[1]: has a checkpoint_tokens of 0, but earlier recurrent layers have 64");
}

TEST_F(KvPrefix, NoIdsAreTakenWhereAKeyMayDependOnLaterTokens) {
  for (const char* field : {R"("causal": false)", R"("score": "score / kv_len")"}) {
    const Operator attention = context.load_json(
        formatted(R"({{"op": "attention", "num_heads": 1, "head_dim": 64, "page_size": 4, {}}})", field));
    const KvCache cache(KvPool(context, device, {paged(4), kv_layer(attention)}, 4, kGranule), kLimits);
    EXPECT_REFUSED(cache.add(ids_from(0, 9)), "layer 1 is not causal or reads a length");
    EXPECT_REFUSED(cache.set_tokens(cache.add(), {1}), "prefixes cannot be reused");
  }
}

TEST_F(KvPrefix, AStepPastTheCachesLimitsDoesNotFit) {
  const KvPool pool(context, device, {paged(4)}, 4, kGranule);
  const KvCache cache(pool, {.max_sequences = 2, .max_length = 20, .max_step_tokens = 10, .max_step_sequences = 1});
  const std::int64_t sequence = cache.add();
  EXPECT_TRUE(cache.fits({{sequence, 10}}));
  EXPECT_FALSE(cache.fits({{sequence, 11}}));
  EXPECT_FALSE(cache.fits({{sequence, 1}, {cache.add(), 1}}));
  EXPECT_REFUSED(cache.fits({{sequence, 21}}), "past the max_length of 20");
  EXPECT_EQ(pool.usage().used_pages, 0);
}

}  // namespace
}  // namespace kernelgen
