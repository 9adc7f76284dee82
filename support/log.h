#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace kernelgen {

enum class LogLevel : std::uint8_t {
  kProgress,  // normal work that takes a while, such as a compile
  kNotice,    // something is amiss, and work goes on
};

// The library never prints; it hands its messages to the owner's callback, from any thread.
struct Log {
  std::function<void(LogLevel, const std::string&)> callback;

  void progress(const std::string& message) const {
    if (callback) callback(LogLevel::kProgress, message);
  }
  void notice(const std::string& message) const {
    if (callback) callback(LogLevel::kNotice, message);
  }
};

}  // namespace kernelgen
