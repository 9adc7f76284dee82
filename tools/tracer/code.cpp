#include "tools/tracer/code.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_map>

#include "support/error.h"

namespace kernelgen::tracer {
namespace {

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find(separator), text.size());
    if (end != 0) parts.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

// An opcode goes by its longest start that is here. The uniform datapath's go by the others' names.
constexpr std::pair<Op, std::string_view> kOpcodes[] = {
    {Op::kNothing,
     "NOP YIELD ACQBULK PREEXIT ERRBAR CGAERRBAR FENCE CCTL UTMACCTL UTMACMDFLUSH ENDCOLLECTIVE NANOSLEEP "
     "WARPGROUP.ARRIVE MEMBAR.ALL.CTA MEMBAR.SC.CTA SYNCS.CCTL USETMAXREG.DEALLOC"},
    {Op::kZero, "CS2R F2F F2FP HADD2 HMUL2 HFMA2 HMNMX2 HSET2 MOVM"},
    {Op::kMov, "MOV BMOV ULDC"},
    {Op::kIadd, "IADD3 VIADD"},
    {Op::kImad, "IMAD"},
    {Op::kLea, "LEA"},
    {Op::kLop3, "LOP3"},
    {Op::kShf, "SHF"},
    {Op::kPrmt, "PRMT"},
    {Op::kSel, "SEL FSEL"},
    {Op::kIsetp, "ISETP"},
    {Op::kMinMax, "IMNMX VIMNMX VIMNMX3"},
    {Op::kAddMinMax, "VIADDMNMX"},
    {Op::kBits, "IABS POPC FLO BREV SGXT BMSK"},
    {Op::kPlop3, "PLOP3"},
    {Op::kToRegister, "P2R UP2UR"},
    {Op::kToPredicates, "R2P UR2UP"},
    {Op::kFadd, "FADD"},
    {Op::kFmul, "FMUL"},
    {Op::kFfma, "FFMA"},
    {Op::kFmnmx, "FMNMX"},
    {Op::kFsetp, "FSETP HSETP2"},
    {Op::kMufu, "MUFU FRND"},
    {Op::kToFloat, "I2F I2FP"},
    {Op::kToInteger, "F2I"},
    {Op::kMma, "HMMA QMMA"},
    {Op::kShfl, "SHFL"},
    {Op::kVote, "VOTE VOTEU"},
    {Op::kAcrossLanes, "REDUX MATCH.ANY"},
    {Op::kToUniform, "R2UR"},
    {Op::kElect, "ELECT"},
    {Op::kSetTrue, "USETMAXREG"},
    {Op::kSetFalse, "FCHK"},
    {Op::kSpecial, "S2R S2UR"},
    {Op::kLoadConstant, "LDC"},
    {Op::kLoadShared, "LDS"},
    {Op::kStoreShared, "STS"},
    {Op::kAtomicShared, "ATOMS.ADD ATOMS.POPC ATOMS.OR"},
    {Op::kMatrixShared, "LDSM STSM"},
    {Op::kLocal, "LDL STL"},
    {Op::kLoadGlobal, "LDG LD"},
    {Op::kStoreGlobal, "STG ST RED REDG"},
    {Op::kAtomicGlobal, "ATOMG"},
    {Op::kCopy, "LDGSTS"},
    {Op::kPrefetch, "CCTL.E.PF2"},
    {Op::kBulkLoad, "UTMALDG UBLKCP.S.G"},
    {Op::kBulkStore, "UTMASTG UBLKCP.G.S"},
    {Op::kBulkPrefetch, "UTMAPF UBLKPF"},
    {Op::kCommitCopies, "LDGDEPBAR"},
    {Op::kWaitScoreboard, "DEPBAR"},
    {Op::kWgmma, "HGMMA QGMMA"},
    {Op::kWaitWgmma, "WARPGROUP.DEPBAR"},
    {Op::kInitMbarrier, "SYNCS.EXCH"},
    {Op::kArrive, "SYNCS.ARRIVE"},
    {Op::kArriveAfterCopies, "ARRIVES"},
    {Op::kWaitMbarrier, "SYNCS.PHASECHK"},
    {Op::kBarrier, "BAR"},
    {Op::kBarrierResult, "B2R"},
    {Op::kGlobalFence, "MEMBAR"},
    {Op::kBranch, "BRA CALL.REL"},
    {Op::kBranchIfConverged, "BRA.CONV"},
    {Op::kReturn, "RET"},
    {Op::kExit, "EXIT"},
    {Op::kMarkLanes, "BSSY"},
    {Op::kBreak, "BREAK"},
    {Op::kConverge, "BSYNC WARPSYNC BRA.DIV"},
};

constexpr std::pair<U32, std::string_view> kModifiers[] = {
    {kUnsigned, "U8 U16 U32 U64"},
    {kHigh, "HI"},
    {kWide, "WIDE 64 U64 S64"},
    {kExtended, "X EX"},
    {kSignExtended, "SX32 S8 S16"},
    {kLeft, "L"},
    {kWraps, "W"},
    {kOr, "OR"},
    {kXor, "XOR BFLY"},
    {kLess, "LT LE NE LTU LEU NEU NUM"},
    {kEqual, "EQ LE GE EQU LEU GEU NUM"},
    {kGreater, "GT GE NE GTU GEU NEU NUM"},
    {kUnordered, "LTU LEU GTU GEU EQU NEU NAN"},
    {kUp, "RP CEIL UP"},
    {kDown, "RM FLOOR DOWN"},
    {kTruncates, "RZ TRUNC"},
    {kAny, "ANY"},
    {kBypassesL1, "BYPASS GPU SYS"},
    {kRelu, "RELU"},
    {kSaturates, "SAT"},
};

template <class Key, std::size_t kCount>
std::multimap<std::string, Key> by_word(const std::pair<Key, std::string_view> (&table)[kCount]) {
  std::multimap<std::string, Key> keys;
  for (const auto& [key, words] : table) {
    for (const std::string& word : split(words, ' ')) keys.emplace(word, key);
  }
  return keys;
}

Op op_of(std::string opcode) {
  static const auto ops = by_word(kOpcodes);
  for (;; opcode.resize(opcode.rfind('.'))) {
    if (const auto found = ops.find(opcode); found != ops.end()) return found->second;
    if (const auto found = ops.find(opcode.substr(1)); opcode[0] == 'U' && found != ops.end()) return found->second;
    if (opcode.find('.') == std::string::npos) return Op::kUnknown;
  }
}

// Of c[0x2][0x10].
int bank_of(const std::string& constant) { return std::stoi(constant.substr(2), nullptr, 16); }

U32 half_bits(float value) {
  const float size = std::fabs(value);
  const U32 bits = !std::isfinite(size) ? 0x7c00
                   : size < 0x1p-14F    ? static_cast<U32>(std::lround(size * 0x1p24F))
                                        : (std::bit_cast<U32>(size) >> 13) - (112 << 10);
  return bits | (std::signbit(value) ? 0x8000 : 0);
}

class Decoder {
 public:
  explicit Decoder(Code& code) : code_(code) { constant(0); }

