#pragma once

#include "runtime/sim/ptx/lexer.h"
#include "runtime/sim/ptx/syntax.h"

// The parts of PTX's grammar that read the same inside a kernel and outside it.
namespace kernelgen::sim {

OperandSyntax parse_operand(Lexer& lexer);
const Type& parse_type(Lexer& lexer);
// What follows the state space: `.align 4 .b8 table[2] = {1, 2}`.
Variable parse_variable(Lexer& lexer, Space space);

}  // namespace kernelgen::sim
