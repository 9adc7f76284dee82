// A kernel's machine code, decoded from nvdisasm's text.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/sim/lanes.h"

namespace kernelgen::tracer {

using sim::bit;
using sim::first_of;
using sim::has;
using sim::kAllLanes;
using sim::kWarpSize;
using sim::Mask;
using sim::Members;
using sim::S32;
using sim::S64;
using sim::U16;
using sim::U32;
using sim::U64;
using sim::U8;

// A value for each lane. Uniform registers and constants are rows too, so that one routine serves both datapaths.
using Row = sim::Lanes<U32>;

inline constexpr int kFirstUniformRow = 256;
inline constexpr int kFirstBarrierRow = 320;
inline constexpr int kWritableRows = 336;
inline constexpr int kZeroRow = kWritableRows;  // the first constant
inline constexpr int kTrue = 7;
inline constexpr int kFirstUniformPredicate = 8;
inline constexpr int kScoreboards = 6;

struct Value {
  int row = kZeroRow;
  int high = kZeroRow;  // of a pair
  bool negated = false;
  bool inverted = false;
  bool absolute = false;
  int byte = 0;
};

struct Predicate {
  int index = kTrue;
  bool inverted = false;
  int sign_of = -1;  // a row, whose signs stand in for it
};

struct Address {
  Value base;
  Value uniform;
  S64 offset = 0;
  int scale = 1;
  int bank = 0;         // of a constant
  bool narrow = false;  // a base of 32 bits in global memory
};

// In three groups: those that only compute, those that act on memory or other warps, and those that steer.
enum class Op : U8 {
  // clang-format off
  kNothing, kZero, kMov, kIadd, kImad, kLea, kLop3, kShf, kPrmt, kSel, kIsetp, kMinMax, kAddMinMax, kBits, kPlop3,
  kToRegister, kToPredicates, kFadd, kFmul, kFfma, kFmnmx, kFsetp, kMufu, kToFloat, kToInteger, kMma, kShfl, kVote,
  kAcrossLanes, kToUniform, kElect, kSetTrue, kSetFalse,
  kSpecial, kLoadConstant, kLoadShared, kStoreShared, kAtomicShared, kMatrixShared, kLocal, kLoadGlobal, kStoreGlobal,
  kAtomicGlobal, kCopy, kPrefetch, kBulkLoad, kBulkStore, kBulkPrefetch, kCommitCopies, kWaitScoreboard, kWgmma,
  kWaitWgmma, kInitMbarrier, kArrive, kArriveAfterCopies, kWaitMbarrier, kBarrier, kBarrierResult, kGlobalFence,
  kBranch, kBranchIfConverged, kReturn, kExit, kMarkLanes, kBreak, kConverge, kUnknown,
  // clang-format on
};

// The modifiers that change what an instruction computes.
enum Modifier : U32 {
  kUnsigned = 1U << 0,
  kHigh = 1U << 1,
  kWide = 1U << 2,
  kExtended = 1U << 3,
  kSignExtended = 1U << 4,
  kLeft = 1U << 5,
  kWraps = 1U << 6,
  kOr = 1U << 7,
  kXor = 1U << 8,
  kLess = 1U << 9,
  kEqual = 1U << 10,
  kGreater = 1U << 11,
  kUnordered = 1U << 12,
  kUp = 1U << 13,
  kDown = 1U << 14,
  kTruncates = 1U << 15,
  kAny = 1U << 16,
  kBypassesL1 = 1U << 17,
  kRelu = 1U << 18,
  kSaturates = 1U << 19,
};

enum class Pipe : U8 { kNone, kTensor, kMufu, kAlu, kImad };
inline constexpr int kPipes = 5;

// What tools/estimator knows of an instruction.
struct Listed {
  std::string opcode;
  std::string operands;
  std::string guard;
  int target;  // of a jump
  int stall;
  int writes;  // scoreboards, or -1
  int reads;
  Mask waits;
  Pipe pipe;
  double pipe_cycles;
  double shared_cycles;  // if they do not depend on addresses
  U32 flops;
};

struct Instruction : Listed {
  Op op = Op::kUnknown;
  U32 modifiers = 0;
  Predicate condition;
  std::vector<Value> values;  // the result first
  std::vector<Predicate> results;
  std::vector<Predicate> predicates;
  std::vector<Address> addresses;
  int bytes = 4;  // that a lane moves, or that its result has
  bool is_uniform = false;

  bool is(Modifier modifier) const { return (modifiers & modifier) != 0; }
  bool mentions(std::string_view text) const { return opcode.find(text) != std::string::npos; }
  bool only_computes() const { return op < Op::kSpecial; }
  bool steers() const { return op >= Op::kBranch; }
};

struct Code {
  // Constant bank 0 holds the kernel's argument, and others its literals. One that is empty is not known.
  Code(const std::vector<Listed>& listing, std::vector<std::string> constant_banks);

  U32 bank_word(std::size_t bank, U64 offset) const;

  std::vector<std::string> banks;
  std::vector<Instruction> instructions;
  std::vector<Row> constants;
};

// One warp's.
class Registers {
 public:
  explicit Registers(const Code& code) : constants_(code.constants.data()) {}

  const Row& operator[](int row) const { return row < kWritableRows ? rows_[row] : constants_[row - kWritableRows]; }
  U64 pair(const Value& value, int lane) const {
    return (*this)[value.row][lane] | U64{(*this)[value.high][lane]} << 32;
  }
  Mask truth(const Predicate& predicate) const;

  void write(int row, const Row& values, Mask lanes);
  void write(const Predicate& predicate, Mask truth, Mask lanes);
  void fill(int row, U32 value, Mask lanes);
  void clear(int first_row, int count, Mask lanes);

 private:
  const Row* constants_;
  std::array<Row, kWritableRows> rows_{};
  std::array<Mask, 16> predicates_{};
};

// Runs an instruction that only computes. Products of tensor cores and values of under 32 bits are zeros.
void compute(const Instruction& instruction, Registers& registers, Mask lanes);

}  // namespace kernelgen::tracer
