#pragma once

#include <span>
#include <string>
#include <string_view>

#include "specs/expression/expression.h"

// Bad text is refused with a message that names the field and shows the expression, with a caret under the fault.
namespace kernelgen::expression {

// The result is a bool.
Expression parse_mask(std::string_view text, std::span<const Input> inputs);
// The result is a float.
Expression parse_score(std::string_view text, std::span<const Input> inputs);

// An accepted expression with even spacing and no redundant brackets. It parses to the same tree.
std::string canonical_text(std::string_view text);

}  // namespace kernelgen::expression
