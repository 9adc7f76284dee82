// Gives libFuzzer the target that KERNELGEN_FUZZ_TARGET names.

#include <cstdint>

#include "support/environment.h"
#include "support/files.h"
#include "tests/fuzz/fuzz_target.h"

namespace {

const kernelgen::fuzz::FuzzTarget& target() {
  static const kernelgen::fuzz::FuzzTarget chosen = kernelgen::fuzz::KERNELGEN_FUZZ_TARGET();
  return chosen;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const auto corpus = kernelgen::environment_value("KERNELGEN_FUZZ_CORPUS");
  for (std::size_t i = 0; corpus && i < target().seeds.size(); ++i) {
    kernelgen::write_file_atomically(kernelgen::formatted("{}/seed-{}", *corpus, i), target().seeds[i]);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  target().check({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
