#include <algorithm>

#include "tests/kernels/rig.h"
#include "tests/runtime/kv/fixture.h"

namespace kernelgen {
namespace {

using testing::ElementsAre;

constexpr kernelgen_kv_cache_options kSmall{.max_sequences = 4, .max_length = 100, .max_step_tokens = 64};
constexpr KvStepOptions kInPlace{.flags = KERNELGEN_KV_STEP_STATE_IN_PLACE};

std::int64_t add_with(const KvCache& cache, std::int64_t tokens) {
  const std::int64_t sequence = cache.add();
  step(cache, {{sequence, tokens}});
  return sequence;
}

using KvCacheTest = KvTest;

TEST_F(KvCacheTest, ACheckedLaunchRefusesRowsThatDoNotFitTheStep) {
  const KvPool pool(context, device, {paged(4)}, 4, 2 * kGranule);
  const KvCache cache(pool, kSmall);
  cache.begin({{cache.add(), 3}});
  std::array<const kernelgen_kv_view*, 2> views{};
  const auto keep_offsets = [](void* kept, const char* name, const kernelgen_tensor*, const kernelgen_kv_view* view) {
    if (std::string_view(name) == "cu_seqlens_q") *static_cast<const kernelgen_kv_view**>(kept) = view;
  };
  ASSERT_EQ(kernelgen_kv_cache_views(cache.get(), 0, keep_offsets, static_cast<void*>(views.data())), KERNELGEN_OK);

  const Operator attention =
      context.load_json(R"({"op": "attention", "num_heads": 1, "head_dim": 64, "page_size": 4})");
  std::array<std::int64_t, 3> two_rows = {2, 1, 64};
  kernelgen_tensor q{.device = device, .ndim = 3, .dtype = kBf16, .shape = two_rows.data()};
  const std::array arguments = {cache.argument(0, "cu_seqlens_q"), kernelgen_argument{"q", &q}};
  const kernelgen_call call{.struct_size = sizeof call, .arguments = arguments.data(), .argument_count = 2};
  EXPECT_EQ(kernelgen_kv_launch(attention.get(), &call, views.data(), nullptr), KERNELGEN_BAD_INPUT);
  EXPECT_STREQ(kernelgen_last_error(), "q: has 2 rows, but the step has 3 tokens");
  q.shape = nullptr;
  EXPECT_EQ(kernelgen_kv_launch(attention.get(), &call, views.data(), nullptr), KERNELGEN_BAD_INPUT);
}

TEST_F(KvCacheTest, DescribesAStepAndPadsIt) {
  const KvPool pool(context, device, {paged(4), recurrent()}, 4, 2 * kGranule);
  const KvCache cache(pool, kSmall);
  const kernelgen_tensor* slots = cache.tensor(0, "slot_mapping");
  const void* address = slots->data;
  EXPECT_EQ(slots->shape[0], 64);
  const std::int64_t old = add_with(cache, 23);
  EXPECT_EQ(slots->shape[0], 23);

  cache.begin({{cache.add(), 1}, {old, 2}}, {.padded_tokens = 20, .padded_sequences = 3});
  std::vector<std::int32_t> expected = {24, 23, 28};
  expected.resize(20, -1);
  EXPECT_EQ(values_of(slots), expected);
  EXPECT_EQ(slots->data, address);
  expected = {0, 23, 24};
  expected.resize(20, 0);
  EXPECT_EQ(values_of(cache.tensor(1, "positions")), expected);
  EXPECT_THAT(values_of(cache.tensor(0, "cu_seqlens_q")), ElementsAre(0, 1, 3, 3));
  EXPECT_THAT(values_of(cache.tensor(0, "seq_lens")), ElementsAre(1, 25, 0));
  EXPECT_THAT(values_of(cache.tensor(1, "state_indices")), ElementsAre(2, 1, -1));
  EXPECT_FALSE(element<bool>(cache.tensor(1, "has_state"), 0));
  EXPECT_TRUE(element<bool>(cache.tensor(1, "has_state"), 1));
  EXPECT_EQ(element(cache.tensor(0, "block_table"), 1, 6), 7);
  EXPECT_EQ(cache.length(old), 23);
}

TEST_F(KvCacheTest, AWindowStaysFlatOverAHundredThousandTokens) {
  const KvPool pool(context, device, {paged(16, 256, 65536)}, 16, 512 * kGranule);
  const KvCache cache(pool, {.max_sequences = 1, .max_length = 100'000, .max_step_tokens = 100, .rewind_margin = 32});
  const std::int64_t sequence = cache.add();
  while (cache.length(sequence) < 100'000) {
    step(cache, {{sequence, 100}});
    ASSERT_LE(pool.usage().used_pages, (256 + 32) / 16 + 1);
  }
  EXPECT_EQ(pool.usage().mapped_bytes, kGranule);
  EXPECT_EQ(pool.usage().growths, 0);
}

TEST_F(KvCacheTest, AForkCostsAtMostOnePageOfEachGroup) {
  const KvPool pool(context, device, {paged(4), paged(4, 9), recurrent()}, 4, 3 * kGranule);
  const KvCache cache(pool, kSmall);
  const std::int64_t parent = add_with(cache, 41);
  const std::int64_t before = pool.usage().used_pages;
  const std::int64_t child = cache.fork(parent);
  EXPECT_EQ(pool.usage().used_pages, before);
  EXPECT_EQ(pool.usage().shared_pages, before);

  cache.begin({{parent, 1}, {child, 1}}, kInPlace);
  EXPECT_EQ(pool.usage().used_pages, before + 3);
  cache.commit();
  EXPECT_EQ(pool.usage().used_pages, before + 3);
}

TEST_F(KvCacheTest, ARewoundForkNeverWritesOverItsParentsTokens) {
  const KvCache cache(KvPool(context, device, {paged(4)}, 4, kGranule), kSmall);
  const std::int64_t parent = add_with(cache, 3);
  const std::int64_t child = cache.fork(parent);
  cache.rewind(child, 1);
  // Were the child to keep page 0, abandoning the step would give the parent a spoilt page back.
  cache.begin({{parent, 1}, {child, 1}});
  EXPECT_THAT(values_of(cache.tensor(0, "slot_mapping")), ElementsAre(3, 5));
}

// One upload a step, with the same bytes at both lengths, even as the batch is reordered and its members change.
TEST_F(KvCacheTest, ADecodeStepCostsTheSameAtAnyLength) {
  const auto cost_at = [&](std::int64_t length) {
    const KvPool pool(context, device, {paged(16), paged(16, 256)}, 16, 8 * kGranule);
    const KvCache cache(pool, {.max_sequences = 3, .max_length = 1 << 17, .max_step_tokens = 1 << 14});
    Extensions all = {{cache.add(), 0}};
    for (std::int64_t left = length; left > 0; left -= 1 << 14) {
      step(cache, {{all[0].sequence, std::min<std::int64_t>(left, 1 << 14)}});
    }
    all = {{all[0].sequence, 1}, {cache.fork(all[0].sequence), 1}, {cache.fork(all[0].sequence), 1}};
    step(cache, all);
    taps() = {};
    for (int index = 0; index < 40; ++index) {
      if (index % 8 == 0) std::ranges::rotate(all, all.begin() + 1);
      step(cache, {all[0], all[1]});
    }
    EXPECT_EQ(taps().upload.calls, 40);
    EXPECT_EQ(taps().launch.calls, 40);
    EXPECT_EQ(taps().waits(), 0);
    EXPECT_EQ(taps().unpinned_bytes, 0);
    return std::pair(taps().uploaded_bytes, taps().device_copy.calls);
  };
  const auto long_context = cost_at(100 * 1024);
  EXPECT_EQ(long_context, cost_at(1024));
  EXPECT_LT(long_context.first, 40 * 600);
}

TEST_F(KvCacheTest, AbandoningKeepsAStateUnlessItWasUpdatedInPlace) {
  const KvPool pool(context, device, {recurrent()}, 1, kGranule);
  const KvCache cache(pool, kSmall);
  const auto slot = [&] { return element(cache.tensor(0, "state_indices"), 0); };
  const auto state = [&] { return element(cache.tensor(0, "value"), slot()); };
  const std::int64_t sequence = add_with(cache, 5);
  set_element(cache.tensor(0, "value"), slot(), 0, 5);
  cache.begin({{sequence, 1}});
  EXPECT_EQ(state(), 5);
  set_element(cache.tensor(0, "value"), slot(), 0, 6);
  cache.abandon();

  taps() = {};
  cache.begin({{sequence, 1}}, kInPlace);
  EXPECT_EQ(state(), 5);
  EXPECT_EQ(taps().device_copy.calls, 0);
  cache.abandon();
  EXPECT_REFUSED(cache.begin({{sequence, 1}}), "sequence 0 lost its recurrent state");
  EXPECT_REFUSED(cache.fork(sequence), "lost its recurrent state");
  EXPECT_REFUSED(cache.rewind(sequence, 5), "lost its recurrent state");
  cache.rewind(sequence, 0);
  step(cache, {{sequence, 1}});
  EXPECT_FALSE(element<bool>(cache.tensor(0, "has_state"), 0));
}

TEST_F(KvCacheTest, AStepThatLacksMemoryChangesNothing) {
  const KvPool pool(context, device, {paged(4, 0, kMebibyte), paged(4, 50, kMebibyte)}, 4, 6 * kGranule);
  const KvCache cache(pool, kSmall);
  const std::int64_t parent = add_with(cache, 6);
  const std::int64_t child = cache.fork(parent);
  const auto before = figures_of(pool.usage());

  EXPECT_THAT(failure_of(KERNELGEN_OUT_OF_MEMORY, [&] { cache.begin({{child, 1}, {parent, 15}}); }),
              testing::EndsWith("the full layers need 5 pages and have 2 free; "
                                "the layers with a window of 50 need 5 pages and have 2 free"));
  taps().create.fail_after(1);  // the first group grows, and the second cannot
  EXPECT_THAT(failure_of(KERNELGEN_OUT_OF_MEMORY, [&] { cache.begin({{child, 1}, {parent, 3}}); }),
              testing::EndsWith("the layers with a window of 50 need 2 pages and have 0 free"));
  EXPECT_EQ(figures_of(pool.usage()), before);
  EXPECT_EQ(cache.length(parent), 6);
  step(cache, {{child, 1}, {parent, 3}});
  EXPECT_EQ(cache.length(parent), 9);
}

TEST_F(KvCacheTest, RefusesRewindsPastWhatIsHeld) {
  const KvPool windowed(context, device, {paged(4), paged(4, 9)}, 4, 2 * kGranule);
  const KvCache cache(windowed, {.max_sequences = 1, .max_length = 64, .max_step_tokens = 64, .rewind_margin = 4});
  const std::int64_t sequence = add_with(cache, 40);
  const auto before = figures_of(windowed.usage());
  EXPECT_REFUSED(cache.rewind(sequence, 35), "to 35 tokens: the layers with a window of 9 can go back only to 36");
  EXPECT_REFUSED(cache.rewind(sequence, 41), "cannot rewind sequence 0 to 41 tokens: it has 40");
  EXPECT_REFUSED(cache.rewind(sequence, -1), "to -1 tokens");
  EXPECT_EQ(figures_of(windowed.usage()), before);
  cache.rewind(sequence, 36);

  const KvCache stateful(KvPool(context, device, {paged(4), recurrent()}, 4, 2 * kGranule), kSmall);
  EXPECT_REFUSED(stateful.rewind(add_with(stateful, 9), 8), "the recurrent layers hold only the state after all 9");
  EXPECT_EQ(stateful.length(0), 9);
}

TEST_F(KvCacheTest, RefusesWrongStepsAndChangesNothing) {
  const KvPool pool(context, device, {paged(4)}, 4, kGranule);
  const KvCache cache(pool, {.max_sequences = 2, .max_length = 20, .max_step_tokens = 12, .max_step_sequences = 1});
  cache.remove(add_with(cache, 3));
  const std::int64_t sequence = add_with(cache, 10);
  const std::int64_t empty = cache.add();
  const auto before = figures_of(pool.usage());

  EXPECT_REFUSED(cache.add(), "holds 2 sequences, which is its max_sequences");
  EXPECT_REFUSED(cache.fork(sequence), "max_sequences");
  EXPECT_REFUSED(cache.length(0), "unknown sequence 0: it was removed");
  EXPECT_REFUSED(cache.begin({{9, 1}}), "unknown sequence 9: it was never added");
  EXPECT_REFUSED(cache.begin({{sequence, 1}, {sequence, 1}}), "names sequence 1 twice");
  EXPECT_REFUSED(cache.begin({{sequence, -1}}), "new_tokens is -1");
  EXPECT_REFUSED(cache.begin({{sequence, 11}}), "11 more would take positions past the max_length of 20");
  EXPECT_REFUSED(cache.begin({{empty, 13}}), "the step has 13 tokens, but max_step_tokens is 12");
  EXPECT_REFUSED(cache.begin({{sequence, 1}, {empty, 1}}), "2 sequences, but max_step_sequences is 1");
  EXPECT_REFUSED(cache.begin({{sequence, 3}}, {.padded_tokens = 2}), "padded_tokens is 2");
  EXPECT_REFUSED(cache.begin({}, {.flags = 4}), "unknown bits 0x4");
  EXPECT_REFUSED(cache.commit(), "no open step to commit");
  EXPECT_REFUSED(cache.abandon(), "no open step to abandon");
  EXPECT_REFUSED(cache.tensor(0, "state_indices"), "it has ballast, value, block_table, cu_seqlens");
  EXPECT_REFUSED(KvCache(pool, {.max_sequences = 1}), "max_length is 0");

  cache.begin({{sequence, 5}});
  EXPECT_REFUSED(cache.begin({}), "cannot begin a step while a step is open");
  EXPECT_REFUSED(cache.fork(sequence), "while a step is open");
  EXPECT_REFUSED(cache.rewind(sequence, 0), "while a step is open");
  EXPECT_REFUSED(cache.remove(sequence), "while a step is open");
  EXPECT_REFUSED(cache.clear(), "while a step is open");
  cache.abandon();
  EXPECT_EQ(figures_of(pool.usage()), before);
}

TEST_F(KvCacheTest, RefusesToBeginOrGrowDuringCapture) {
  const KvPool pool(context, device, {paged(4, 0, kGranule)}, 4, 2 * kGranule);
  const KvCache cache(pool, kSmall);
  const DeviceScope scope(tapped());
  const harness::Stream stream(*tapped().driver);
  const CapturedGraph graph(stream, [&] {
    EXPECT_REFUSED(cache.begin({}, {.stream = stream.get()}), "while the stream is being captured");
    EXPECT_REFUSED(pool.allocate(0, 2, stream.get()), "while the stream is being captured");
  });
}

TEST_F(KvCacheTest, GivesItsPagesBackWhenDestroyedInAStep) {
  const KvPool pool(context, device, {paged(4), recurrent()}, 4, 2 * kGranule);
  {
    const KvCache cache(pool, kSmall);
    cache.begin({{cache.fork(add_with(cache, 9)), 7}});
  }
  EXPECT_EQ(pool.usage().used_pages, 0);
}

}  // namespace
}  // namespace kernelgen
