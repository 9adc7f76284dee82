#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "specs/expression/source.h"

namespace kernelgen::expression {

struct Token {
  enum class Kind : std::uint8_t { kNumber, kName, kSymbol, kEnd };

  Kind kind;
  std::string_view text;  // a place in the source
};

// The last token is a kEnd. A number is only delimited here; read_number checks its spelling.
std::vector<Token> split_into_tokens(const Source& source);

bool is_identifier(std::string_view text);

}  // namespace kernelgen::expression
