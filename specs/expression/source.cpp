#include "specs/expression/source.h"

#include <algorithm>

#include "support/error.h"

namespace kernelgen::expression {
namespace {

constexpr std::size_t kWindow = 100;
constexpr std::size_t kLongestQuote = 80;

// One column for each character, however wide a terminal would draw it, so that a caret lines up.
std::string printable(std::string_view text) {
  std::string shown;
  bool past_ascii = false;
  for (const unsigned char byte : text) {
    const bool continues_character = past_ascii && (byte & 0xC0) == 0x80;
    past_ascii = byte >= 0x80;
    if (continues_character) continue;
    const bool is_blank = byte >= '\t' && byte <= '\r';
    shown += is_blank ? ' ' : byte < ' ' || byte > '~' ? '?' : static_cast<char>(byte);
  }
  return shown;
}

}  // namespace

std::size_t Source::character_of(std::string_view place) const {
  return printable(text.substr(0, place.data() - text.data())).size() + 1;
}

void Source::refuse_at(std::string_view place, std::string_view what) const {
  const std::string shown = printable(text);
  const std::size_t column = character_of(place) - 1;
  const std::size_t last_start = std::max(shown.size(), kWindow) - kWindow;
  const std::size_t start = std::min(column - std::min(column, kWindow / 2), last_start);
  const std::string_view before = start > 0 ? "..." : "";
  refuse("\"{}\", character {}: {}\n  {}{}{}\n  {}^", field, column + 1, what, before, shown.substr(start, kWindow),
         start < last_start ? "..." : "", std::string(before.size() + column - start, ' '));
}

std::string in_quotes(std::string_view piece) {
  return formatted("\"{}{}\"", printable(piece.substr(0, kLongestQuote)), piece.size() > kLongestQuote ? "..." : "");
}

}  // namespace kernelgen::expression
