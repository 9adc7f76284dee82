// How the decoder resolves an instruction's operands.

#include "runtime/sim/isa/decoder.h"
#include "runtime/sim/machine/access.h"
#include "runtime/sim/program/symbols.h"
#include "support/format.h"

namespace kernelgen::sim {

using Form = OperandSyntax::Form;

const OperandSyntax& Decoder::take_operand() {
  if (pending_.empty()) reject("too few operands");
  const OperandSyntax& next = *pending_.back();
  pending_.pop_back();
  return next;
}

int Decoder::open_group() {
  if (pending_.empty() || pending_.back()->elements.empty() || pending_.back()->form == Form::kAddress) return 1;
  const std::vector<OperandSyntax>& elements = take_operand().elements;
  for (std::size_t index = elements.size(); index > 0; --index) pending_.push_back(&elements[index - 1]);
  return static_cast<int>(elements.size());
}

void Decoder::open_group(int elements) {
  const int found = open_group();
  if (found != elements) reject(formatted("expected an operand of {} elements, but found {}", elements, found));
}

int Decoder::register_bits() const {
  const Symbol* symbol = pending_.empty() ? nullptr : symbols_.kernel().find(statement_.scope, pending_.back()->name);
  if (symbol == nullptr || symbol->kind != Symbol::Kind::kRegister) return 0;
  return symbols_.kernel().registers[symbol->index]->bits;
}

std::optional<Operand> Decoder::find_register(std::string_view name, int bits, Fit fit) const {
  const Symbol* symbol = symbols_.kernel().find(statement_.scope, name);
  if (symbol == nullptr || symbol->kind != Symbol::Kind::kRegister) return std::nullopt;
  const int declared = symbols_.kernel().registers[symbol->index]->bits;
  if (declared < bits || (declared > bits && fit == Fit::kExact)) {
    reject(formatted("{} has {} bits, but the operand needs {}", name, declared, bits));
  }
  return symbols_.declared_register(symbol->index);
}

void Decoder::destination(int bits, Fit fit) {
  const OperandSyntax& syntax = take_operand();
  std::optional<Operand> operand =
      syntax.name == "_" ? symbols_.unused_register(bits == 64) : find_register(syntax.name, bits, fit);
  if (!operand || syntax.form != Form::kName || syntax.negated) {
    reject(formatted("the destination \"{}\" is not a declared register", syntax.name));
  }
  operand->written = 1;
  instruction_.operands.push_back(*operand);
}

Operand Decoder::resolve_source(const OperandSyntax& syntax, int bits, Fit fit) {
  if (syntax.is_literal()) return symbols_.constant(syntax.bits_as(bits), bits == 64);
  if (syntax.form != Form::kName) reject("expected a register or a literal");
  if (const auto variable = symbols_.find_variable(statement_.scope, syntax.name)) {
    return symbols_.constant(variable->value + syntax.value, bits == 64);
  }
  if (syntax.value != 0) reject("only an address can have an offset");
  if (const auto found = find_register(syntax.name, bits, fit)) return *found;
  const SpecialRegister* special = find_special_register(syntax.name);
  if (special == nullptr || bits == 64) reject(formatted("unknown operand \"{}\"", syntax.name));
  return symbols_.special(*special);
}

Operand Decoder::resolve_condition(const OperandSyntax& syntax) {
  Operand operand = resolve_source(syntax, 1, Fit::kExact);
  operand.negated = syntax.negated;
  return operand;
}

void Decoder::source(int bits, Fit fit) {
  const OperandSyntax& syntax = take_operand();
  if (syntax.negated) reject(formatted("{} cannot be negated here", syntax.name));
  instruction_.operands.push_back(resolve_source(syntax, bits, fit));
}

void Decoder::condition() { instruction_.operands.push_back(resolve_condition(take_operand())); }

U64 Decoder::literal() {
  const OperandSyntax& syntax = take_operand();
  if (syntax.form != Form::kInteger) reject("expected an integer literal");
  return syntax.value;
}

U64 Decoder::address(Space space, int coordinates) {
  const OperandSyntax& syntax = take_operand();
  if (syntax.form != Form::kAddress) reject("expected an address in brackets");
  if (std::ssize(syntax.elements) != coordinates) {
    reject(formatted("expected {} coordinates, but found {}", coordinates, syntax.elements.size()));
  }
  const U64 offset = add_base(syntax, space);
  for (const OperandSyntax& coordinate : syntax.elements)
    instruction_.operands.push_back(resolve_source(coordinate, 32, Fit::kExact));
  return offset;
}

U64 Decoder::add_base(const OperandSyntax& syntax, Space space) {
  if (const auto base = find_register(syntax.name, window_base(space) == 0 ? 64 : 32, Fit::kOrWider)) {
    instruction_.operands.push_back(*base);
    return syntax.value;
  }
  constant(0);
  if (syntax.name.empty()) return syntax.value;
  const auto variable = symbols_.find_variable(statement_.scope, syntax.name);
  if (!variable) reject(formatted("unknown operand \"{}\"", syntax.name));
  if (space == Space::kGeneric) return window_base(variable->space) + variable->value + syntax.value;
  if (space != variable->space) reject(formatted("{} is in another state space", syntax.name));
  return variable->value + syntax.value;
}

void Decoder::read_destinations() {
  for (Operand operand : std::vector(instruction_.operands)) {
    if (!operand.written) continue;
    operand.written = 0;
    instruction_.operands.push_back(operand);
  }
}

void Decoder::constant(U64 bits) { instruction_.operands.push_back(symbols_.constant(bits, false)); }

void Decoder::carry_flag(bool written) {
  instruction_.operands.push_back(symbols_.carry_flag());
  instruction_.operands.back().written = written;
}

U32 Decoder::resolve_label(std::string_view label) const {
  const Symbol* symbol = symbols_.kernel().find(statement_.scope, label);
  if (symbol == nullptr || symbol->kind != Symbol::Kind::kLabel) reject(formatted("unknown label \"{}\"", label));
  return symbol->index;
}

void Decoder::branch_target() { instruction_.targets.push_back(resolve_label(take_operand().name)); }

void Decoder::branch_table() {
  const Symbol* table = symbols_.kernel().find(statement_.scope, take_operand().name);
  if (table == nullptr || table->kind != Symbol::Kind::kBranchTargets) reject("expected a .branchtargets list");
  for (const std::string_view label : symbols_.kernel().branch_targets[table->index]) {
    instruction_.targets.push_back(resolve_label(label));
  }
}

}  // namespace kernelgen::sim
