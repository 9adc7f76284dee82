#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "specs/expression/expression.h"
#include "specs/expression/source.h"

// An expression as it was written, less its spacing and brackets. Names and types are not checked yet.
namespace kernelgen::expression {

inline constexpr std::size_t kMostCharacters = 4096;
inline constexpr int kMostNesting = 64;

// From the loosest binding to the tightest.
enum class Precedence : std::uint8_t { kSelect, kOr, kAnd, kEquality, kOrder, kSum, kProduct, kUnary };

constexpr Precedence tighter_than(Precedence precedence) {
  return static_cast<Precedence>(static_cast<int>(precedence) + 1);
}

// C takes 0 <= a < 5 to mean (0 <= a) < 5, which nobody who writes it does.
constexpr bool may_chain(Precedence precedence) {
  return precedence != Precedence::kEquality && precedence != Precedence::kOrder;
}

struct BinaryOperator {
  std::string_view symbol;
  Precedence precedence;
  Operation operation;
};

// Null if there is none.
const BinaryOperator* find_binary_operator(std::string_view symbol);

struct SyntaxNode {
  enum class Form : std::uint8_t { kNumber, kName, kIndex, kCall, kUnary, kBinary, kSelect };

  Form form;
  std::string_view token;     // the number, name or operator, as a place in the source
  std::vector<int> operands;  // positions of earlier nodes
};

// The last node is the root. A flat chain makes a tree thousands of nodes deep, so walk it with a loop.
using Syntax = std::vector<SyntaxNode>;

Syntax parse_syntax(const Source& source);

}  // namespace kernelgen::expression
