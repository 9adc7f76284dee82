#include "specs/expression/scope.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "specs/expression/hints.h"
#include "specs/expression/source.h"
#include "specs/suggestion.h"
#include "support/format.h"

namespace kernelgen::expression {
namespace {

using Function = std::pair<std::string_view, Operation>;

constexpr std::array kFunctions = {
    Function{"min", Operation::kMin},   Function{"max", Operation::kMax},       Function{"abs", Operation::kAbs},
    Function{"exp", Operation::kExp},   Function{"log", Operation::kLog},       Function{"tanh", Operation::kTanh},
    Function{"sqrt", Operation::kSqrt}, Function{"float", Operation::kToFloat},
};

std::vector<std::string_view> names_in(const Scope& scope, std::string_view used_as) {
  std::vector<std::string_view> names;
  if (used_as == "function") {
    for (const Function& function : kFunctions) names.push_back(function.first);
    return names;
  }
  for (const std::string_view name : kVariableNames) {
    if (used_as != "input" && scope.find_value(name)) names.push_back(name);
  }
  for (const Input& input : scope.inputs) names.push_back(input.name);
  return names;
}

std::string advice_on_unknown(const Scope& scope, std::string_view name, std::string_view used_as) {
  std::vector<std::string_view> names = names_in(scope, used_as);
  const std::string list = formatted("the {}s are {}", used_as, joined(names));
  if (const auto hint = hint_for(name); hint && used_as != "input") return std::string(*hint);
  if (used_as == "name") names.insert(names.end(), {"true", "false"});
  if (const auto meant = closest_name(name, names)) return formatted("did you mean {}?", in_quotes(*meant));
  return used_as == "input" ? R"(declare it in "inputs", as "int32" or "fp32")" : list;
}

}  // namespace

std::optional<Node> Scope::find_value(std::string_view name) const {
  if (find_input(name) != nullptr) return std::nullopt;
  if (name == "true" || name == "false") return Node{Operation::kConstant, Type::kBool, {}, name == "true"};
  const auto found = std::ranges::find(kVariableNames, name);
  const bool is_score = name == "score";
  if (found == kVariableNames.end() || (is_score && !has_score)) return std::nullopt;
  const auto variable = static_cast<std::uint32_t>(found - kVariableNames.begin());
  return Node{Operation::kVariable, is_score ? Type::kFloat : Type::kInt, {}, variable};
}

const Input* Scope::find_input(std::string_view name) const {
  const auto found = std::ranges::find(inputs, name, &Input::name);
  return found == inputs.end() ? nullptr : &*found;
}

std::string Scope::misuse_of(std::string_view name, std::string_view used_as) const {
  const std::string shown = in_quotes(name);
  if (find_input(name) != nullptr) {
    return formatted("{} is an input, and needs an index, as in {}", shown, in_quotes(formatted("{}[seq]", name)));
  }
  if (find_function(name)) return formatted("{} is a function, and needs its arguments in round brackets", shown);
  if (find_value(name)) return formatted("{} is a single value, and takes no index or arguments", shown);
  if (name == "score") {
    return R"(a mask cannot read "score"; to hide a key by its logit, make the "score" field give -1.0 / 0)";
  }
  return formatted("unknown {} {}; {}", used_as, shown, advice_on_unknown(*this, name, used_as));
}

std::optional<Operation> find_function(std::string_view name) {
  const auto found = std::ranges::find(kFunctions, name, &Function::first);
  if (found == kFunctions.end()) return std::nullopt;
  return found->second;
}

bool is_reserved(std::string_view name) {
  return find_function(name) || std::ranges::find(kVariableNames, name) != kVariableNames.end();
}

}  // namespace kernelgen::expression
