#pragma once

#include <map>

#include "runtime/sim/program/program.h"
#include "runtime/sim/ptx/syntax.h"

namespace kernelgen::sim {

// Gives a kernel's variables their addresses, and numbers the values that its operands name.
class Symbols {
 public:
  // Fills in the program's parameters and memory sizes.
  Symbols(const ModuleSyntax& module, const KernelSyntax& kernel, Program& program);

  struct Address {
    Space space;
    U64 value;  // in its own space
  };

  const KernelSyntax& kernel() const { return kernel_; }
  const std::vector<Value>& values() const { return values_; }

  std::optional<Address> find_variable(int scope, std::string_view name) const;
  Operand declared_register(U32 index) const { return values_[index].place; }
  Operand constant(U64 bits, bool wide);
  Operand special(const SpecialRegister& special);
  Operand unused_register(bool wide) { return add({}, wide); }
  Operand carry_flag() const { return carry_flag_; }

 private:
  Operand add(Value value, bool wide);
  void place_module_variables(const ModuleSyntax& module, Program& program);

  const KernelSyntax& kernel_;
  std::vector<Value> values_;
  Operand carry_flag_;
  std::vector<Address> kernel_variables_;
  std::map<std::string_view, Address> module_variables_;
  std::map<std::pair<U64, bool>, Operand> constants_;
  std::map<const SpecialRegister*, Operand> specials_;
};

}  // namespace kernelgen::sim
