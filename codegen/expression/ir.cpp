#include "codegen/expression/ir.h"

#include <llvm/Analysis/InstructionSimplify.h>
#include <llvm/IR/Constants.h>
#include <llvm/IR/Instructions.h>
#include <llvm/IR/Intrinsics.h>
#include <llvm/IR/Module.h>
#include <llvm/Support/xxhash.h>

#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "support/error.h"

namespace kernelgen::expression {
namespace {

using enum Operation;
using llvm::Instruction;
using llvm::Value;

bool commutes(Operation operation) {
  return operation == kAdd || operation == kMultiply || operation == kMin || operation == kMax || operation == kEqual ||
         operation == kAnd || operation == kOr;
}

// LLVM declines where C would set errno. Rounding from double gives the same bits with any C library.
std::optional<float> folded_function(Operation operation, double argument) {
  if (operation == kExp) return std::exp(argument);
  if (operation == kLog) return std::log(argument);
  if (operation == kTanh) return std::tanh(argument);
  if (operation == kSqrt) return std::sqrt(argument);
  return std::nullopt;
}

}  // namespace

class Ir::Function {
 public:
  Value* add(const Term& term) {
    if (term.operation == kConstant) return recorded(constant_for(term), term);
    if (const auto known = values_.find(term); known != values_.end()) return known->second;
    Instruction* instruction = instruction_for(term);
    instruction->insertInto(block_, block_->end());
    Value* simpler = llvm::simplifyInstruction(instruction, {module_.getDataLayout()});
    if (simpler == nullptr) return values_[term] = recorded(instruction, term);
    instruction->eraseFromParent();
    return values_[term] = facts_.contains(simpler) ? simpler : recorded(simpler, constant_term(simpler, term.type));
  }

  struct Facts {
    Term term;
    std::uint64_t rank;
  };
  const Facts& facts(const Value* value) const { return facts_.at(value); }

 private:
  Value* recorded(Value* value, const Term& term) {
    std::array<std::uint64_t, 6> shape{static_cast<std::uint64_t>(term.operation),
                                       static_cast<std::uint64_t>(term.type), term.immediate};
    for (int index = 0; index < operand_count(term.operation); ++index) {
      shape[3 + index] = facts(term.operands[index]).rank;
    }
    const std::uint64_t hash = llvm::xxh3_64bits({reinterpret_cast<const std::uint8_t*>(shape.data()), sizeof shape});
    facts_.try_emplace(value, Facts{term, term.operation == kConstant ? hash | 1ULL << 63 : hash >> 1});
    return value;
  }

  static Term constant_term(const Value* value, Type type) {
    if (const auto* integer = llvm::dyn_cast<llvm::ConstantInt>(value)) {
      return {kConstant, type, {}, static_cast<std::uint32_t>(integer->getZExtValue())};
    }
    const auto* real = llvm::dyn_cast<llvm::ConstantFP>(value);
    if (real == nullptr) fail(ErrorKind::kInternal, "LLVM simplified an expression to a value of an unknown kind");
    return {kConstant, type, {}, static_cast<std::uint32_t>(real->getValue().bitcastToAPInt().getZExtValue())};
  }

  llvm::Type* type_for(Type type) {
    if (type == Type::kFloat) return llvm::Type::getFloatTy(context_);
    return llvm::Type::getIntNTy(context_, type == Type::kBool ? 1 : 32);
  }

  Value* constant_for(const Term& term) {
    if (term.type != Type::kFloat) return llvm::ConstantInt::get(type_for(term.type), term.immediate);
    return llvm::ConstantFP::get(context_, llvm::APFloat(std::bit_cast<float>(term.immediate)));
  }

  // For what LLVM has no instruction for: variables, inputs, and a division that is defined for any divisor.
  Instruction* call(const Term& term, const std::string& name, Value* extra_argument = nullptr) {
    llvm::SmallVector<Value*, 3> arguments(term.operands.begin(),
                                           term.operands.begin() + operand_count(term.operation));
    if (extra_argument != nullptr) arguments.push_back(extra_argument);
    llvm::SmallVector<llvm::Type*, 3> types;
    for (const Value* argument : arguments) types.push_back(argument->getType());
    auto* signature = llvm::FunctionType::get(type_for(term.type), types, /*isVarArg=*/false);
    return llvm::CallInst::Create(
        module_.getOrInsertFunction(name + (term.type == Type::kFloat ? ".f32" : ".i32"), signature), arguments);
  }

  Instruction* comparison(const Term& term, llvm::CmpInst::Predicate of_ints, llvm::CmpInst::Predicate of_floats) {
    const auto [a, b, unused] = term.operands;
    if (a->getType()->isFloatTy()) return new llvm::FCmpInst(of_floats, a, b);
    return new llvm::ICmpInst(of_ints, a, b);
  }

