#include "runtime/sim/program/symbols.h"

#include <algorithm>

namespace kernelgen::sim {
namespace {

U64 append(const Variable& variable, U64& used_bytes) {
  const U64 offset = round_up(used_bytes, variable.alignment);
  used_bytes = offset + variable.bytes;
  return offset;
}

U64 place(const Variable& variable, Program& program) {
  if (variable.space == Space::kShared) return kSharedBase + append(variable, program.static_shared_bytes);
  if (variable.space == Space::kLocal) return append(variable, program.local_bytes);
  program.parameters.push_back({append(variable, program.parameter_bytes), variable.bytes, variable.alignment});
  return program.parameters.back().offset;
}

bool mentions(const KernelSyntax& kernel, std::string_view name) {
  return std::ranges::any_of(kernel.statements, [&](const Statement& statement) {
    return std::ranges::find(statement.operands, name, &OperandSyntax::name) != statement.operands.end();
  });
}

}  // namespace

Symbols::Symbols(const ModuleSyntax& module, const KernelSyntax& kernel, Program& program) : kernel_(kernel) {
  for (const Type* type : kernel.registers) add({}, type->bits == 64);
  carry_flag_ = add({}, false);
  for (const Variable& variable : kernel.variables) {
    kernel_variables_.push_back({variable.space, place(variable, program)});
  }
  place_module_variables(module, program);
}

void Symbols::place_module_variables(const ModuleSyntax& module, Program& program) {
  for (const ModuleVariable& variable : program.variables) {
    const Space space = variable.writable ? Space::kGlobal : Space::kConst;
    module_variables_[variable.name] = {space, device_address(variable.bytes.data())};
  }
  std::vector<const Variable*> dynamic;
  for (const Variable& variable : module.variables) {
    if (variable.space != Space::kShared || !mentions(kernel_, variable.name)) continue;
    if (variable.bytes == 0) {
      dynamic.push_back(&variable);
    } else {
      module_variables_[variable.name] = {Space::kShared, place(variable, program)};
    }
  }
  // All dynamic arrays start at the same address, after the static ones, so the strictest alignment goes first.
  for (const Variable* variable : dynamic) place(*variable, program);
  for (const Variable* variable : dynamic) {
    module_variables_[variable->name] = {Space::kShared, place(*variable, program)};
  }
}

std::optional<Symbols::Address> Symbols::find_variable(int scope, std::string_view name) const {
  const Symbol* symbol = kernel_.find(scope, name);
  if (symbol != nullptr && symbol->kind == Symbol::Kind::kVariable) return kernel_variables_[symbol->index];
  const auto found = module_variables_.find(name);
  if (symbol != nullptr || found == module_variables_.end()) return std::nullopt;
  return found->second;
}

Operand Symbols::constant(U64 bits, bool wide) {
  const auto [entry, is_new] = constants_.try_emplace({bits, wide});
  if (is_new) entry->second = add({.constant = bits}, wide);
  return entry->second;
}

Operand Symbols::special(const SpecialRegister& special) {
  const auto [entry, is_new] = specials_.try_emplace(&special);
  if (is_new) entry->second = add({.special = &special}, false);
  return entry->second;
}

Operand Symbols::add(Value value, bool wide) {
  value.place = {.row = static_cast<U32>(values_.size()), .wide = wide};
  values_.push_back(value);
  return value.place;
}

}  // namespace kernelgen::sim
