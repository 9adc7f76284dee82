#include "runtime/sim/ptx/declarations.h"
#include "support/format.h"

namespace kernelgen::sim {
namespace {

constexpr U64 kMaxRegisters = U64{1} << 22;

void skip_pragma(Lexer& lexer) {
  do {
    lexer.take_string();
  } while (lexer.accept(","));
  lexer.expect(";");
}

class KernelParser {
 public:
  KernelParser(Lexer& lexer, SourceMap& sources) : lexer_(lexer), sources_(sources) {}

  KernelSyntax parse() {
    kernel_.scopes.emplace_back();
    kernel_.name = lexer_.take_name();
    parse_parameters();
    while (!lexer_.accept("{")) parse_tuning_directive();
    while (scope_ >= 0) parse_body_item();
    // Running off the end returns.
    kernel_.statements.push_back({.opcode = "ret", .line = lexer_.line(), .location = location_});
    return std::move(kernel_);
  }

 private:
  void parse_parameters() {
    if (!lexer_.accept("(") || lexer_.accept(")")) return;
    do {
      lexer_.expect(".param");
      declare_variable(Space::kParam);
    } while (lexer_.accept(","));
    lexer_.expect(")");
  }

  void parse_tuning_directive() {
    if (lexer_.accept(".maxntid")) {
      kernel_.max_threads = parse_extent();
    } else if (lexer_.accept(".reqntid")) {
      kernel_.required_threads = parse_extent();
    } else if (lexer_.accept(".minnctapersm")) {
      kernel_.min_blocks = lexer_.take_integer();
    } else if (lexer_.accept(".maxnreg")) {
      kernel_.max_registers = lexer_.take_integer();
    } else if (lexer_.accept(".maxclusterrank")) {
      lexer_.take_integer();
    } else if (lexer_.accept(".reqnctapercluster")) {
      parse_cluster_size();
    } else if (lexer_.accept(".pragma")) {
      skip_pragma(lexer_);
    } else if (!lexer_.accept(".explicitcluster")) {
      lexer_.reject_token("the kernel's body");
    }
  }

  void parse_cluster_size() {
    const std::array<U32, 3> size = parse_extent();
    if (size != std::array<U32, 3>{1, 1, 1}) {
      lexer_.reject(formatted("the cluster is ({}), but only clusters of one block are simulated", joined(size)));
    }
  }

  std::array<U32, 3> parse_extent() {
    std::array<U32, 3> extent{1, 1, 1};
    for (U32& size : extent) {
      size = static_cast<U32>(lexer_.take_integer());
      if (!lexer_.accept(",")) break;
    }
    return extent;
  }

  void parse_body_item() {
    if (lexer_.accept("{")) {
      kernel_.scopes.push_back({.parent = scope_});
      scope_ = static_cast<int>(kernel_.scopes.size()) - 1;
    } else if (lexer_.accept("}")) {
      scope_ = kernel_.scopes[scope_].parent;
    } else if (lexer_.at_directive()) {
      parse_directive();
    } else if (!lexer_.accept(";")) {
      parse_label_or_statement();
    }
  }

  void parse_directive() {
    if (lexer_.accept(".loc")) return parse_location();
    if (lexer_.accept(".pragma")) return skip_pragma(lexer_);
    if (lexer_.accept(".reg")) return parse_registers();
    if (lexer_.accept(".shared")) return declare_variable(Space::kShared);
    if (lexer_.accept(".local")) return declare_variable(Space::kLocal);
    lexer_.reject(formatted("unknown directive \"{}\" in a kernel", lexer_.peek()));
  }

  SourceMap::Position parse_position() { return {lexer_.take_integer(), lexer_.take_integer(), lexer_.take_integer()}; }

  void parse_location() {
    const SourceMap::Position position = parse_position();
    std::optional<SourceMap::Position> inlined_at;
    if (lexer_.accept(",")) {
      lexer_.expect("function_name");
      parse_operand(lexer_);
      lexer_.expect(",");
      lexer_.expect("inlined_at");
      inlined_at = parse_position();
    }
    location_ = sources_.add_location(position, inlined_at);
  }

  void parse_registers() {
    const Type& type = parse_type(lexer_);
    do {
      const std::string name(lexer_.take_name());
      if (lexer_.accept("<")) {
        const U64 count = lexer_.take_integer();
        if (count > kMaxRegisters) lexer_.reject(formatted("{} registers are more than {}", count, kMaxRegisters));
        for (U64 number = 0; number < count; ++number) declare_register(name + std::to_string(number), type);
        lexer_.expect(">");
      } else {
        declare_register(name, type);
      }
    } while (lexer_.accept(","));
  }

