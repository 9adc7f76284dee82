// Steps of drafts, where a step's states go, and the tensors that a layer hands to its operator.
#include "tests/runtime/kv/fixture.h"

namespace kernelgen {
namespace {

using testing::ElementsAre;

constexpr kernelgen_kv_cache_options kLimits{.max_sequences = 4,
                                             .max_length = 100,
                                             .max_step_tokens = 64,
                                             .max_draft_tokens = 5,
                                             .flags = KERNELGEN_KV_CACHE_WRITE_INDICES};
constexpr KvStepOptions kDrafts{.flags = KERNELGEN_KV_STEP_DRAFTS};
constexpr std::array<std::int32_t, 5> kTree = {-1, 0, 0, 2, 1};

std::vector<std::int32_t> row_of(const kernelgen_tensor* table, std::int64_t row) {
  std::vector<std::int32_t> values;
  for (std::int64_t column = 0; column < table->shape[1]; ++column) values.push_back(element(table, row, column));
  return values;
}

std::vector<std::string> names_of(const std::vector<kernelgen_argument>& arguments) {
  std::vector<std::string> names;
  for (const kernelgen_argument& argument : arguments) names.emplace_back(argument.name);
  return names;
}

class KvDrafts : public KvTest {
 protected:
  // Ballast has no row for each token, so trees refuse it.
  kernelgen_kv_layer rows(std::int64_t window = 0) {
    kernelgen_kv_layer layer = paged(4, window);
    layer.tensor_count = 1;
    return layer;
  }
};

TEST_F(KvDrafts, ATreeHasItsMasksAndItsDepthsAsPositions) {
  const KvPool pool(context, device, {rows(), rows(3)}, 4, 2 * kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t sequence = cache.add();
  step(cache, {{sequence, 6}});
  cache.begin({{sequence, 5}}, {.parents = kTree.data()});
  EXPECT_THAT(values_of(cache.tensor(0, "positions")), ElementsAre(6, 7, 7, 8, 8));
  EXPECT_EQ(element<std::int64_t>(cache.tensor(1, "tree_mask"), 3), 0b01101);
  EXPECT_EQ(element<std::int64_t>(cache.tensor(1, "tree_mask"), 4), 0b10011);
}

TEST_F(KvDrafts, WhatIsNoBranchIsRefusedAndTheStepStaysOpen) {
  const KvPool pool(context, device, {rows()}, 4, kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t sequence = cache.add();
  const std::int64_t other = cache.add();
  const auto keep = [&](const std::vector<std::int32_t>& tokens) {
    cache.commit({{sequence, std::ssize(tokens), tokens.data()}}, nullptr);
  };
  cache.begin({{sequence, 5}}, {.parents = kTree.data()});
  EXPECT_REFUSED(cache.commit(), "are no branch: the parent of new token 2 is 0, not 1");
  EXPECT_REFUSED(keep({0, 1, 3}), "are no branch: the parent of new token 3 is 2, not 1");
  EXPECT_REFUSED(keep({2, 3}), "the parent of new token 2 is 0, not -1");
  EXPECT_REFUSED(keep({0, 5}), "cannot keep new token 5 of sequence 0: the step drafted 5");
  EXPECT_REFUSED(cache.commit({{sequence, 6}}, nullptr), "cannot keep 6 tokens of sequence 0: the step drafted 5");
  EXPECT_REFUSED(cache.commit({{sequence, -1}}, nullptr), "cannot keep -1 tokens");
  EXPECT_REFUSED(cache.commit({{sequence, 1}, {sequence, 1}}, nullptr), "names sequence 0 twice");
  EXPECT_REFUSED(cache.commit({{other, 0}}, nullptr), "sequence 1: it is not in the step");
  EXPECT_EQ(pool.usage().used_pages, 2);
  keep({0, 1});
  EXPECT_EQ(cache.length(sequence), 2);
  EXPECT_EQ(pool.usage().used_pages, 1);

  const std::array<std::int32_t, 6> wide = {-1, -1, -1, -1, -1, 5};
  EXPECT_REFUSED(cache.begin({{sequence, 6}}, {.parents = wide.data()}), "new token 5 of sequence 0 has the parent 5");
  const std::array<std::int32_t, 6> large = {-1, 0, 0, 0, 0, 0};
  EXPECT_REFUSED(cache.begin({{sequence, 6}}, {.parents = large.data()}),
                 "a tree of 6 tokens, but max_draft_tokens is 5");
}

TEST_F(KvDrafts, WithWriteIndicesAStepCopiesNoStateAndCanBeAbandoned) {
  const KvPool pool(context, device, {recurrent()}, 4, kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t parent = cache.add();
  step(cache, {{parent, 3}});
  const std::int64_t child = cache.fork(parent);
  const std::int64_t idle = cache.add();
  for (const std::uint64_t flags : {0, 0, int{KERNELGEN_KV_STEP_STATE_IN_PLACE}}) {
    cache.begin({{parent, 1}, {child, 1}, {idle, 0}}, {.flags = flags});
    EXPECT_THAT(values_of(cache.tensor(0, "state_indices")), ElementsAre(0, 0, -1));
    EXPECT_THAT(values_of(cache.tensor(0, "write_indices")), ElementsAre(1, 2, -1));
    cache.abandon();
  }
  EXPECT_EQ(taps().device_copy.calls, 0);
}

TEST_F(KvDrafts, RecurrentLayersKeepTheStateAfterTheLastAcceptedToken) {
  const KvPool pool(context, device, {recurrent()}, 4, kGranule);
  const KvCache cache(pool, kLimits);
  const std::int64_t old = cache.add();
  const std::int64_t fresh = cache.add();
  cache.begin({{old, 3}});
  EXPECT_REFUSED(cache.commit({{old, 2}}, nullptr), "recurrent layers can do that only in a step of drafts");
  cache.commit();
  EXPECT_REFUSED(cache.begin({{old, 6}}, kDrafts), "6 new tokens in a step of drafts, but max_draft_tokens is 5");
  EXPECT_REFUSED(cache.begin({{old, 5}}, {.parents = kTree.data()}), "recurrent layers take only chains");

  cache.begin({{old, 3}, {fresh, 2}}, kDrafts);
  EXPECT_THAT(row_of(cache.tensor(0, "draft_indices"), 0), ElementsAre(1, 2, 3, -1, -1, 0));
  EXPECT_THAT(row_of(cache.tensor(0, "draft_indices"), 1), ElementsAre(4, 5, -1, -1, -1, 4));
  EXPECT_THAT(values_of(cache.tensor(0, "num_accepted")), ElementsAre(6, 6));
  cache.commit({{old, 2}, {fresh, 0}}, nullptr);
  EXPECT_EQ(pool.usage().used_pages, 1);
  cache.begin({{old, 1}});
  EXPECT_THAT(values_of(cache.tensor(0, "state_indices")), ElementsAre(2));
  EXPECT_THAT(values_of(cache.tensor(0, "positions")), ElementsAre(5));
}

TEST_F(KvDrafts, ALayerHandsAnOperatorWhatItTakes) {
  const Operator attention =
      context.load_json(R"({"op": "attention", "num_heads": 1, "head_dim": 64, "page_size": 4})");
  const Operator append =
      context.load_json(R"({"op": "kv_append", "num_kv_heads": 1, "head_dim": 64, "page_size": 4})");
  const Operator drafted =
      context.load_json(R"({"op": "kda", "num_heads": 1, "head_dim": 32, "state_layout": "vk", "speculative": true})");
  const KvPool pool(context, device, {kv_layer(drafted), kv_layer(attention), kv_shared_layer(1), kv_shared_layer(2)},
                    4, 2 * kGranule);
  const KvCache cache(pool, kLimits);
  EXPECT_THAT(names_of(cache.arguments(1, append, {{"k", nullptr}})),
              ElementsAre("k", "slot_mapping", "k_cache", "v_cache"));
  EXPECT_THAT(names_of(cache.arguments(0, drafted)),
              ElementsAre("cu_seqlens", "state_indices", "num_accepted", "has_state", "state"));
  EXPECT_EQ(cache.arguments(0, drafted)[1].tensor, cache.tensor(0, "draft_indices"));

  EXPECT_EQ(names_of(cache.arguments(3, attention)), names_of(cache.arguments(1, attention)));
  EXPECT_EQ(cache.tensor(3, "k_cache"), cache.tensor(1, "k_cache"));
  EXPECT_EQ(cache.tensor(1, "k_cache")->strides[0], 2 * 4 * 64) << "shared layers take no memory";
  EXPECT_REFUSED(cache.tensor(2, "slot_mapping"), "layer 2 has no tensor \"slot_mapping\"");
  EXPECT_REFUSED(KvPool(context, device, {paged(4), kv_shared_layer(1)}, 4, kGranule), "which is not an earlier one");
  EXPECT_REFUSED(KvPool(context, device, {recurrent(), kv_shared_layer(0)}, 4, kGranule), "state cannot be shared");
}

}  // namespace
}  // namespace kernelgen
