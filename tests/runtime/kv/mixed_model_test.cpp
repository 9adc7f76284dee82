// Real kernels on a cache with a full, a window and a KDA layer. Each step's outputs must equal the float64 reference
// over the sequence's whole history, which knows nothing of the cache.

#include <map>

#include "tests/kernels/rig.h"
#include "tests/runtime/kv/fixture.h"
#include "tools/reference/operators.h"
#include "tools/reference/random.h"

namespace kernelgen {
namespace {

using harness::HostTensor;
using harness::TensorSet;
using Extensions = std::vector<kernelgen_kv_extension>;
using History = std::vector<std::int64_t>;  // rows of the embeddings

constexpr std::int64_t kDim = 64;
constexpr std::int64_t kPageSize = 16;
constexpr std::int64_t kMostTokens = 96;
constexpr std::int64_t kVocabulary = 256;
constexpr int kKdaLayer = 2;
constexpr std::array kLayerFields = {R"("op": "attention")", R"("op": "attention", "sliding_window": 20)",
                                     R"("op": "kda", "state_layout": "vk", "conv_width": 4)"};
constexpr std::array kTokenInputs = {"q", "k", "v", "g", "beta"};

std::string layer_spec(int layer, bool paged) {
  return formatted(R"({{{}, "num_heads": 1, "head_dim": 64{}}})", kLayerFields[layer],
                   paged && layer != kKdaLayer ? R"(, "page_size": 16)" : "");
}

HostTensor rows_of(const HostTensor& table, const History& rows) {
  harness::Sizes sizes = table.sizes();
  sizes[0] = std::ssize(rows);
  HostTensor chosen(table.dtype(), sizes);
  std::vector<double> row(table.stride(0));
  for (std::int64_t index = 0; index < sizes[0]; ++index) {
    table.read(rows[index] * table.stride(0), row);
    chosen.write(index * table.stride(0), row);
  }
  return chosen;
}

class MixedModel : public KvTest {
 protected:
  MixedModel() {
    for (const char* name : kTokenInputs) inputs_.emplace(name, rows_of(embeddings_.at(name), History(kMostTokens)));
    for (const Operator* op : {&append_, &layers_[0], &layers_[1], &layers_[2]}) {
      op->prepare(device);
      options_.workspace_bytes = std::max(options_.workspace_bytes, op->workspace_size(device, {kMostTokens, 4, 256}));
    }
    options_.workspace = workspace_.emplace(*tapped().driver, options_.workspace_bytes).data();
    options_.stream = stream.get();
  }

  std::int64_t fork(std::int64_t parent) {
    const std::int64_t child = cache.fork(parent);
    histories_[child] = histories_[parent];
    return child;
  }

  void prepare_drafts() const { speculative_.prepare(device); }

  void launch_layers(bool drafts = false) {
    for (int layer = 0; layer < kKdaLayer; ++layer) {
      const auto of = [&](const char* name) { return cache.argument(layer, name); };
      append_.launch({{"k", input("k")}, {"v", input("v")}, of("slot_mapping"), of("k_cache"), of("v_cache")},
                     options_);
      layers_[layer].launch({{"q", input("q")},
                             of("cu_seqlens_q"),
                             of("k_cache"),
                             of("v_cache"),
                             of("block_table"),
                             of("seq_lens"),
                             {"out", step_rows(outputs_[layer])}},
                            options_);
    }
    const Operator& kda = drafts ? speculative_ : layers_[kKdaLayer];
    kda.launch(
        cache.arguments(kKdaLayer, kda,
                        {{"q", input("q")},
                         {"k", input("k")},
                         {"v", input("v")},
                         {"g", input("g")},
                         {"beta", Tensor(inputs_.at("beta").data(), device, kBf16, {step_tokens(), 1})},
                         {"A_log", Tensor(embeddings_.at("A_log").data(), device, kFp32, {1})},
                         {"dt_bias", Tensor(embeddings_.at("dt_bias").data(), device, kFp32, {1, kDim})},
                         {"conv_weight", Tensor(embeddings_.at("conv_weight").data(), device, kBf16, {3 * kDim, 4})},
                         {"out", step_rows(outputs_[kKdaLayer])}}),
        options_);
  }

  // Runs and checks a step, and leaves it open.
  void run(const Extensions& batch, KvStepOptions step = {}, const CapturedGraph* graph = nullptr) {
    step.stream = stream.get();
    cache.begin(batch, step);
    History tokens;
    for (const auto& [sequence, new_tokens] : batch) {
      histories_[sequence].resize(cache.length(sequence));
      for (std::int64_t token = 0; token < new_tokens; ++token) {
        histories_[sequence].push_back(tokens.emplace_back(random_.integer(0, kVocabulary - 1)));
      }
    }
    for (const char* name : kTokenInputs) inputs_.at(name).write(0, rows_of(embeddings_.at(name), tokens).values());
    for (HostTensor& output : outputs_) output.poison();
    graph != nullptr ? graph->replay() : launch_layers();
    for (int layer = 0; layer <= kKdaLayer; ++layer) expect_right(layer, batch);
  }

  DeviceScope scope{tapped()};
  harness::Stream stream{*tapped().driver};

 private:
  std::int64_t step_tokens() const { return cache.tensor(0, "positions")->shape[0]; }
  Tensor step_rows(const HostTensor& rows) const { return {rows.data(), device, kBf16, {step_tokens(), 1, kDim}}; }
  Tensor input(const char* name) const { return step_rows(inputs_.at(name)); }

