#include "codegen/expression/simplify.h"

#include <algorithm>
#include <map>
#include <utility>

#include "codegen/expression/ir.h"
#include "support/fork.h"

namespace kernelgen::expression {
namespace {

using enum Operation;
using llvm::Value;
using std::uint32_t;

// LLVM simplifies one instruction at a time. This adds what needs a whole chain of them: where the order of operations
// cannot matter, which integers that wrap guarantee, the operands are gathered and put in one order.
class Lowering {
 public:
  Lowering(const Expression& expression, Ir& ir) : nodes_(expression.nodes), ir_(ir) {}

  Value* lower(int position) {
    const Node& node = nodes_[position];
    if (is_linear(node.operation, node.type)) return lower_sum(position);
    if (is_associative(node)) return lower_chain(position);
    Term term{node.operation, node.type, {}, node.immediate};
    for (int index = 0; index < operand_count(node.operation); ++index) {
      term.operands[index] = lower(node.operands[index]);
    }
    return ir_.make(term);
  }

 private:
  struct Sum {
    std::map<Value*, uint32_t> factors;
    uint32_t constant = 0;
  };

  static bool is_linear(Operation operation, Type type) {
    return type == Type::kInt &&
           (operation == kAdd || operation == kSubtract || operation == kNegate || operation == kMultiply);
  }

  static bool is_associative(const Node& node) {
    return node.operation == kAnd || node.operation == kOr ||
           (node.type == Type::kInt && (node.operation == kMin || node.operation == kMax));
  }

  // Calls add(operand, factor) for each operand of a sum, difference or negation.
  template <class Operands, class Add>
  static void for_each_addend(Operation operation, const Operands& operands, uint32_t factor, Add add) {
    add(operands[0], operation == kNegate ? -factor : factor);
    if (operation != kNegate) add(operands[1], operation == kSubtract ? -factor : factor);
  }

  void add_node(Sum& sum, int position, uint32_t factor) {
    const Node& node = nodes_[position];
    if (!is_linear(node.operation, node.type)) return add_value(sum, lower(position), factor);
    if (node.operation == kMultiply) return add_value(sum, lower_chain(position), factor);
    for_each_addend(node.operation, node.operands, factor,
                    [&](int addend, uint32_t own) { add_node(sum, addend, own); });
  }

  void add_value(Sum& sum, Value* value, uint32_t factor) {
    const Term& term = ir_.term_of(value);
    if (term.operation == kConstant) {
      sum.constant += factor * term.immediate;
    } else if (term.operation == kMultiply && is_constant(term.operands[1])) {
      add_value(sum, term.operands[0], factor * ir_.term_of(term.operands[1]).immediate);
    } else if (term.operation != kMultiply && is_linear(term.operation, term.type)) {
      for_each_addend(term.operation, term.operands, factor,
                      [&](Value* addend, uint32_t own) { add_value(sum, addend, own); });
    } else {
      sum.factors[value] += factor;
    }
  }

  Value* lower_sum(int position) {
    Sum sum;
    add_node(sum, position, 1);
    std::vector<std::pair<Value*, uint32_t>> addends(sum.factors.begin(), sum.factors.end());
    const auto is_negative = [](uint32_t factor) { return static_cast<int>(factor) < 0; };
    std::ranges::sort(addends, [&](const auto& a, const auto& b) {
      return is_negative(a.second) != is_negative(b.second) ? is_negative(b.second) : ir_.precedes(a.first, b.first);
    });
    Value* total = ir_.constant(Type::kInt, 0);
    for (const auto& [value, factor] : addends) {
      Value* size = ir_.constant(Type::kInt, is_negative(factor) ? -factor : factor);
      Value* product = ir_.make({kMultiply, Type::kInt, {value, size}});
      total = ir_.make({is_negative(factor) ? kSubtract : kAdd, Type::kInt, {total, product}});
    }
    return ir_.make({kAdd, Type::kInt, {total, ir_.constant(Type::kInt, sum.constant)}});
  }

  void gather_node(std::vector<Value*>& links, int position, Operation operation) {
    const Node& node = nodes_[position];
    if (node.operation != operation) return gather_value(links, lower(position), operation);
    gather_node(links, node.operands[0], operation);
    gather_node(links, node.operands[1], operation);
  }

  void gather_value(std::vector<Value*>& links, Value* value, Operation operation) const {
    const Term& term = ir_.term_of(value);
    if (term.operation != operation) return links.push_back(value);
    gather_value(links, term.operands[0], operation);
    gather_value(links, term.operands[1], operation);
  }

  // The constants are folded among themselves, and applied last.
  Value* lower_chain(int position) {
    const Node& node = nodes_[position];
    std::vector<Value*> links;
    gather_node(links, position, node.operation);
    std::ranges::sort(links, [&](Value* a, Value* b) { return ir_.precedes(a, b); });
    const auto join = [&](Value* a, Value* b) { return ir_.make({node.operation, node.type, {a, b}}); };
    while (links.size() > 1 && is_constant(links.end()[-2])) {
      links.end()[-2] = join(links.end()[-2], links.back());
      links.pop_back();
    }
    Value* result = links.front();
    for (std::size_t index = 1; index < links.size(); ++index) result = join(result, links[index]);
    return result;
  }

  bool is_constant(const Value* value) const { return ir_.term_of(value).operation == kConstant; }

  const std::vector<Node>& nodes_;
  Ir& ir_;
};

// Lists what a value needs, and nothing that simplifying left unused.
int read_back(const Ir& ir, const Value* value, std::map<const Value*, int>& positions, Expression& expression) {
  if (const auto known = positions.find(value); known != positions.end()) return known->second;
  const Term& term = ir.term_of(value);
  Node node{term.operation, term.type, {}, term.immediate};
  for (int index = 0; index < operand_count(term.operation); ++index) {
    node.operands[index] = read_back(ir, term.operands[index], positions, expression);
  }
  expression.nodes.push_back(node);
  return positions[value] = static_cast<int>(expression.nodes.size()) - 1;
}

}  // namespace

Expression simplified(const Expression& expression) {
  const ForkDelay for_the_locks_of_llvm;
  Ir ir;
  const Value* result = Lowering(expression, ir).lower(static_cast<int>(expression.nodes.size()) - 1);
  std::map<const Value*, int> positions;
  Expression simpler;
  read_back(ir, result, positions, simpler);
  return simpler;
}

}  // namespace kernelgen::expression
