#include "specs/expression/lexer.h"

#include <algorithm>
#include <array>

#include "specs/expression/hints.h"
#include "specs/expression/syntax.h"
#include "support/format.h"

namespace kernelgen::expression {
namespace {

constexpr std::string_view kBlanks = " \t\n\v\f\r";
constexpr std::string_view kShortSymbols = "+-*/%<>!?:,()[]";
constexpr std::array<std::string_view, 6> kLongSymbols = {"<=", ">=", "==", "!=", "&&", "||"};

// Not <cctype>, whose answers depend on the locale.
bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_word_letter(char letter) {
  return is_digit(letter) || letter == '_' || (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z');
}

bool starts_with_number(std::string_view rest) {
  return is_digit(rest[0]) || (rest[0] == '.' && rest.size() > 1 && is_digit(rest[1]));
}

// Takes all that clings to the number, so that 4k or 1.2.3 is refused whole.
std::string_view number_at(std::string_view rest) {
  const bool is_hex = rest.starts_with("0x") || rest.starts_with("0X");
  std::size_t end = 1;
  for (; end < rest.size(); ++end) {
    const bool in_exponent = !is_hex && (rest[end - 1] == 'e' || rest[end - 1] == 'E');
    const bool is_sign = rest[end] == '+' || rest[end] == '-';
    if (!is_word_letter(rest[end]) && rest[end] != '.' && !(in_exponent && is_sign)) break;
  }
  return rest.substr(0, end);
}

std::string_view name_at(std::string_view rest) {
  return rest.substr(0, std::ranges::find_if_not(rest, is_word_letter) - rest.begin());
}

[[noreturn]] void refuse_character(const Source& source, std::string_view rest) {
  const auto byte = static_cast<unsigned char>(rest[0]);
  if (byte >= 0x80) source.refuse_at(rest, "this character, shown as ?, is not ASCII; type it again");
  if (byte < ' ' || byte > '~') source.refuse_at(rest, formatted("unexpected control character 0x{:02x}", byte));
  source.refuse_at(rest, formatted("unexpected character {}", in_quotes(rest.substr(0, 1))));
}

std::string_view symbol_at(const Source& source, std::string_view rest) {
  const std::string_view pair = rest.substr(0, 2);
  if (std::ranges::find(kLongSymbols, pair) != kLongSymbols.end()) return pair;
  for (const std::string_view symbol : {pair, rest.substr(0, 1)}) {
    if (const auto hint = hint_for(symbol)) {
      source.refuse_at(symbol, formatted("there is no operator {}; {}", in_quotes(symbol), *hint));
    }
  }
  if (kShortSymbols.find(rest[0]) == std::string_view::npos) refuse_character(source, rest);
  return rest.substr(0, 1);
}

Token token_at(const Source& source, std::string_view rest) {
  if (starts_with_number(rest)) return {Token::Kind::kNumber, number_at(rest)};
  if (is_word_letter(rest[0])) return {Token::Kind::kName, name_at(rest)};
  return {Token::Kind::kSymbol, symbol_at(source, rest)};
}

}  // namespace

std::vector<Token> split_into_tokens(const Source& source) {
  const std::string_view text = source.text;
  if (const std::size_t length = source.character_of(source.end()) - 1; length > kMostCharacters) {
    source.refuse_at(text.substr(kMostCharacters),
                     formatted("the expression is {} characters long, but the limit is {}", length, kMostCharacters));
  }
  std::vector<Token> tokens;
  for (std::size_t at = 0; (at = text.find_first_not_of(kBlanks, at)) != std::string_view::npos;) {
    at += tokens.emplace_back(token_at(source, text.substr(at))).text.size();
  }
  tokens.push_back({Token::Kind::kEnd, source.end()});
  return tokens;
}

bool is_identifier(std::string_view text) { return !text.empty() && !is_digit(text[0]) && name_at(text) == text; }

}  // namespace kernelgen::expression
