// The program that launch-cost profiles. With the launch cache full, it launches two new shapes, then the last again.

#include <exception>
#include <iostream>

#include "tools/benchmarks/stub_call.h"

using kernelgen::benchmarks::StubCall;
using kernelgen::detail::check;

// Callgrind counts only within this function.
extern "C" [[gnu::noinline]] void measured_launch(const StubCall& call) { check(call.launch()); }

int main(int count, char** arguments) try {
  constexpr int kShapesToFillTheCache = 2000;
  StubCall call(count == 2 ? arguments[1] : "");
  for (int shape = 0; shape < kShapesToFillTheCache; ++shape) {
    check(call.launch());
    call.change_shape();
  }
  measured_launch(call);
  call.change_shape();
  measured_launch(call);
  measured_launch(call);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "launch_probe: " << error.what() << '\n';
  return 1;
}
