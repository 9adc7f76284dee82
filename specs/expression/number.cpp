#include "specs/expression/number.h"

#include <bit>
#include <charconv>

#include "support/format.h"

namespace kernelgen::expression {
namespace {

[[noreturn]] void refuse_spelling(const Source& source, std::string_view token) {
  source.refuse_at(token, formatted("{} is not a number such as 42, 0x2a, 1.5 or 1e-3", in_quotes(token)));
}

Node read_float(const Source& source, std::string_view token) {
  const char* const last = token.data() + token.size() - (token.ends_with('f') || token.ends_with('F') ? 1 : 0);
  float value = 0;
  const auto [end, error] = std::from_chars(token.data(), last, value);
  if (end != last) refuse_spelling(source, token);
  if (error != std::errc()) source.refuse_at(token, formatted("{} is outside the range of fp32", in_quotes(token)));
  return {Operation::kConstant, Type::kFloat, {}, std::bit_cast<std::uint32_t>(value)};
}

Node read_integer(const Source& source, std::string_view token, bool is_hex, bool negated) {
  const std::string_view digits = token.substr(is_hex ? 2 : 0);
  const char* const last = digits.data() + digits.size();
  std::uint32_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), last, value, is_hex ? 16 : 10);
  if (digits.empty() || end != last) refuse_spelling(source, token);
  if (!is_hex && digits.size() > 1 && digits[0] == '0') {
    source.refuse_at(token, formatted("{} would be octal in C; drop the leading 0", in_quotes(token)));
  }
  if (error != std::errc() || value > (negated ? 0x80000000 : 0x7FFFFFFF)) {
    source.refuse_at(token, formatted("{} is outside the range of int32", in_quotes(token)));
  }
  return {Operation::kConstant, Type::kInt, {}, value};
}

}  // namespace

Node read_number(const Source& source, std::string_view token, bool negated) {
  const bool is_hex = token.starts_with("0x") || token.starts_with("0X");
  if (!is_hex && token.find_first_of(".eE") != std::string_view::npos) return read_float(source, token);
  return read_integer(source, token, is_hex, negated);
}

}  // namespace kernelgen::expression
