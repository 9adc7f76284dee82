// The host's time for a decode step of the sequence cache, through the C ABI and the stub driver.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdlib>
#include <kernelgen/kv.hpp>

namespace kernelgen::benchmarks {
namespace {

constexpr std::int64_t kPageSize = 16;
constexpr std::int64_t kChunkTokens = 1000;
constexpr std::int64_t kStepsBetweenRewinds = 64;

// Full and window layers alternate.
KvCache cache_for(std::int64_t sequences) {
  ::setenv("KERNELGEN_DRIVER", KERNELGEN_STUB_DRIVER, 1);
  const Context context;
  const Operator full = context.load_json(R"({"op": "attention", "num_heads": 1, "head_dim": 64, "page_size": 16})");
  const Operator window = context.load_json(
      R"({"op": "attention", "num_heads": 1, "head_dim": 64, "page_size": 16, "sliding_window": 512})");
  const KvPool pool(context, cuda_device(), {kv_layer(full), kv_layer(window), kv_layer(full), kv_layer(window)},
                    kPageSize, std::int64_t{64} << 30);
  return {pool,
          {.max_sequences = sequences,
           .max_length = 1 << 17,
           .max_step_tokens = 8192,
           .rewind_margin = kStepsBetweenRewinds}};
}

std::int64_t prefill(const KvCache& cache, std::int64_t length) {
  const std::int64_t sequence = cache.add();
  while (cache.length(sequence) < length) {
    cache.begin({{sequence, std::min(kChunkTokens, length - cache.length(sequence))}});
    cache.commit();
  }
  return sequence;
}

// Begins and commits. Now and then the sequences are rewound, so that their lengths stay near the one asked for.
void decode_step(benchmark::State& state, bool reorder) {
  const KvCache cache = cache_for(state.range(0));
  std::vector<kernelgen_kv_extension> batch;
  while (std::ssize(batch) < state.range(0)) batch.push_back({prefill(cache, state.range(1) + std::ssize(batch)), 1});
  std::int64_t steps = 0;
  for ([[maybe_unused]] const auto iteration : state) {
    if (reorder) std::ranges::rotate(batch, batch.begin() + 1);
    cache.begin(batch);
    cache.commit();
    if (++steps % kStepsBetweenRewinds != 0) continue;
    state.PauseTiming();
    for (const auto& [sequence, tokens] : batch) cache.rewind(sequence, cache.length(sequence) - kStepsBetweenRewinds);
    state.ResumeTiming();
  }
}

BENCHMARK_CAPTURE(decode_step, same_order, false)->ArgsProduct({{1, 16, 256}, {1000, 100'000}});
BENCHMARK_CAPTURE(decode_step, reordered, true)->ArgsProduct({{16, 256}, {1000, 100'000}});

}  // namespace
}  // namespace kernelgen::benchmarks
