// Prefills a prompt through layers of DeepSeek Sparse Attention, then decodes from a captured graph.
// Each token is one number, in both of its keys. The indexer then selects the eight largest, and MLA, whose queries are
// zero, gives their mean.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <kernelgen/kv.hpp>
#include <vector>

#include "gpu.h"
#include "rows.h"

using namespace kernelgen;

namespace {

constexpr int kLayers = 2;
constexpr std::int64_t kHeads = 2;
constexpr std::int64_t kTopk = 8;
constexpr std::int64_t kMaxTokens = 16;
constexpr std::int64_t kMaxLength = 4096;

// What a model's projections would give a layer, and what the layer gives back.
struct Activations {
  Rows latent_keys{kMaxTokens, 1, 576};
  Rows index_keys{kMaxTokens, 1, 128};
  Rows index_queries{kMaxTokens, kHeads, 128};
  void* index_weights = gpu::allocate(kMaxTokens * kHeads * sizeof(float));
  Rows queries{kMaxTokens, kHeads, 576};
  void* indices = gpu::allocate(kMaxTokens * kTopk * sizeof(std::int32_t));
  Rows out{kMaxTokens, kHeads, 512};

  Activations() {
    const std::vector<float> ones(kMaxTokens * kHeads, 1);
    gpu::copy(index_weights, ones.data(), ones.size() * sizeof(float));
    index_queries.fill(std::vector<float>(kMaxTokens, 1));
  }

  void set_tokens(const std::vector<float>& numbers) const {
    latent_keys.fill(numbers);
    index_keys.fill(numbers);
  }

  void print_first_row(std::int64_t length) const {
    std::array<std::int32_t, kTopk> selected{};
    gpu::copy(selected.data(), indices, sizeof selected);
    std::printf("%d tokens:", static_cast<int>(length));
    for (const std::int32_t position : selected) std::printf(" %d", position);
    std::printf(", mean %g\n", out.value_of(0));
  }
};

// One set of operators, and one workspace, serve all layers.
struct Operators {
  Operator mla_append;
  Operator dsa_append;
  Operator index;
  Operator mla;
  LaunchOptions options{gpu::stream()};

  explicit Operators(const Context& context)
      : mla_append(context.load_json(R"({"op": "mla_append", "page_size": 64, "kv_dtype": "fp8_block"})")),
        dsa_append(context.load_json(R"({"op": "dsa_append", "page_size": 64})")),
        index(context.load_json(R"({"op": "dsa_index", "num_heads": 2, "topk": 8, "page_size": 64})")),
        mla(context.load_json(R"({"op": "mla", "num_heads": 2, "scale": 0.125, "topk": 8, "page_size": 64,
                                  "kv_dtype": "fp8_block"})")) {
    for (const Operator* op : {&mla_append, &dsa_append, &index, &mla}) {
      op->prepare(gpu::device());
      options.workspace_bytes =
          std::max(options.workspace_bytes, op->workspace_size(gpu::device(), {kMaxTokens, 1, kMaxLength}));
    }
    options.workspace = gpu::allocate(options.workspace_bytes);
  }

  void run_layer(const KvCache& cache, int layer, const Activations& rows, std::int64_t tokens) const {
    const auto cached = [&](const char* name) { return cache.argument(layer, name); };
    const Tensor indices(rows.indices, gpu::device(), kInt32, {tokens, kTopk});
    mla_append.launch({{"kv", rows.latent_keys.first_flat(tokens)}, cached("slot_mapping"), cached("kv_cache")},
                      options);
    dsa_append.launch({{"k", rows.index_keys.first_flat(tokens)}, cached("slot_mapping"), cached("index_cache")},
                      options);
    index.launch({{"q", rows.index_queries.first(tokens)},
                  {"weights", Tensor(rows.index_weights, gpu::device(), kFp32, {tokens, kHeads})},
                  cached("index_cache"),
                  cached("cu_seqlens_q"),
                  cached("block_table"),
                  cached("seq_lens"),
                  {"indices", indices}},
                 options);
    mla.launch({{"q", rows.queries.first(tokens)},
                cached("kv_cache"),
                cached("cu_seqlens_q"),
                cached("block_table"),
                cached("seq_lens"),
                {"indices", indices},
                {"out", rows.out.first(tokens)}},
               options);
  }
};

}  // namespace

int main() try {
  // Once, when the model loads.
  const Context context;
  const Operators operators(context);
  const KvPool pool(context, gpu::device(), std::vector(kLayers, kv_layer(operators.mla, operators.index)),
                    /*page_size*/ 64, /*budget_bytes*/ 1 << 30);
  kernelgen_kv_cache_options limits{};
  limits.max_sequences = 1;
  limits.max_length = kMaxLength;
  limits.max_step_tokens = kMaxTokens;
  const KvCache cache(pool, limits);

  const Activations rows;
  const auto run_layers = [&](std::int64_t tokens) {
    for (int layer = 0; layer < kLayers; ++layer) operators.run_layer(cache, layer, rows, tokens);
  };

  // An empty step gives the cache's tensors the graph's sizes: one token of one sequence.
  const KvStepOptions decode_step{gpu::stream(), /*padded_tokens*/ 1, /*padded_sequences*/ 1};
  cache.begin({}, decode_step);
  const auto replay_decode = gpu::capture([&] { run_layers(1); });
  cache.abandon();

  const std::int64_t sequence = cache.add();
  cache.begin({{sequence, 6}}, {gpu::stream()});
  rows.set_tokens({3, 7, 4, 1, 6, 2});
  run_layers(6);
  cache.commit();

  // The same graph serves below topk and above it. The 9 displaces the 1 at position 3, and the last 1 is not selected.
  for (const float number : {5.0F, 12.0F, 9.0F, 1.0F}) {
    cache.begin({{sequence, 1}}, decode_step);
    rows.set_tokens({number});
    replay_decode();
    cache.commit();
    rows.print_first_row(cache.length(sequence));
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
