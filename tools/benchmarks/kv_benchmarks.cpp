// The host's time for the sequence cache's decode steps and prefix look-ups, through the C ABI and the stub driver.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdlib>
#include <kernelgen/kv.hpp>
#include <numeric>

namespace kernelgen::benchmarks {
namespace {

constexpr std::int64_t kPageSize = 16;
constexpr std::int64_t kChunkTokens = 1000;
constexpr std::int64_t kStepsBetweenRewinds = 64;

// Full and window layers alternate.
KvPool pool_of(std::int64_t budget_bytes) {
  ::setenv("KERNELGEN_DRIVER", KERNELGEN_STUB_DRIVER, 1);
  const Context context;
  const Operator full = context.load_json(R"({"op": "attention", "num_heads": 1, "head_dim": 64, "page_size": 16})");
  const Operator window = context.load_json(
      R"({"op": "attention", "num_heads": 1, "head_dim": 64, "page_size": 16, "sliding_window": 512})");
  return {context,
          cuda_device(),
          {kv_layer(full), kv_layer(window), kv_layer(full), kv_layer(window)},
          kPageSize,
          budget_bytes};
}

KvCache cache_for(std::int64_t sequences, const KvPool& pool = pool_of(std::int64_t{64} << 30)) {
  return {pool,
          {.max_sequences = sequences,
           .max_length = 1 << 17,
           .max_step_tokens = 8192,
           .rewind_margin = kStepsBetweenRewinds}};
}

std::int64_t prefill(const KvCache& cache, std::int64_t sequence, std::int64_t length) {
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
  while (std::ssize(batch) < state.range(0))
    batch.push_back({prefill(cache, cache.add(), state.range(1) + std::ssize(batch)), 1});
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

std::vector<std::int32_t> prompt_number(std::int64_t number, std::int64_t length) {
  std::vector<std::int32_t> ids(length);
  std::iota(ids.begin(), ids.end(), static_cast<std::int32_t>(number));
  return ids;
}

// Adds a sequence that hits, and removes it. If all prompts take turns, a large tree is read from DRAM.
void look_up(benchmark::State& state, bool in_turn) {
  const std::int64_t length = state.range(1);
  const KvPool pool = pool_of(std::int64_t{64} << 30);
  const KvCache cache = cache_for(1, pool);
  std::vector<std::vector<std::int32_t>> prompts;
  while (pool.usage(0).evictable_pages < state.range(0)) {
    prompts.push_back(prompt_number(std::ssize(prompts), length));
    cache.remove(prefill(cache, cache.add(prompts.back()), length));
  }
  if (!in_turn) prompts.resize(1);
  std::size_t turn = 0;
  for ([[maybe_unused]] const auto iteration : state) cache.remove(cache.add(prompts[turn++ % prompts.size()]));
  state.counters["hit_tokens"] = static_cast<double>(pool.usage().hit_tokens) / static_cast<double>(turn);
}

// As a server that has run for a while: every new page evicts one, and every full page is cached.
void decode_step_evicting(benchmark::State& state) {
  constexpr std::int64_t kLength = 2048;
  const KvPool pool = pool_of(std::int64_t{2} << 30);
  const KvCache cache = cache_for(state.range(0), pool);
  std::int64_t prompts = 0;
  const auto start = [&](std::int64_t length) {
    return prefill(cache, cache.add(prompt_number(prompts++, kLength)), length);
  };
  while (pool.usage().free_pages > 0) cache.remove(start(kLength));
  std::vector<kernelgen_kv_extension> batch;
  for ([[maybe_unused]] const auto iteration : state) {
    if (batch.empty() || cache.length(batch.back().sequence) == kLength) {
      state.PauseTiming();
      cache.clear();
      for (batch.clear(); std::ssize(batch) < state.range(0);)
        batch.push_back({start(kChunkTokens + std::ssize(batch)), 1});
      state.ResumeTiming();
    }
    cache.begin(batch);
    cache.commit();
  }
}

BENCHMARK_CAPTURE(look_up, one_prompt, false)->ArgsProduct({{1000, 100'000}, {1000, 8000}});
BENCHMARK_CAPTURE(look_up, all_prompts, true)->ArgsProduct({{1000, 100'000}, {1000, 8000}});
BENCHMARK(decode_step_evicting)->Arg(16)->Arg(256);
BENCHMARK_CAPTURE(decode_step, same_order, false)->ArgsProduct({{1, 16, 256}, {1000, 100'000}});
BENCHMARK_CAPTURE(decode_step, reordered, true)->ArgsProduct({{16, 256}, {1000, 100'000}});

}  // namespace
}  // namespace kernelgen::benchmarks