  Instruction decode(const Listed& listed) {
    Instruction instruction{listed, op_of(listed.opcode)};
    read_modifiers(instruction);
    if (!listed.guard.empty()) instruction.condition = predicate(listed.guard.substr(1));
    std::string operands = listed.operands.substr(0, listed.operands.find('`'));
    std::erase(operands, ' ');
    for (const std::string& text : split(operands, ',')) add_operand(instruction, text);
    // ptxas spells some moves of constants as a product of zeros plus a pair of halves.
    if (instruction.mentions("HFMA2") && operands.find(",-RZ,RZ,") != std::string::npos &&
        instruction.values.size() == 5) {
      const auto half = [&](int at) { return half_bits(std::bit_cast<float>(word_of(instruction.values[at]))); };
      instruction.values[1] = {constant(half(3) << 16 | half(4))};
      instruction.op = Op::kMov;
    }
    if (instruction.mentions("ULDC") && !instruction.addresses.empty()) instruction.op = Op::kLoadConstant;
    if (instruction.op == Op::kLoadConstant && instruction.addresses.empty()) instruction.op = Op::kMov;
    const std::size_t constant_at = operands.find("c[0x");
    const bool lacks_bank =
        constant_at != std::string::npos && code_.banks.at(bank_of(operands.substr(constant_at))).empty();
    const bool reads_clock = instruction.op == Op::kZero && operands.find("SR_") != std::string::npos;
    if (lacks_bank || reads_clock) instruction.op = Op::kUnknown;
    return instruction;
  }

