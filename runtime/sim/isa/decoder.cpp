#include "runtime/sim/isa/decoder.h"

#include <algorithm>

#include "runtime/sim/program/symbols.h"
#include "runtime/sim/ptx/lexer.h"
#include "support/format.h"

namespace kernelgen::sim {
namespace {

Opcodes arithmetic_opcodes(const Type* type) {
  if (type == nullptr || !type->is_float()) return integer_opcodes();
  return type->element_bits() == 16 ? half_opcodes() : float_opcodes();
}

const Opcode& find_opcode(const Decoder& decoder) {
  for (const Opcodes family :
       {arithmetic_opcodes(decoder.peek_type()), move_opcodes(), bit_opcodes(), memory_opcodes(), comparison_opcodes(),
        conversion_opcodes(), atomic_opcodes(), async_copy_opcodes(), matrix_opcodes(), collective_opcodes(),
        control_opcodes(), mbarrier_opcodes(), warpgroup_opcodes(), cluster_opcodes()}) {
    const auto found = std::ranges::find(family, decoder.name(), &Opcode::name);
    if (found != family.end()) return *found;
  }
  decoder.reject("unknown instruction");
}

}  // namespace

Instruction decode(const Statement& statement, Symbols& symbols, const Target& target) {
  Decoder decoder(statement, symbols, target);
  find_opcode(decoder).decode(decoder);
  return decoder.finish();
}

Decoder::Decoder(const Statement& statement, Symbols& symbols, const Target& target)
    : statement_(statement), symbols_(symbols), target_(target) {
  std::string_view rest = statement.opcode;
  for (std::size_t dot = rest.rfind('.'); dot != std::string_view::npos; dot = rest.rfind('.')) {
    modifiers_.insert(modifiers_.begin(), rest.substr(dot + 1));
    rest = rest.substr(0, dot);
  }
  name_ = rest;
  for (const OperandSyntax& operand : statement.operands) pending_.insert(pending_.begin(), &operand);
  if (statement.guard) instruction_.guard = resolve_condition(*statement.guard);
}

bool Decoder::accept(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::string_view Decoder::accept_any(Names modifiers) {
  for (const std::string_view modifier : modifiers) {
    if (accept(modifier)) return modifier;
  }
  return {};
}

std::string_view Decoder::choose(Names modifiers) {
  const std::string_view chosen = accept_any(modifiers);
  if (chosen.empty()) reject("expected the modifier ." + joined(modifiers, " or ."));
  return chosen;
}

const Type* Decoder::peek_type() const {
  for (const std::string_view modifier : modifiers_) {
    if (const Type* found = find_type(modifier)) return found;
  }
  return nullptr;
}

const Type& Decoder::type() {
  const Type* found = peek_type();
  if (found == nullptr) reject("a type is missing or unknown");
  accept(found->name);
  return *found;
}

const Type& Decoder::type(Names allowed) {
  const Type& found = type();
  if (std::ranges::find(allowed, found.name) == allowed.end()) {
    reject(formatted("expected the type .{}, but found .{}", joined(allowed, " or ."), found.name));
  }
  return found;
}

Space Decoder::space() {
  if (accept("global")) return Space::kGlobal;
  if (accept("shared") || accept("shared::cta")) return Space::kShared;
  // A cluster is one block.
  if (target_.capability >= 90 && accept("shared::cluster")) return Space::kShared;
  if (accept("param") || accept("param::entry")) return Space::kParam;
  if (accept("local")) return Space::kLocal;
  return accept("const") ? Space::kConst : Space::kGeneric;
}

std::optional<Rounding> Decoder::rounding() {
  if (accept("rn")) return Rounding::kNearestEven;
  if (accept("rz")) return Rounding::kTowardZero;
  if (accept("rm")) return Rounding::kDown;
  if (accept("rp")) return Rounding::kUp;
  return std::nullopt;
}

void Decoder::needs(int capability) const {
  if (target_.capability < capability) reject(formatted("needs sm_{}, but the target is {}", capability, target_.name));
}

void Decoder::needs_exactly(std::string_view target) const {
  if (target_.name != target) reject(formatted("needs {}, but the target is {}", target, target_.name));
}

void Decoder::reject(const std::string& reason) const {
  reject_ptx(statement_.line, statement_.opcode + ": " + reason);
}

void Decoder::emit(Action action, Flow flow) {
  instruction_.action = action;
  instruction_.flow = flow;
}

Instruction Decoder::finish() {
  if (!modifiers_.empty()) reject(formatted("unknown modifier .{}", modifiers_.front()));
  if (!pending_.empty()) reject("too many operands");
  return std::move(instruction_);
}

}  // namespace kernelgen::sim
