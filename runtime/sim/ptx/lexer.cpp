#include "runtime/sim/ptx/lexer.h"

#include <algorithm>
#include <charconv>

#include "runtime/sim/fault.h"

namespace kernelgen::sim {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool starts_name(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$' || c == '%';
}
bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\n' || c == '\r'; }

// The length of `text` up to and including `closer`, or all of it.
std::size_t length_through(std::string_view text, std::string_view closer, std::size_t from) {
  const std::size_t found = text.find(closer, from);
  return found == std::string_view::npos ? text.size() : found + closer.size();
}

int take_base(std::string_view& digits) {
  if (digits.size() < 2 || digits[0] != '0') return 10;
  if (is_digit(digits[1])) return 8;
  const char marker = digits[1];
  digits.remove_prefix(2);
  if (marker == 'x' || marker == 'X') return 16;
  if (marker != 'b' && marker != 'B') digits = {};
  return 2;
}

}  // namespace

void reject_ptx(int line, const std::string& reason) { fault(CUDA_ERROR_INVALID_PTX, "PTX line {}: {}", line, reason); }

Lexer::Lexer(std::string_view text) : rest_(text) { advance(); }

bool Lexer::at_number() const { return !token_.empty() && is_digit(token_[0]); }
bool Lexer::at_name() const { return !token_.empty() && starts_name(token_[0]); }

std::string_view Lexer::take() {
  if (token_.empty()) reject("the text ends too early");
  const std::string_view taken = token_;
  advance();
  return taken;
}

bool Lexer::accept(std::string_view token) {
  if (token_ != token) return false;
  advance();
  return true;
}

void Lexer::expect(std::string_view token) {
  if (!accept(token)) reject_token(formatted("\"{}\"", token));
}

std::string_view Lexer::take_name() {
  if (!at_name()) reject_token("a name");
  return take();
}

std::string_view Lexer::take_string() {
  if (token_.size() < 2 || !token_.starts_with('"')) reject_token("a string");
  const std::string_view quoted = take();
  return quoted.substr(1, quoted.size() - 2);
}

U64 Lexer::take_integer() {
  std::string_view digits = token_;
  if (digits.ends_with('U')) digits.remove_suffix(1);
  const int base = take_base(digits);
  U64 value = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base);
  if (error != std::errc{} || end != digits.end()) reject_token("an integer");
  advance();
  return value;
}

void Lexer::reject_token(std::string_view expected) const {
  if (token_.empty()) reject(formatted("expected {}, but the text ends", expected));
  reject(formatted("expected {}, but found \"{}\"", expected, token_));
}

void Lexer::advance() {
  skip_blanks_and_comments();
  token_line_ = line_;
  token_ = rest_.substr(0, token_length());
  rest_.remove_prefix(token_.size());
}

void Lexer::skip(std::size_t count) {
  line_ += static_cast<int>(std::ranges::count(rest_.substr(0, count), '\n'));
  rest_.remove_prefix(count);
}

void Lexer::skip_blanks_and_comments() {
  while (!rest_.empty()) {
    if (is_blank(rest_[0])) {
      skip(1);
    } else if (rest_.starts_with("//")) {
      skip(length_through(rest_, "\n", 2));
    } else if (rest_.starts_with("/*")) {
      skip(length_through(rest_, "*/", 2));
    } else {
      return;
    }
  }
}

std::size_t Lexer::token_length() const {
  if (rest_.empty()) return 0;
  const char first = rest_[0];
  if (first == '"') return length_through(rest_, "\"", 1);
  if (first != '.' && !starts_name(first) && !is_digit(first)) return 1;
  std::size_t length = 1;
  while (length < rest_.size()) {
    const char c = rest_[length];
    const bool signs_exponent = (c == '-' || c == '+') && is_digit(first) && rest_[length - 1] == 'e' &&
                                rest_.substr(0, length).find('.') != std::string_view::npos;
    if (rest_.substr(length).starts_with("::")) {
      length += 2;
    } else if (starts_name(c) || is_digit(c) || (c == '.' && first != '.') || signs_exponent) {
      ++length;
    } else {
      break;
    }
  }
  return length;
}

}  // namespace kernelgen::sim