 private:
  static void read_modifiers(Instruction& instruction) {
    static const auto modifiers = by_word(kModifiers);
    for (const std::string& word : split(instruction.opcode, '.')) {
      for (auto [each, end] = modifiers.equal_range(word); each != end; ++each) instruction.modifiers |= each->second;
      if (word == "U8" || word == "S8") instruction.bytes = 1;
      if (word == "U16" || word == "S16") instruction.bytes = 2;
      if (word == "64" || word == "128") instruction.bytes = std::stoi(word) / 8;
    }
    if (instruction.opcode == "CS2R") instruction.bytes = 8;
    instruction.is_uniform = instruction.opcode[0] == 'U' || instruction.mentions("S2UR");
  }

  void add_operand(Instruction& instruction, const std::string& text) {
    const std::string_view name = std::string_view(text).substr(text[0] == '!' ? 1 : 0);
    const bool is_predicate = (name.starts_with('P') || name.starts_with("UP")) && !name.ends_with("PR");
    if (is_predicate || name.ends_with(".SIGN")) {
      const bool comes_early = instruction.values.size() + instruction.addresses.size() <= 1;
      const bool is_result = results_lead(instruction.op) ? instruction.results.size() < 2 && instruction.values.empty()
                                                          : comes_early && has_predicate_results(instruction.op);
      (is_result ? instruction.results : instruction.predicates).push_back(predicate(text));
    } else if (text.starts_with("c[") && text.find('R') != std::string::npos && !text.ends_with("[RZ]")) {
      instruction.addresses.push_back(address(text));
    } else if (text.starts_with('[') || text.starts_with("desc[")) {
      if (text.starts_with('[') || text.find("][") != std::string::npos) instruction.addresses.push_back(address(text));
    } else {
      instruction.values.push_back(value(text));
    }
  }

  static bool results_lead(Op op) { return op == Op::kIsetp || op == Op::kFsetp || op == Op::kPlop3; }
  static bool has_predicate_results(Op op) {
    return op < Op::kSpecial || op == Op::kWaitMbarrier || op == Op::kBarrierResult;
  }

  Predicate predicate(std::string_view text) {
    const bool inverted = text[0] == '!';
    text.remove_prefix(inverted ? 1 : 0);
    if (text.ends_with(".SIGN")) return {kTrue, inverted, value(std::string(text)).row};
    if (text.back() == 'T') return {kTrue, inverted};
    return {text.back() - '0' + (text[0] == 'U' ? kFirstUniformPredicate : 0), inverted};
  }

  Address address(const std::string& text) {
    const std::size_t open = text.rfind('[');
    Address address{.bank = text.starts_with("c[") ? bank_of(text) : 0};
    for (const std::string& term : split(text.substr(open + 1, text.size() - open - 2), '+')) {
      if (term[0] == 'R') {
        address.base = value(term);
        address.narrow = term.ends_with(".U32");
        if (const std::size_t at = term.find(".X"); at != std::string::npos)
          address.scale = std::stoi(term.substr(at + 2));
      } else if (term[0] == 'U') {
        address.uniform = value(term);
      } else {
        address.offset = std::stoll(term, nullptr, 16);
      }
    }
    return address;
  }

