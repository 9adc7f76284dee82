#pragma once

#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/sim/program/instruction.h"
#include "runtime/sim/ptx/type.h"
#include "support/target.h"

namespace kernelgen::sim {

class Symbols;
struct OperandSyntax;
struct Statement;

Instruction decode(const Statement& statement, Symbols& symbols, const Target& target);

// Turns one statement into an instruction. An opcode's function takes the modifiers that it knows, in any order, and
// the operands in order. Whatever it leaves is an error.
class Decoder {
 public:
  using Names = std::initializer_list<std::string_view>;
  enum class Fit : U8 { kExact, kOrWider };

  Decoder(const Statement& statement, Symbols& symbols, const Target& target);

  std::string_view name() const { return name_; }
  bool accept(std::string_view modifier);
  void expect(std::string_view modifier) { choose({modifier}); }
  // The first of these that is there; empty if none is.
  std::string_view accept_any(Names modifiers);
  std::string_view choose(Names modifiers);
  // Takes the next modifier that names a type.
  const Type& type();
  const Type& type(Names allowed);
  const Type* peek_type() const;
  Space space();
  // .rn, .rz, .rm or .rp
  std::optional<Rounding> rounding();
  int capability() const { return target_.capability; }
  void needs(int capability) const;
  void needs_exactly(std::string_view target) const;
  [[noreturn]] void reject(const std::string& reason) const;

  std::size_t operands_left() const { return pending_.size(); }
  // Replaces the next operand, {a, b} or a|b, by its elements. Returns how many there are: 1 for any other operand.
  int open_group();
  void open_group(int elements);
  // The width of the next operand's register; 0 if it is none.
  int register_bits() const;
  void destination(int bits, Fit fit = Fit::kExact);
  void source(int bits, Fit fit = Fit::kExact);
  void condition();  // p or !p
  U64 literal();
  // Adds the base as an operand and returns the offset. The coordinates of [map, {x, y}] follow as operands.
  U64 address(Space space, int coordinates = 0);
  // For an instruction that updates its destinations: adds them again, as sources.
  void read_destinations();
  // For an optional operand that is absent.
  void constant(U64 bits);
  void carry_flag(bool written);
  void branch_target();
  void branch_table();

  void set_role(Role role) { instruction_.role = role; }
  void set_uniform(bool uniform) { instruction_.uniform = uniform; }
  void emit(Action action, Flow flow = Flow::kNext);
  Instruction finish();

 private:
  const OperandSyntax& take_operand();
  std::optional<Operand> find_register(std::string_view name, int bits, Fit fit) const;
  Operand resolve_source(const OperandSyntax& syntax, int bits, Fit fit);
  Operand resolve_condition(const OperandSyntax& syntax);
  U64 add_base(const OperandSyntax& syntax, Space space);
  U32 resolve_label(std::string_view label) const;

  const Statement& statement_;
  Symbols& symbols_;
  const Target& target_;
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  std::vector<const OperandSyntax*> pending_;  // the next one is last
  Instruction instruction_;
};

struct Opcode {
  std::string_view name;
  void (*decode)(Decoder& decoder);
};
using Opcodes = std::span<const Opcode>;

// These three share names such as `add`, so the type picks among them.
Opcodes integer_opcodes();
Opcodes float_opcodes();
Opcodes half_opcodes();

Opcodes bit_opcodes();
Opcodes comparison_opcodes();
Opcodes conversion_opcodes();
Opcodes move_opcodes();
Opcodes memory_opcodes();
Opcodes atomic_opcodes();
Opcodes async_copy_opcodes();
Opcodes matrix_opcodes();
Opcodes collective_opcodes();
Opcodes cluster_opcodes();
Opcodes control_opcodes();
Opcodes mbarrier_opcodes();
Opcodes warpgroup_opcodes();

// Forms of cp.async.
void decode_bulk_copy(Decoder& decoder);
void decode_arrive_after_copies(Decoder& decoder);

}  // namespace kernelgen::sim
