#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <memory>

#include "specs/expression/expression.h"

namespace llvm {
class Value;
}

namespace kernelgen::expression {

// A node whose operands are IR values.
struct Term {
  Operation operation;
  Type type;
  std::array<llvm::Value*, 3> operands{};
  std::uint32_t immediate = 0;

  auto operator<=>(const Term&) const = default;
};

// One function of LLVM IR under construction. LLVM simplifies each instruction as it is added, and equal terms are one
// value. No instruction has undefined behaviour or gives poison, so all that LLVM concludes holds for every input.
class Ir {
 public:
  Ir();
  ~Ir();

  llvm::Value* make(Term term);
  llvm::Value* constant(Type type, std::uint32_t bits) { return make({Operation::kConstant, type, {}, bits}); }

  // What a value computes. It is never kGreater, kGreaterEqual or kNotEqual.
  const Term& term_of(const llvm::Value* value) const;

  // An order that depends only on what the values compute, with constants last.
  bool precedes(const llvm::Value* a, const llvm::Value* b) const;

 private:
  class Function;
  std::unique_ptr<Function> function_;
};

}  // namespace kernelgen::expression
