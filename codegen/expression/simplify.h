#pragma once

#include "specs/expression/expression.h"

namespace kernelgen::expression {

// Lowers an expression to LLVM IR, folds and simplifies it there, and reads the result back. Expressions that differ
// only in brackets, constant arithmetic or the order of commuting operands give equal results. Nodes of the result may
// have several users.
Expression simplified(const Expression& expression);

}  // namespace kernelgen::expression
