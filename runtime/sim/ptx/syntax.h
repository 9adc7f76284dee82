#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/sim/ptx/source_map.h"
#include "runtime/sim/ptx/type.h"

// PTX as it was written. Views point into its text.
namespace kernelgen::sim {

struct OperandSyntax {
  enum class Form : U8 {
    kName,  // `value` is added to a variable's address
    kInteger,
    kSingleBits,
    kDoubleBits,
    kAddress,  // [name + value] or [name + value, {x, y}]; the name may be empty
    kVector,   // {a, b}
    kPair,     // a|b
  };

  Form form = Form::kName;
  bool negated = false;
  std::string_view name;
  U64 value = 0;
  std::vector<OperandSyntax> elements;

  bool is_literal() const { return form == Form::kInteger || form == Form::kSingleBits || form == Form::kDoubleBits; }
  // A literal's bits, where a value of this width is wanted.
  U64 bits_as(int bits) const;
};

struct Statement {
  std::string opcode;  // with its modifiers
  std::optional<OperandSyntax> guard;
  std::vector<OperandSyntax> operands;
  int scope = 0;
  int line = 0;
  int location = SourceMap::kUnknown;
};

struct Variable {
  std::string_view name;
  Space space;
  U64 alignment = 1;
  U64 bytes = 0;  // 0 for dynamic shared memory
  std::string initial_bytes;
};

struct Symbol {
  enum class Kind : U8 { kRegister, kVariable, kLabel, kBranchTargets };
  Kind kind;
  U32 index;  // into the kernel's list of that kind; for a label, the statement
};

struct Scope {
  int parent = -1;
  std::unordered_map<std::string, Symbol> symbols;
};

struct KernelSyntax {
  std::string_view name;
  std::vector<Variable> variables;  // the parameters come first
  std::vector<const Type*> registers;
  std::vector<std::vector<std::string_view>> branch_targets;
  std::vector<Scope> scopes;
  std::vector<Statement> statements;
  std::optional<std::array<U32, 3>> max_threads;
  std::optional<std::array<U32, 3>> required_threads;
  std::optional<U64> max_registers;
  U64 min_blocks = 1;

  const Symbol* find(int scope, std::string_view symbol) const;
};

struct ModuleSyntax {
  std::string_view target;
  std::vector<Variable> variables;
  std::vector<KernelSyntax> kernels;
  SourceMap sources;
};

ModuleSyntax parse_ptx(std::string_view text);

}  // namespace kernelgen::sim
