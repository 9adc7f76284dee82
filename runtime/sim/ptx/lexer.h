#pragma once

#include <string>
#include <string_view>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

[[noreturn]] void reject_ptx(int line, const std::string& reason);

// Cuts PTX into tokens, one ahead. An opcode with its modifiers is one token, and so is each directive.
class Lexer {
 public:
  explicit Lexer(std::string_view text);

  // Empty at the end of the text.
  std::string_view peek() const { return token_; }
  int line() const { return token_line_; }
  bool at_number() const;
  bool at_name() const;
  bool at_directive() const { return token_.starts_with('.'); }

  std::string_view take();
  bool accept(std::string_view token);
  void expect(std::string_view token);
  std::string_view take_name();
  std::string_view take_string();
  U64 take_integer();

  [[noreturn]] void reject(const std::string& reason) const { reject_ptx(token_line_, reason); }
  [[noreturn]] void reject_token(std::string_view expected) const;

 private:
  void advance();
  void skip(std::size_t count);
  void skip_blanks_and_comments();
  std::size_t token_length() const;

  std::string_view rest_;
  std::string_view token_;
  int line_ = 1;
  int token_line_ = 1;
};

}  // namespace kernelgen::sim
