// The program that launch-cost profiles. It launches two new shapes, then the last again, then both by turns.

#include <exception>
#include <iostream>

#include "tools/benchmarks/dsa_step.h"
#include "tools/benchmarks/stub_call.h"

using kernelgen::benchmarks::DsaStep;
using kernelgen::benchmarks::StubCall;
using kernelgen::detail::check;

// Callgrind counts only within one of these functions.
extern "C" [[gnu::noinline]] void measured_launch(const StubCall& call) { check(call.launch()); }
extern "C" [[gnu::noinline]] void measured_step(const DsaStep& step) { step.launch_layers(); }

namespace {

void probe_attention(std::string_view batch) {
  constexpr int kShapesToFillTheCache = 2000;
  StubCall call(batch);
  for (int shape = 0; shape < kShapesToFillTheCache; ++shape) {
    check(call.launch());
    call.change_shape();
  }
  measured_launch(call);
  call.change_shape();
  measured_launch(call);
  measured_launch(call);
  call.change_shape(-1);
  check(call.launch());
  call.change_shape();
  measured_launch(call);
}

void probe_dsa() {
  DsaStep step(kernelgen::benchmarks::stub_context(), KERNELGEN_MODELS);
  for (const std::int64_t sequences : {DsaStep::kMostSequences / 2, DsaStep::kMostSequences, DsaStep::kMostSequences}) {
    step.begin(sequences);
    measured_step(step);
    step.commit();
  }
}

}  // namespace

int main(int count, char** arguments) try {
  const std::string_view batch = count == 2 ? arguments[1] : "";
  batch == "dsa" ? probe_dsa() : probe_attention(batch);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "launch_probe: " << error.what() << '\n';
  return 1;
}
