#include <utility>

#include "specs/expression/parser.h"
#include "specs/expression/syntax.h"
#include "support/format.h"

// Prints the syntax and not the typed tree: with the author's own numbers and none of the implied conversions, the
// text needs no more characters or nesting than the original, so it too is within the limits.
namespace kernelgen::expression {
namespace {

using Form = SyntaxNode::Form;

Precedence precedence_of(const SyntaxNode& node) {
  if (node.form == Form::kSelect) return Precedence::kSelect;
  return node.form == Form::kBinary ? find_binary_operator(node.token)->precedence : Precedence::kUnary;
}

// The loosest that an operand may bind without brackets.
Precedence loosest_operand(const SyntaxNode& node, std::size_t which) {
  const Precedence own = precedence_of(node);
  if (node.form == Form::kUnary) return own;
  if (node.form == Form::kBinary) return which == 0 && may_chain(own) ? own : tighter_than(own);
  return node.form == Form::kSelect && which == 0 ? Precedence::kOr : Precedence::kSelect;
}

std::string text_of(const SyntaxNode& node, const std::vector<std::string>& operands) {
  if (node.form == Form::kSelect) return formatted("{} ? {} : {}", operands[0], operands[1], operands[2]);
  if (node.form == Form::kBinary) return formatted("{} {} {}", operands[0], node.token, operands[1]);
  if (node.form == Form::kCall) return formatted("{}({})", node.token, joined(operands));
  if (node.form == Form::kIndex) return formatted("{}[{}]", node.token, joined(operands));
  return formatted("{}{}", node.token, joined(operands));
}

}  // namespace

std::string canonical_text(std::string_view text) {
  const Syntax syntax = parse_syntax({"expression", text});
  std::vector<std::string> texts;
  for (const SyntaxNode& node : syntax) {
    std::vector<std::string> operands;
    for (const int operand : node.operands) {
      const bool needs_brackets = precedence_of(syntax[operand]) < loosest_operand(node, operands.size());
      operands.push_back(needs_brackets ? formatted("({})", texts[operand]) : std::move(texts[operand]));
    }
    texts.push_back(text_of(node, operands));
  }
  // No two neighbours in a valid expression run together into another token.
  if (texts.back().size() > kMostCharacters) std::erase(texts.back(), ' ');
  return std::move(texts.back());
}

}  // namespace kernelgen::expression
