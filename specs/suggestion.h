#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace kernelgen {

// The known name that `given` is probably a slip for.
std::optional<std::string_view> closest_name(std::string_view given, std::span<const std::string_view> known);

std::string lower_case(std::string_view text);

}  // namespace kernelgen
