#pragma once

#include <string_view>

#include "specs/expression/expression.h"
#include "specs/expression/source.h"

namespace kernelgen::expression {

// The constant that a number token spells. 2147483648 is an integer only if it is `negated`: it wraps to the least
// integer, which is its own negative.
Node read_number(const Source& source, std::string_view token, bool negated);

}  // namespace kernelgen::expression
