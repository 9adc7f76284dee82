#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "support/format.h"

namespace kernelgen::sim {

// Ends a simulated driver call, which then returns `code`.
class Fault : public std::runtime_error {
 public:
  Fault(CUresult code, int lane, const std::string& message) : std::runtime_error(message), code_(code), lane_(lane) {}
  CUresult code() const { return code_; }
  // The lane at fault, if a warp was running.
  int lane() const { return lane_; }

 private:
  CUresult code_;
  int lane_;
};

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fault(CUresult code, fmt::format_string<const Args&...> pattern,
                                                  const Args&... arguments) {
  throw Fault(code, 0, format_packed(pattern, fmt::make_format_args(arguments...)));
}

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void lane_fault(int lane, CUresult code,
                                                       fmt::format_string<const Args&...> pattern,
                                                       const Args&... arguments) {
  throw Fault(code, lane, format_packed(pattern, fmt::make_format_args(arguments...)));
}

}  // namespace kernelgen::sim
