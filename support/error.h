#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "support/format.h"

namespace kernelgen {

enum class ErrorKind : std::uint8_t {
  kBadInput,     // the caller's spec, tensors, files or options are wrong
  kUnavailable,  // NVRTC, the driver or a GPU is missing
  kNotCached,    // a kernel is missing and compiling is switched off
  kCompile,      // NVRTC refused generated source
  kDevice,       // the driver or the simulator reported a fault
  kIo,
  kOutOfMemory,  // a KV pool's budget or its device is full
  kInternal,
};

// Every failure in the library. The message is for the user, and names the cause.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

template <class... Args>
[[noreturn, gnu::cold]] void fail(ErrorKind kind, fmt::format_string<const Args&...> pattern,
                                  const Args&... arguments) {
  throw Error(kind, format_packed(pattern, fmt::make_format_args(arguments...)));
}

template <class... Args>
[[noreturn, gnu::cold]] void refuse(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  throw Error(ErrorKind::kBadInput, format_packed(pattern, fmt::make_format_args(arguments...)));
}

}  // namespace kernelgen