  void parse_label_or_statement() {
    Statement statement{.scope = scope_, .line = lexer_.line(), .location = location_};
    if (lexer_.accept("@")) statement.guard = parse_operand(lexer_);
    statement.opcode = lexer_.take_name();
    if (lexer_.accept(":")) return parse_label(statement.opcode);
    while (lexer_.at_directive()) statement.opcode += lexer_.take();
    while (!lexer_.accept(";")) {
      if (!statement.operands.empty()) lexer_.expect(",");
      statement.operands.push_back(parse_operand(lexer_));
    }
    kernel_.statements.push_back(std::move(statement));
  }

  void parse_label(const std::string& name) {
    if (!lexer_.accept(".branchtargets")) return declare(name, Symbol::Kind::kLabel, kernel_.statements.size());
    declare(name, Symbol::Kind::kBranchTargets, kernel_.branch_targets.size());
    std::vector<std::string_view>& targets = kernel_.branch_targets.emplace_back();
    do {
      targets.push_back(lexer_.take_name());
    } while (lexer_.accept(","));
  }

  void declare_register(const std::string& name, const Type& type) {
    declare(name, Symbol::Kind::kRegister, kernel_.registers.size());
    kernel_.registers.push_back(&type);
  }

  void declare_variable(Space space) {
    Variable variable = parse_variable(lexer_, space);
    declare(std::string(variable.name), Symbol::Kind::kVariable, kernel_.variables.size());
    kernel_.variables.push_back(std::move(variable));
  }

  void declare(const std::string& name, Symbol::Kind kind, std::size_t index) {
    if (!kernel_.scopes[scope_].symbols.emplace(name, Symbol{kind, static_cast<U32>(index)}).second) {
      lexer_.reject(formatted("\"{}\" is declared twice", name));
    }
  }

  Lexer& lexer_;
  SourceMap& sources_;
  KernelSyntax kernel_;
  int scope_ = 0;
  int location_ = SourceMap::kUnknown;
};

void parse_file(Lexer& lexer, SourceMap& sources) {
  const U64 number = lexer.take_integer();
  sources.add_file(number, lexer.take_string());
  while (lexer.accept(",")) lexer.take_integer();
}

void skip_section(Lexer& lexer) {
  while (!lexer.accept("}")) lexer.take();
}

void parse_header(Lexer& lexer, ModuleSyntax& module) {
  lexer.expect(".version");
  lexer.take();
  lexer.expect(".target");
  module.target = lexer.take_name();
  if (lexer.accept(",")) lexer.expect("debug");
  lexer.expect(".address_size");
  lexer.expect("64");
}

void parse_module_item(Lexer& lexer, ModuleSyntax& module) {
  const int line = lexer.line();
  const std::string_view word = lexer.take();
  if (word == ".visible" || word == ".extern" || word == ".weak" || word == ";") return;
  if (word == ".entry") return module.kernels.push_back(KernelParser(lexer, module.sources).parse());
  if (word == ".global") return module.variables.push_back(parse_variable(lexer, Space::kGlobal));
  if (word == ".const") return module.variables.push_back(parse_variable(lexer, Space::kConst));
  if (word == ".shared") return module.variables.push_back(parse_variable(lexer, Space::kShared));
  if (word == ".file") return parse_file(lexer, module.sources);
  if (word == ".section") return skip_section(lexer);
  if (word == ".pragma") return skip_pragma(lexer);
  if (word == ".func") reject_ptx(line, "calls are not simulated, so every device function must be inlined");
  reject_ptx(line, formatted("unknown directive \"{}\"", word));
}

}  // namespace

const Symbol* KernelSyntax::find(int scope, std::string_view symbol) const {
  const std::string key(symbol);
  for (; scope >= 0; scope = scopes[scope].parent) {
    const auto found = scopes[scope].symbols.find(key);
    if (found != scopes[scope].symbols.end()) return &found->second;
  }
  return nullptr;
}

ModuleSyntax parse_ptx(std::string_view text) {
  Lexer lexer(text);
  ModuleSyntax module;
  parse_header(lexer, module);
  while (!lexer.peek().empty()) parse_module_item(lexer, module);
  return module;
}

}  // namespace kernelgen::sim
