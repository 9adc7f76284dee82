#include "tests/runtime/kv/fixture.h"

namespace kernelgen {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using KvPoolTest = KvTest;

std::vector<std::int64_t> shape_of(const kernelgen_tensor* tensor) {
  return {tensor->shape, tensor->shape + tensor->ndim};
}

TEST_F(KvPoolTest, EightyLayersStartSmall) {
  const Operator attention =
      context.load_json(R"({"op": "attention", "num_heads": 64, "num_kv_heads": 8, "head_dim": 128, "page_size": 16})");
  const KvPool pool(context, kSimulator, std::vector(80, kv_layer(attention)), 16, 60 * 1024 * kMebibyte);
  EXPECT_EQ(pool.usage().mapped_bytes, 32 * kMebibyte);
  const kernelgen_tensor* last = pool.tensor(79, "v_cache");
  EXPECT_THAT(shape_of(last), ElementsAre(12288, 16, 8, 128));
  EXPECT_THAT(std::vector(last->strides, last->strides + 4), ElementsAre(80 * 2 * 16 * 8 * 128, 8 * 128, 128, 1));
}

TEST_F(KvPoolTest, TakesFormatsAndGroupsFromOperators) {
  const Operator fp8 = context.load_json(
      R"({"op": "attention", "num_heads": 2, "head_dim": 64, "v_head_dim": 32, "page_size": 8, "kv_dtype": "fp8_e4m3"})");
  const Operator window =
      context.load_json(R"({"op": "attention", "num_heads": 2, "head_dim": 64, "page_size": 8, "sliding_window": 9})");
  const Operator kda = context.load_json(
      R"({"op": "kda", "num_heads": 2, "head_dim": 32, "v_head_dim": 64, "state_layout": "vk", "conv_width": 4})");
  const std::array<std::int64_t, 2> latent = {8, 656};
  const std::int64_t index_bytes = std::int64_t{8} * 132;
  constexpr kernelgen_dtype kUint8{KERNELGEN_TYPE_UINT, 8, 1};
  const std::array<kernelgen_kv_format, 2> sparse = {
      {{"kv_cache", kUint8, 2, latent.data()}, {"index_cache", kUint8, 1, &index_bytes}}};
  const KvPool pool(context, device,
                    {kv_layer(fp8), kv_layer(window), kv_layer(kda), {.tensors = sparse.data(), .tensor_count = 2}}, 8,
                    4 * kGranule);

  EXPECT_THAT((std::array{pool.group(0), pool.group(1), pool.group(2), pool.group(3)}), ElementsAre(0, 1, 2, 0));
  EXPECT_EQ(pool.tensor(0, "v_cache")->dtype.code, KERNELGEN_TYPE_FLOAT8_E4M3FN);
  EXPECT_THAT(shape_of(pool.tensor(0, "v_cache")), ElementsAre(testing::_, 8, 2, 32));
  EXPECT_THAT(shape_of(pool.tensor(2, "state")), ElementsAre(testing::_, 2, 64, 32));
  EXPECT_THAT(shape_of(pool.tensor(2, "conv_state")), ElementsAre(testing::_, 3, 256));
  EXPECT_THAT(shape_of(pool.tensor(3, "kv_cache")), ElementsAre(testing::_, 8, 656));
  EXPECT_THAT(shape_of(pool.tensor(3, "index_cache")), ElementsAre(testing::_, 1056));
}

TEST_F(KvPoolTest, HoldsLatentAndIndexCachesAloneOrInOneLayer) {
  const Operator dense = context.load_json(R"({"op": "mla", "num_heads": 2, "scale": 1, "page_size": 3})");
  const Operator sparse = context.load_json(
      R"({"op": "mla", "num_heads": 2, "scale": 1, "page_size": 3, "kv_dtype": "fp8_block", "topk": 4})");
  const Operator index = context.load_json(R"({"op": "dsa_index", "num_heads": 2, "topk": 4, "page_size": 3})");
  const auto create = [&](std::vector<kernelgen_kv_layer> layers) {
    return KvPool(context, device, std::move(layers), 3, kGranule);
  };
  const KvPool pool = create({kv_layer(dense), kv_layer(index), kv_layer(sparse, index)});
  EXPECT_THAT((std::array{pool.group(0), pool.group(1), pool.group(2)}), ElementsAre(0, 0, 0));
  EXPECT_THAT(shape_of(pool.tensor(0, "kv_cache")), ElementsAre(testing::_, 3, 576));
  EXPECT_THAT(shape_of(pool.tensor(1, "index_cache")), ElementsAre(testing::_, 396));
  EXPECT_THAT(shape_of(pool.tensor(2, "kv_cache")), ElementsAre(testing::_, 3, 656));
  EXPECT_THAT(shape_of(pool.tensor(2, "index_cache")), ElementsAre(testing::_, 396));

  const Operator window =
      context.load_json(R"({"op": "attention", "num_heads": 2, "head_dim": 64, "page_size": 3, "sliding_window": 9})");
  const Operator wider = context.load_json(R"({"op": "dsa_index", "num_heads": 2, "topk": 4, "page_size": 4})");
  EXPECT_REFUSED(create({{.indexer = index.get()}}), "layers[0]: has an indexer, but no op");
  EXPECT_REFUSED(create({kv_layer(index, sparse)}), "layers[0]: the indexer must be a dsa_index");
  EXPECT_REFUSED(create({kv_layer(index, index)}), "layers[0]: has two tensors named index_cache");
  EXPECT_REFUSED(create({kv_layer(window, index)}), "cannot be among the layers with a window of 9");
  EXPECT_REFUSED(create({kv_layer(sparse, wider)}), "layers[0].indexer: the operator's page_size is 4");
}

TEST_F(KvPoolTest, HoldsWhatAnyOperatorDeclares) {
  const auto create = [&](const std::string& fields) {
    const Operator op = context.load_json("{" + fields + "}");
    return KvPool(context, device, {kv_layer(op)}, 4, kGranule);
  };
  const auto names_in = [&](const std::string& fields) {
    const std::string refusal = failure_of(KERNELGEN_BAD_INPUT, [&] { create(fields).tensor(0, "none"); });
    return refusal.substr(refusal.find("it has "));
  };
  const std::string heads = R"("num_kv_heads": 2, "head_dim": 64, "page_size": 4)";
  EXPECT_EQ(names_in(R"("op": "kv_append", )" + heads), "it has k_cache, v_cache");
  EXPECT_EQ(names_in(R"("op": "kv_gather", )" + heads), "it has k_cache, v_cache");
  EXPECT_EQ(names_in(R"("op": "kv_copy_pages", "page_bytes": 64)"), "it has pages");
  EXPECT_EQ(names_in(R"("op": "mla_append", "page_size": 4)"), "it has kv_cache");
  EXPECT_EQ(names_in(R"("op": "dsa_append", "page_size": 4)"), "it has index_cache");
  EXPECT_EQ(names_in(R"("op": "dsa_gather", "page_size": 4)"), "it has index_cache");
  EXPECT_EQ(names_in(R"("op": "kda", "num_heads": 1, "head_dim": 32, "state_layout": "vk")"), "it has state");
  for (const char* fields :
       {R"("op": "dsa_slots", "page_size": 4)", R"("op": "attention", "num_heads": 2, "head_dim": 64)",
        R"("op": "merge_attention", "num_heads": 2, "head_dim": 64)"}) {
    EXPECT_REFUSED(create(fields), "neither a paged cache nor a recurrent state");
  }
}

TEST_F(KvPoolTest, GrowsWithoutMovingOrCopying) {
  const KvPool pool(context, device, {paged(4, 0, kMebibyte)}, 4, 4 * kGranule);
  const kernelgen_tensor before = *pool.tensor(0, "value");
  set_element(&before, pool.allocate(0, 1, nullptr)[0], 3, 42);
  EXPECT_THAT(pool.allocate(0, 4, nullptr), ElementsAre(1, 2, 3, 4));
  set_element(&before, 4, 0, 7);

  EXPECT_EQ(pool.tensor(0, "value")->data, before.data);
  EXPECT_THAT(shape_of(pool.tensor(0, "value")), ElementsAre(8, 4));
  EXPECT_EQ(element(&before, 0, 3), 42);
  EXPECT_THAT(figures_of(pool.usage()), ElementsAre(5, 0, 6, 5 * kMebibyte, 3 * kGranule, 1, 3, 0));
  EXPECT_EQ(taps().device_copy.calls, 0);
  EXPECT_EQ(taps().waits(), 1);
}

TEST_F(KvPoolTest, SharesCopiesAndReleases) {
  const KvPool pool(context, device, {paged(4), paged(4)}, 4, kGranule);
  pool.allocate(0, 3, nullptr);
  for (const int layer : {0, 1}) set_element(pool.tensor(layer, "value"), 0, 0, 10 + layer);
  pool.copy(0, {0}, {2}, nullptr);
  for (const int layer : {0, 1}) EXPECT_EQ(element(pool.tensor(layer, "value"), 2), 10 + layer);

  pool.share(0, {0, 1});
  EXPECT_EQ(pool.usage(0).shared_pages, 2);
  pool.release(0, {0, 1, 1});
  EXPECT_EQ(pool.usage(0).shared_pages, 0);
  EXPECT_THAT(pool.allocate(0, 2, nullptr), ElementsAre(1, 3));
}

TEST_F(KvPoolTest, IdleMemoryGoesToTheGroupThatNeedsIt) {
  const KvPool pool(context, device, {paged(4, 0, kGranule), recurrent(kGranule)}, 4, 4 * kGranule);
  const KvPool::Pages pages = pool.allocate(0, 3, nullptr);
  const auto full = figures_of(pool.usage());
  EXPECT_EQ(failure_of(KERNELGEN_OUT_OF_MEMORY, [&] { pool.allocate(1, 3, nullptr); }),
            "the KV pool's budget of 8388608 bytes is spent: the recurrent layers need 3 pages and have 1 free");
  EXPECT_EQ(figures_of(pool.usage()), full);

  pool.release(0, pages);
  EXPECT_THAT(pool.allocate(1, 3, nullptr), ElementsAre(0, 1, 2));
  EXPECT_EQ(pool.usage().mapped_bytes, 4 * kGranule);
  EXPECT_EQ(taps().waits(), 2);
}

TEST_F(KvPoolTest, AFailedGrowthIsUndone) {
  for (Tap* tap : {&taps().create, &taps().map, &taps().access}) {
    const KvPool pool(context, device, {paged(4, 0, kGranule)}, 4, 8 * kGranule);
    const auto before = figures_of(pool.usage());
    tap->fail_after(2);
    EXPECT_EQ(failure_of(KERNELGEN_OUT_OF_MEMORY, [&] { pool.allocate(0, 5, nullptr); }),
              "the device ran out of memory growing the KV pool: the full layers need 5 pages and have 1 free");
    EXPECT_EQ(figures_of(pool.usage()), before);
    EXPECT_THAT(pool.allocate(0, 5, nullptr), ElementsAre(0, 1, 2, 3, 4));
  }
}

TEST_F(KvPoolTest, UnmapsAllThatItMapped) {
  KvPool(context, device, {paged(4, 0, kGranule), recurrent()}, 4, 8 * kGranule).allocate(0, 3, nullptr);
  EXPECT_EQ(taps().create.calls, 1 + 4);  // with the scratch
  EXPECT_EQ(taps().unmap.calls, taps().map.calls);
}

TEST_F(KvPoolTest, RefusesWrongPagesAndChangesNothing) {
  const KvPool pool(context, device, {paged(4)}, 4, kGranule);
  pool.allocate(0, 2, nullptr);
  const auto before = figures_of(pool.usage());
  EXPECT_REFUSED(pool.release(0, {0, 2}), "page 2 is not allocated");
  EXPECT_REFUSED(pool.release(0, {0, 1, 1}), "page 1 is released 2 times, but its count of references is 1");
  EXPECT_REFUSED(pool.share(0, {0, -1}), "page -1 is not allocated");
  EXPECT_REFUSED(pool.copy(0, {0, 0}, {1, 99}, nullptr), "page 99 is not allocated");
  EXPECT_REFUSED(pool.allocate(1, 1, nullptr), "group is 1, but must be from 0 to 0");
  EXPECT_REFUSED(pool.usage(-2), "group is -2");
  EXPECT_REFUSED(pool.tensor(1, "value"), "layer is 1, but must be from 0 to 0");
  EXPECT_REFUSED(pool.tensor(0, "state"), "layer 0 has no tensor \"state\"; it has ballast, value");
  EXPECT_EQ(kernelgen_kv_pool_allocate(pool.get(), 0, nullptr, 1, nullptr), KERNELGEN_BAD_INPUT);
  EXPECT_EQ(figures_of(pool.usage()), before);
  EXPECT_EQ(taps().device_copy.calls, 0);
}

TEST_F(KvPoolTest, RefusesWrongDescriptions) {
  const auto create = [&](const std::vector<kernelgen_kv_layer>& layers, std::int64_t page_size = 4) {
    return KvPool(context, device, layers, page_size, kGranule);
  };
  const Operator packed = context.load_json(R"({"op": "attention", "num_heads": 1, "head_dim": 64})");
  const Operator other = context.load_json(R"({"op": "attention", "num_heads": 1, "head_dim": 64, "page_size": 8})");
  EXPECT_REFUSED(create({}), "at least one layer");
  EXPECT_REFUSED(create({paged(4)}, 0), "page_size is 0");
  EXPECT_REFUSED(create({paged(4), recurrent()}), "budget_bytes is 2097152, but one page of each group takes 4194304");
  EXPECT_REFUSED(create({paged(4), kv_layer(packed)}), "layers[1]: the operator has neither a paged cache nor");
  EXPECT_REFUSED(create({kv_layer(other)}), "layers[0]: the operator's page_size is 8, but the pool's is 4");
  EXPECT_REFUSED(create({{.op = other.get(), .window = 3}}, 8), "must be left zero");
  EXPECT_REFUSED(create({kernelgen_kv_layer{}}), "has neither op nor tensors");
  EXPECT_REFUSED(create({paged(0)}), "a size of value is 0");
  EXPECT_REFUSED(create({paged(4, -1)}), "layers[0].window is -1");
}

TEST_F(KvPoolTest, TakesLayersFromANewerHeader) {
  struct NewerLayer {
    kernelgen_kv_layer known;
    std::int64_t added;
  };
  std::array<NewerLayer, 2> layers = {{{paged(4), 0}, {recurrent(), 0}}};
  for (NewerLayer& layer : layers) layer.known.struct_size = sizeof layer;
  const kernelgen_kv_pool_options options{sizeof options, device, &layers[0].known, 2, 4, 2 * kGranule};
  kernelgen_kv_pool* pool = nullptr;
  ASSERT_EQ(kernelgen_kv_pool_create(context.get(), &options, &pool), KERNELGEN_OK);
  std::int32_t group = 0;
  EXPECT_EQ(kernelgen_kv_pool_group(pool, 1, &group), KERNELGEN_OK);
  EXPECT_EQ(group, 1);
  kernelgen_kv_pool_destroy(pool);

  layers[1].added = 1;
  EXPECT_EQ(kernelgen_kv_pool_create(context.get(), &options, &pool), KERNELGEN_BAD_INPUT);
  EXPECT_THAT(kernelgen_last_error(), HasSubstr("layers[1] sets fields"));
}

}  // namespace
}  // namespace kernelgen