  harness::ExpectedTensor reference_over(int layer, const History& history) const {
    TensorSet inputs = layer == kKdaLayer ? embeddings_ : TensorSet{};
    for (const char* name : kTokenInputs) inputs.insert_or_assign(name, rows_of(embeddings_.at(name), history));
    for (const char* name : {"cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"}) {
      inputs.insert_or_assign(name, HostTensor(DType::kInt32, {2}, {0, static_cast<double>(history.size())}));
    }
    inputs.insert_or_assign("has_state", HostTensor(DType::kBool, {1}));
    const Spec spec = parse_spec(layer_spec(layer, false));
    std::erase_if(inputs, [&](const auto& entry) { return find_tensor(spec.signature, entry.first) < 0; });
    const auto expected = harness::reference(spec, inputs);
    return *std::ranges::find(expected, "out", &harness::ExpectedTensor::name);
  }

  void expect_right(int layer, const Extensions& batch) {
    SCOPED_TRACE(kLayerFields[layer]);
    harness::ExpectedTensor expected;
    std::vector<double> values;
    for (const auto& [sequence, new_tokens] : batch) {
      expected = reference_over(layer, histories_[sequence]);
      values.insert(values.end(), expected.values.end() - new_tokens * kDim, expected.values.end());
    }
    expected.sizes[0] = kMostTokens;
    expected.end_row = std::ssize(values) / kDim;
    expected.values = values;
    expect_agreement({expected}, {{"out", outputs_[layer]}});
  }

  Operator append_ = context.load_json(R"({"op": "kv_append", "num_kv_heads": 1, "head_dim": 64, "page_size": 16})");
  std::array<Operator, 3> layers_ = {context.load_json(layer_spec(0, true)), context.load_json(layer_spec(1, true)),
                                     context.load_json(layer_spec(2, true))};
  Operator speculative_ = context.load_json(layer_spec(kKdaLayer, true).insert(1, R"("speculative": true, )"));
  TensorSet embeddings_ =
      harness::random_inputs(parse_spec(layer_spec(kKdaLayer, false)), {{{kVocabulary, kVocabulary}}}, 1);
  TensorSet inputs_;
  std::vector<HostTensor> outputs_{3, HostTensor(DType::kBf16, {kMostTokens, 1, kDim})};
  std::optional<harness::DeviceBuffer> workspace_;
  LaunchOptions options_;
  std::map<std::int64_t, History> histories_;
  harness::Random random_{7};

 protected:
  // The last layer only makes the full layers' pages so large that a few of them need a growth.
  KvPool pool{context,
              device,
              {kv_layer(layers_[0]), kv_layer(layers_[1]), kv_layer(layers_[2]), paged(kPageSize, 0, kGranule / 8)},
              kPageSize,
              16 * kGranule};
  KvCache cache{pool, {.max_sequences = 4, .max_length = 256, .max_step_tokens = kMostTokens, .max_draft_tokens = 4}};
};

TEST_F(MixedModel, PrefillsForksAndReplaysAGraphAcrossAGrowth) {
  const KvStepOptions bucket{stream.get(), 4, 4, KERNELGEN_KV_STEP_STATE_IN_PLACE};
  cache.begin({}, bucket);
  const CapturedGraph decode(stream, [&] { launch_layers(); });
  cache.abandon();
  ASSERT_EQ(pool.usage().growths, 0);

  const std::int64_t first = cache.add();
  const std::int64_t second = cache.add();
  run({{first, 70}, {second, 15}});
  cache.commit();
  const std::int64_t child = fork(first);
  run({{second, 30}, {child, 9}, {first, 1}});
  cache.abandon();
  run({{child, 8}, {second, 47}});
  cache.commit();
  ASSERT_GT(pool.usage().growths, 0);

  Extensions batch = {{first, 1}, {second, 1}, {child, 1}, {fork(child), 1}};
  for (int step = 0; step < 6; ++step) {
    if (step == 3) batch.erase(batch.begin());
    run(batch, bucket, &decode);
    cache.commit();
  }
  EXPECT_LT(pool.usage(pool.group(1)).used_pages, pool.usage(pool.group(0)).used_pages);
}

TEST_F(MixedModel, ReplaysAGraphOfDraftsThatArePartlyKept) {
  prepare_drafts();
  const KvStepOptions bucket{stream.get(), 12, 4, KERNELGEN_KV_STEP_DRAFTS};
  cache.begin({}, bucket);
  const CapturedGraph verify(stream, [&] { launch_layers(true); });
  cache.abandon();

  const std::int64_t first = cache.add();
  run({{first, 30}});
  cache.commit();
  const std::array sequences = {first, fork(first), cache.add()};
  for (std::int64_t step = 0; step < 4; ++step) {
    Extensions batch;
    std::vector<kernelgen_kv_kept> kept;
    for (const std::int64_t sequence : sequences) {
      const std::int64_t drafts = 4 - (step + sequence) % 3;
      batch.push_back({sequence, drafts});
      kept.push_back({sequence, (2 * step + sequence + 1) % (drafts + 1), nullptr});
    }
    run(batch, bucket, &verify);
    cache.commit(kept, stream.get());
  }
}

}  // namespace
}  // namespace kernelgen
