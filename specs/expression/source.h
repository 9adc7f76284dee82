#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace kernelgen::expression {

// An expression's text. A place in it is a view into `text`, which is empty at its end.
struct Source {
  std::string_view field;  // of the spec
  std::string_view text;

  std::string_view end() const { return text.substr(text.size()); }
  // Counts from 1.
  std::size_t character_of(std::string_view place) const;
  // Shows the expression under the message, with a caret under the start of `place`.
  [[noreturn]] void refuse_at(std::string_view place, std::string_view what) const;
};

// For a message: in quotes, printable, and cut short if it is long.
std::string in_quotes(std::string_view piece);

}  // namespace kernelgen::expression
