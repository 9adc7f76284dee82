#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kernelgen {

// A header built into the library; both views last as long as the process.
struct EmbeddedHeader {
  std::string_view path;  // as written in #include
  std::string_view text;
};

// All that the compiler needs to build one kernel.
struct KernelSource {
  std::string name;  // of its extern "C" entry point
  std::string text;
  std::vector<EmbeddedHeader> headers;  // those that `text` includes, directly or not
};

}  // namespace kernelgen
