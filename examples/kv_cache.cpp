// Prefills a prompt, forks it, and decodes both branches from a captured graph.
// Queries and keys are zero, so each output is the mean of its sequence's values so far.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <kernelgen/kv.hpp>
#include <vector>

#include "gpu.h"
#include "rows.h"

using namespace kernelgen;

namespace {

constexpr int kLayers = 2;
constexpr std::int64_t kHeadDim = 64;
constexpr std::int64_t kMaxTokens = 32;
constexpr std::int64_t kMaxSequences = 2;
constexpr std::int64_t kMaxLength = 4096;

}  // namespace

int main() try {
  // Once, when the model loads.
  const Context context;
  const Operator append =
      context.load_json(R"({"op": "kv_append", "num_kv_heads": 1, "head_dim": 64, "page_size": 16})");
  const Operator attention =
      context.load_json(R"({"op": "attention", "num_heads": 1, "head_dim": 64, "page_size": 16})");
  LaunchOptions launch{gpu::stream()};
  for (const Operator* op : {&append, &attention}) {
    op->prepare(gpu::device());
    launch.workspace_bytes =
        std::max(launch.workspace_bytes, op->workspace_size(gpu::device(), {kMaxTokens, kMaxSequences, kMaxLength}));
  }
  launch.workspace = gpu::allocate(launch.workspace_bytes);

  const KvPool pool(context, gpu::device(), std::vector(kLayers, kv_layer(attention)), /*page_size*/ 16,
                    /*budget_bytes*/ 1 << 30);
  kernelgen_kv_cache_options limits{};
  limits.max_sequences = kMaxSequences;
  limits.max_length = kMaxLength;
  limits.max_step_tokens = kMaxTokens;
  const KvCache cache(pool, limits);

  const Rows zeros(kMaxTokens, 1, kHeadDim), values(kMaxTokens, 1, kHeadDim), out(kMaxTokens, 1, kHeadDim);
  const auto run_layers = [&](std::int64_t tokens) {
    for (int layer = 0; layer < kLayers; ++layer) {
      const auto cached = [&](const char* name) { return cache.argument(layer, name); };
      append.launch({{"k", zeros.first(tokens)},
                     {"v", values.first(tokens)},
                     cached("slot_mapping"),
                     cached("k_cache"),
                     cached("v_cache")},
                    launch);
      attention.launch({{"q", zeros.first(tokens)},
                        cached("cu_seqlens_q"),
                        cached("k_cache"),
                        cached("v_cache"),
                        cached("block_table"),
                        cached("seq_lens"),
                        {"out", out.first(tokens)}},
                       launch);
    }
  };

  // An empty step gives the cache's tensors the graph's sizes: two tokens of two sequences.
  const KvStepOptions decode_step{gpu::stream(), /*padded_tokens*/ 2, /*padded_sequences*/ 2};
  cache.begin({}, decode_step);
  const auto replay_decode = gpu::capture([&] { run_layers(2); });
  cache.abandon();

  // Prefill 23 tokens.
  const std::int64_t parent = cache.add();
  cache.begin({{parent, 23}}, {gpu::stream()});
  values.fill(std::vector<float>(23, 2));
  run_layers(23);
  cache.commit();

  // The branches share the prompt's full page, and one of them copies the page that is partly filled.
  const std::int64_t child = cache.fork(parent);
  const auto decode = [&](int steps, float parent_value, float child_value) {
    values.fill({parent_value, child_value});
    for (int step = 0; step < steps; ++step) {
      cache.begin({{parent, 1}, {child, 1}}, decode_step);
      replay_decode();
      cache.commit();
    }
    std::printf("%d tokens: %g %g\n", static_cast<int>(cache.length(child)), out.value_of(0), out.value_of(1));
  };
  decode(1, 2, 2);  // 24 tokens: 2 2
  decode(8, 0, 6);  // 32 tokens: 1.5 3

  const kernelgen_kv_usage usage = pool.usage();
  std::printf("%d pages, %d shared\n", static_cast<int>(usage.used_pages), static_cast<int>(usage.shared_pages));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
