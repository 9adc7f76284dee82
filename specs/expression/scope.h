#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "specs/expression/expression.h"

namespace kernelgen::expression {

// The names that an expression may use.
struct Scope {
  std::span<const Input> inputs;
  bool has_score;

  // Of a name that stands alone: a variable, `true` or `false`.
  std::optional<Node> find_value(std::string_view name) const;
  const Input* find_input(std::string_view name) const;
  // The message for a name that was not found as what it is used for, such as "function".
  std::string misuse_of(std::string_view name, std::string_view used_as) const;
};

std::optional<Operation> find_function(std::string_view name);

// A variable or function of format 1. An input may shadow any other name.
bool is_reserved(std::string_view name);

}  // namespace kernelgen::expression
