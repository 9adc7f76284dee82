// The time and memory that launches take on the host, through the C ABI and the stub driver.

#include <benchmark/benchmark.h>
#include <unistd.h>

#include <fstream>

#include "tools/benchmarks/dsa_step.h"
#include "tools/benchmarks/stub_call.h"

namespace kernelgen::benchmarks {
namespace {

double resident_kibibytes() {
  std::int64_t mapped_pages = 0;
  std::int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return static_cast<double>(resident_pages * ::sysconf(_SC_PAGESIZE)) / 1024;
}

void launch_new_shape(StubCall& call) {
  call.change_shape();
  detail::check(call.launch());
}

void repeat(benchmark::State& state, const char* batch) {
  const StubCall call(batch);
  detail::check(call.launch());
  for ([[maybe_unused]] const auto iteration : state) detail::check(call.launch());
}

void new_shape(benchmark::State& state, const char* batch) {
  StubCall call(batch);
  for ([[maybe_unused]] const auto iteration : state) launch_new_shape(call);
}

void memory_over_new_shapes(benchmark::State& state) {
  constexpr int kShapesToSettle = 10'000;
  StubCall call("mixed");
  for (int shape = 0; shape < kShapesToSettle; ++shape) launch_new_shape(call);
  const double before = resident_kibibytes();
  for ([[maybe_unused]] const auto iteration : state) launch_new_shape(call);
  state.counters["growth_kib"] = resident_kibibytes() - before;
  state.counters["resident_kib"] = before;
}

void dsa_layers(benchmark::State& state) {
  DsaStep step(stub_context(), KERNELGEN_MODELS);
  step.begin(DsaStep::kMostSequences);
  for ([[maybe_unused]] const auto iteration : state) step.launch_layers();
}

BENCHMARK_CAPTURE(repeat, prefill, "prefill");
BENCHMARK_CAPTURE(repeat, decode, "decode");
BENCHMARK_CAPTURE(repeat, mixed, "mixed");
BENCHMARK_CAPTURE(new_shape, prefill, "prefill");
BENCHMARK_CAPTURE(new_shape, decode, "decode");
BENCHMARK_CAPTURE(new_shape, mixed, "mixed");
BENCHMARK(memory_over_new_shapes)->Iterations(1'000'000);
BENCHMARK(dsa_layers);

}  // namespace
}  // namespace kernelgen::benchmarks
