#include "runtime/sim/ptx/declarations.h"

#include <charconv>

#include "support/format.h"

namespace kernelgen::sim {
namespace {

using Form = OperandSyntax::Form;

constexpr U64 kMaxVariableBytes = U64{1} << 30;

template <class T, class... Base>
T take_number(Lexer& lexer, std::size_t prefix, Base... base) {
  const std::string_view digits = lexer.peek().substr(prefix);
  T value{};
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base...);
  if (error != std::errc{} || end != digits.end()) lexer.reject_token("a number");
  lexer.take();
  return value;
}

OperandSyntax parse_unsigned_literal(Lexer& lexer) {
  const std::string_view text = lexer.peek();
  const std::string_view prefix = text.substr(0, 2);
  if (prefix == "0f" || prefix == "0F") return {.form = Form::kSingleBits, .value = take_number<U32>(lexer, 2, 16)};
  if (prefix == "0d" || prefix == "0D") return {.form = Form::kDoubleBits, .value = take_number<U64>(lexer, 2, 16)};
  if (text.find('.') == std::string_view::npos) return {.form = Form::kInteger, .value = lexer.take_integer()};
  return {.form = Form::kDoubleBits, .value = std::bit_cast<U64>(take_number<double>(lexer, 0))};
}

OperandSyntax parse_literal(Lexer& lexer) {
  const bool negative = lexer.accept("-");
  OperandSyntax literal = parse_unsigned_literal(lexer);
  if (!negative) return literal;
  const U64 sign = literal.form == Form::kSingleBits ? kSingle.sign_bit() : kDouble.sign_bit();
  literal.value = literal.form == Form::kInteger ? 0 - literal.value : literal.value ^ sign;
  return literal;
}

U64 parse_offsets(Lexer& lexer) {
  U64 sum = 0;
  while (lexer.accept("+") || lexer.peek() == "-") {
    sum += lexer.accept("-") ? 0 - lexer.take_integer() : lexer.take_integer();
  }
  return sum;
}

OperandSyntax parse_scalar(Lexer& lexer) {
  if (lexer.at_number() || lexer.peek() == "-") return parse_literal(lexer);
  OperandSyntax operand;
  operand.negated = lexer.accept("!");
  operand.name = lexer.take_name();
  operand.value = parse_offsets(lexer);
  return operand;
}

// After the opening brace.
std::vector<OperandSyntax> parse_elements(Lexer& lexer) {
  std::vector<OperandSyntax> elements;
  do {
    elements.push_back(parse_scalar(lexer));
  } while (lexer.accept(","));
  lexer.expect("}");
  return elements;
}

OperandSyntax parse_address(Lexer& lexer) {
  OperandSyntax address = parse_scalar(lexer);
  address.form = Form::kAddress;
  if (lexer.accept(",")) {
    lexer.expect("{");
    address.elements = parse_elements(lexer);
  }
  lexer.expect("]");
  return address;
}

OperandSyntax parse_vector(Lexer& lexer) {
  const OperandSyntax vector{.form = Form::kVector, .elements = parse_elements(lexer)};
  return vector.elements.size() == 1 ? vector.elements[0] : vector;
}

U64 parse_alignment(Lexer& lexer) {
  const U64 alignment = lexer.take_integer();
  if (!std::has_single_bit(alignment) || alignment > kMaxVariableBytes) {
    lexer.reject(formatted("{} is not a valid alignment", alignment));
  }
  return alignment;
}

// These describe what a pointer parameter points at, which changes nothing about the parameter.
void skip_pointer_attributes(Lexer& lexer) {
  if (!lexer.accept(".ptr")) return;
  if (lexer.at_directive() && lexer.peek() != ".align") lexer.take();
  if (lexer.accept(".align")) parse_alignment(lexer);
}

std::string parse_initializer(Lexer& lexer, const Type& type) {
  std::string bytes;
  const bool braced = lexer.accept("{");
  do {
    const U64 bits = parse_literal(lexer).bits_as(type.bits);
    bytes.append(reinterpret_cast<const char*>(&bits), type.bytes());
  } while (braced && lexer.accept(","));
  if (braced) lexer.expect("}");
  return bytes;
}

U64 parse_size(Lexer& lexer, U64 element_bytes) {
  U64 bytes = element_bytes;
  while (lexer.accept("[")) {
    const U64 count = lexer.peek() == "]" ? 0 : lexer.take_integer();
    bytes *= std::min(count, kMaxVariableBytes + 1);
    if (bytes > kMaxVariableBytes) lexer.reject(formatted("a variable may have {} bytes at most", kMaxVariableBytes));
    lexer.expect("]");
  }
  return bytes;
}

}  // namespace

U64 OperandSyntax::bits_as(int bits) const {
  if (form == Form::kDoubleBits && bits == 32) return kSingle.encode(kDouble.decode(value));
  if (form == Form::kSingleBits && bits == 64) return kDouble.encode(kSingle.decode(value));
  return value;
}

OperandSyntax parse_operand(Lexer& lexer) {
  if (lexer.accept("[")) return parse_address(lexer);
  if (lexer.accept("{")) return parse_vector(lexer);
  OperandSyntax first = parse_scalar(lexer);
  if (!lexer.accept("|")) return first;
  return {.form = Form::kPair, .elements = {std::move(first), parse_scalar(lexer)}};
}

const Type& parse_type(Lexer& lexer) {
  const Type* type = lexer.at_directive() ? find_type(lexer.peek().substr(1)) : nullptr;
  if (type == nullptr) lexer.reject_token("a type");
  lexer.take();
  return *type;
}

Variable parse_variable(Lexer& lexer, Space space) {
  Variable variable{.space = space};
  if (lexer.accept(".align")) variable.alignment = parse_alignment(lexer);
  const Type& type = parse_type(lexer);
  skip_pointer_attributes(lexer);
  variable.alignment = std::max<U64>(variable.alignment, type.bytes());
  variable.name = lexer.take_name();
  variable.bytes = parse_size(lexer, type.bytes());
  if (lexer.accept("=")) variable.initial_bytes = parse_initializer(lexer, type);
  if (variable.bytes == 0) variable.bytes = variable.initial_bytes.size();
  if (variable.initial_bytes.size() > variable.bytes) {
    lexer.reject(formatted("{} has {} bytes, but its initializer has {}", variable.name, variable.bytes,
                           variable.initial_bytes.size()));
  }
  return variable;
}

}  // namespace kernelgen::sim
