#pragma once

#include <optional>
#include <string_view>

namespace kernelgen::expression {

// What to write for an operator or a word that Python, FlexAttention or the rest of C has, and this language lacks.
std::optional<std::string_view> hint_for(std::string_view foreign);

}  // namespace kernelgen::expression