  Value value(std::string text) {
    const std::size_t start = text.find_first_not_of("-+~|");
    if (std::isdigit(text[start]) != 0 || text.ends_with("INF") || text.ends_with("NAN")) return immediate(text);
    Value value{.negated = text[0] == '-', .inverted = text[0] == '~', .absolute = text.find('|') != std::string::npos};
    if (const std::size_t at = text.find(".B"); at != std::string::npos && std::isdigit(text[at + 2]) != 0) {
      value.byte = text[at + 2] - '0';
    }
    text.erase(0, start);
    if (text.starts_with("c[")) {
      const U64 offset = std::strtoull(text.c_str() + 7, nullptr, 16);
      value.row = constant(code_.bank_word(bank_of(text), offset));
      value.high = constant(code_.bank_word(bank_of(text), offset + 4));
      return value;
    }
    // Whatever else has no number, such as RZ or a descriptor, reads as zero.
    for (const auto& [prefix, first] :
         {std::pair<std::string_view, int>{"R", 0}, {"UR", kFirstUniformRow}, {"B", kFirstBarrierRow}}) {
      if (!text.starts_with(prefix) || std::isdigit(text[prefix.size()]) == 0) continue;
      value.row = first + std::stoi(text.substr(prefix.size()));
      value.high = value.row + 1;
    }
    return value;
  }

  // Integers are in hexadecimal, and floats are not.
  Value immediate(const std::string& text) {
    if (text.find("0x") != std::string::npos) {
      const auto bits = static_cast<U64>(std::stoll(text, nullptr, 16));
      return {constant(static_cast<U32>(bits)), constant(bits >> 32)};
    }
    return {constant(std::bit_cast<U32>(text.ends_with("NAN") ? NAN : std::strtof(text.c_str(), nullptr)))};
  }

  int constant(U32 word) {
    const auto [place, is_new] = rows_.try_emplace(word, kWritableRows + code_.constants.size());
    if (is_new) code_.constants.emplace_back().fill(word);
    return place->second;
  }

  U32 word_of(const Value& value) const { return code_.constants.at(value.row - kWritableRows)[0]; }

  Code& code_;
  std::unordered_map<U32, int> rows_;
};

}  // namespace

Code::Code(const std::vector<Listed>& listing, std::vector<std::string> constant_banks)
    : banks(std::move(constant_banks)) {
  Decoder decoder(*this);
  for (const Listed& listed : listing) {
    try {
      instructions.push_back(decoder.decode(listed));
    } catch (const std::logic_error&) {
      refuse("cannot read the operands of {} {}", listed.opcode, listed.operands);
    }
  }
}

U32 Code::bank_word(std::size_t bank, U64 offset) const {
  const std::string& bytes = banks.at(bank);
  U32 word = 0;
  if (offset < bytes.size()) std::memcpy(&word, &bytes[offset], std::min<U64>(sizeof(word), bytes.size() - offset));
  return word;
}

Mask Registers::truth(const Predicate& predicate) const {
  Mask mask = predicate.index == kTrue ? kAllLanes : predicates_[predicate.index];
  if (predicate.sign_of >= 0) {
    mask = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) mask |= (*this)[predicate.sign_of][lane] >> 31 << lane;
  }
  return predicate.inverted ? ~mask : mask;
}

void Registers::write(int row, const Row& values, Mask lanes) {
  if (row >= kWritableRows) return;
  if (lanes == kAllLanes || row >= kFirstUniformRow) {
    rows_[row] = values;
  } else {
    for (const int lane : Members(lanes)) rows_[row][lane] = values[lane];
  }
}

void Registers::write(const Predicate& predicate, Mask truth, Mask lanes) {
  if (predicate.index >= kFirstUniformPredicate) lanes = kAllLanes;
  predicates_[predicate.index] = (predicates_[predicate.index] & ~lanes) | (truth & lanes);
}

void Registers::fill(int row, U32 value, Mask lanes) {
  Row values;
  values.fill(value);
  write(row, values, lanes);
}

void Registers::clear(int first_row, int count, Mask lanes) {
  for (int row = first_row; row < first_row + count; ++row) write(row, (*this)[kZeroRow], lanes);
}

}  // namespace kernelgen::tracer
