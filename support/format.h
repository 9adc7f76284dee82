#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace kernelgen {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments);

// fmt::format, with fmt's implementation compiled once and linked statically.
template <class... Args>
std::string formatted(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  return format_packed(pattern, fmt::make_format_args(arguments...));
}

template <class Range>
std::string joined(const Range& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += formatted("{}{}", before, item);
    before = separator;
  }
  return text;
}

}  // namespace kernelgen
