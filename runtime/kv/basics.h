#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/driver/driver.h"
#include "support/error.h"
#include "support/in_range.h"

namespace kernelgen::kv {

using Page = std::int32_t;
inline constexpr Page kNoPage = -1;

constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t unit) { return (value + unit - 1) / unit; }
constexpr std::int64_t round_up(std::int64_t value, std::int64_t unit) { return ceil_div(value, unit) * unit; }

// Unlike a spent budget, this may pass once something else has freed memory.
class DeviceFull : public Error {
 public:
  explicit DeviceFull(const std::string& message) : Error(ErrorKind::kOutOfMemory, message) {}
};

// Like Driver::check, but a lack of memory gets its own kind of error.
inline void check_allocation(const Driver& driver, CUresult result, std::string_view action) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw DeviceFull(formatted("the device ran out of memory {}", action));
  driver.check(result, action);
}

}  // namespace kernelgen::kv