  Instruction* instruction_for(const Term& term) {
    using llvm::BinaryOperator;
    using llvm::CmpInst;
    const auto [a, b, c] = term.operands;
    const bool real = term.type == Type::kFloat;
    const auto binary = [&](Instruction::BinaryOps opcode) {
      return BinaryOperator::Create(opcode, term.operands[0], term.operands[1]);
    };
    // clang-format off
    switch (term.operation) {
      case kVariable: return call(term, std::string(kVariableNames[term.immediate]));
      case kInput: return call(term, formatted("input{}", term.immediate));
      case kToInt: return new llvm::ZExtInst(a, type_for(Type::kInt));
      case kToFloat: return new llvm::SIToFPInst(a, type_for(Type::kFloat));
      case kNot: return BinaryOperator::CreateNot(a);
      case kNegate: if (real) return llvm::UnaryOperator::CreateFNeg(a); return BinaryOperator::CreateNeg(a);
      case kAbs: return real ? call(term, "llvm.fabs") : call(term, "llvm.abs", llvm::ConstantInt::getFalse(context_));
      case kExp: return call(term, "exp");
      case kLog: return call(term, "log");
      case kTanh: return call(term, "tanh");
      case kSqrt: return call(term, "sqrt");
      case kAdd: return binary(real ? Instruction::FAdd : Instruction::Add);
      case kSubtract: return binary(real ? Instruction::FSub : Instruction::Sub);
      case kMultiply: return binary(real ? Instruction::FMul : Instruction::Mul);
      case kDivide: if (real) return binary(Instruction::FDiv);
        return llvm::isa<llvm::Constant>(b) ? binary(Instruction::SDiv) : call(term, "divide");
      case kRemainder: return llvm::isa<llvm::Constant>(b) ? binary(Instruction::SRem) : call(term, "remainder");
      case kMin: return call(term, real ? "llvm.minnum" : "llvm.smin");
      case kMax: return call(term, real ? "llvm.maxnum" : "llvm.smax");
      case kLess: return comparison(term, CmpInst::ICMP_SLT, CmpInst::FCMP_OLT);
      case kLessEqual: return comparison(term, CmpInst::ICMP_SLE, CmpInst::FCMP_OLE);
      case kEqual: return comparison(term, CmpInst::ICMP_EQ, CmpInst::FCMP_OEQ);
      case kAnd: return binary(Instruction::And);
      case kOr: return binary(Instruction::Or);
      case kSelect: return llvm::SelectInst::Create(a, b, c);
      default: fail(ErrorKind::kInternal, "operation {} has no instruction", static_cast<int>(term.operation));
    }
    // clang-format on
  }

  llvm::LLVMContext context_;
  llvm::Module module_{"expression", context_};
  llvm::BasicBlock* block_ = llvm::BasicBlock::Create(
      context_, "",
      llvm::Function::Create(llvm::FunctionType::get(llvm::Type::getVoidTy(context_), /*isVarArg=*/false),
                             llvm::Function::InternalLinkage, "expression", module_));
  std::map<Term, Value*> values_;
  std::map<const Value*, Facts> facts_;
};

Ir::Ir() : function_(std::make_unique<Function>()) {}
Ir::~Ir() = default;

const Term& Ir::term_of(const Value* value) const { return function_->facts(value).term; }

bool Ir::precedes(const Value* a, const Value* b) const { return function_->facts(a).rank < function_->facts(b).rank; }

Value* Ir::make(Term term) {
  auto& [a, b, c] = term.operands;
  if (term.operation == kGreater) return make({kLess, term.type, {b, a}});
  if (term.operation == kGreaterEqual) return make({kLessEqual, term.type, {b, a}});
  if (term.operation == kNotEqual) return make({kNot, term.type, {make({kEqual, term.type, {a, b}})}});
  if (commutes(term.operation) && precedes(b, a)) std::swap(a, b);

  // These two divisors are where LLVM's division is undefined.
  if (term.type == Type::kInt && (term.operation == kDivide || term.operation == kRemainder)) {
    const bool by_minus_one = b == constant(Type::kInt, std::numeric_limits<std::uint32_t>::max());
    if (by_minus_one && term.operation == kDivide) return make({kNegate, term.type, {a}});
    if (by_minus_one || b == constant(Type::kInt, 0)) return constant(Type::kInt, 0);
  }
  if (operand_count(term.operation) == 1 && term_of(a).operation == kConstant) {
    const std::optional<float> value = folded_function(term.operation, std::bit_cast<float>(term_of(a).immediate));
    if (value) return constant(Type::kFloat, std::bit_cast<std::uint32_t>(*value));
  }
  return function_->add(term);
}

}  // namespace kernelgen::expression
