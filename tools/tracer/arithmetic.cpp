// The instructions that only compute. Integers are exact. Floats need only be good enough to steer a kernel, and to
// seed the compiler's integer divisions.

#include <algorithm>
#include <cmath>

#include "support/error.h"
#include "tools/tracer/code.h"

namespace kernelgen::tracer {
namespace {

float as_float(U32 bits) { return std::bit_cast<float>(bits); }
U32 as_bits(float value) { return std::bit_cast<U32>(value); }

template <class Function>
Row each_lane(Function function) {
  Row row;
  for (int lane = 0; lane < kWarpSize; ++lane) row[lane] = static_cast<U32>(function(lane));
  return row;
}

template <class Function>
Mask lanes_where(Function function) {
  Mask mask = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) mask |= function(lane) ? sim::kLaneBits[lane] : 0;
  return mask;
}

// Bit 4 a + 2 b + c of the table is the result.
U32 look_up(U32 table, U32 a, U32 b, U32 c) {
  const auto entry = [&](int index) { return -(table >> index & 1); };
  const auto pick = [](U32 by, U32 zero, U32 one) { return (by & one) | (~by & zero); };
  return pick(a, pick(b, pick(c, entry(0), entry(1)), pick(c, entry(2), entry(3))),
              pick(b, pick(c, entry(4), entry(5)), pick(c, entry(6), entry(7))));
}

// What an adder takes for an operand: a negation is an inversion and a carry.
U64 addend(U32 word, const Value& value) {
  return U64{value.negated || value.inverted ? ~word : word} + (value.negated ? 1 : 0);
}

class Computation {
 public:
  Computation(const Instruction& instruction, Registers& registers, Mask lanes)
      : in_(instruction), registers_(registers), lanes_(instruction.is_uniform ? kAllLanes : lanes) {}

  void run();

 private:
  const Row& raw(int index) const { return registers_[in_.values[index].row]; }
  Mask truth(int index) const { return registers_.truth(in_.predicates[index]); }
  void put(const Row& row) { registers_.write(in_.values[0].row, row, lanes_); }
  void put_all(U32 word) { registers_.fill(in_.values[0].row, word, lanes_); }
  void put_truth(std::size_t index, Mask mask) {
    if (index < in_.results.size()) registers_.write(in_.results[index], mask, lanes_);
  }
  void put_pairs(const sim::Lanes<U64>& pairs) {
    put(each_lane([&](int lane) { return pairs[lane]; }));
    registers_.write(in_.values[0].high, each_lane([&](int lane) { return pairs[lane] >> 32; }), lanes_);
  }

  Row integers(int index) const {
    const Value& value = in_.values[index];
    const Row& row = raw(index);
    const U32 flip = value.negated || value.inverted ? ~0U : 0, carry = value.negated ? 1 : 0;
    return each_lane([&](int lane) { return (row[lane] ^ flip) + carry; });
  }

  // With its sign bit flipped, an unsigned number compares as a signed one.
  U32 bias() const { return in_.is(kUnsigned) ? 1U << 31 : 0; }

  U64 wide(int index, int lane) const {
    const Value& value = in_.values[index];
    const U64 pair = registers_.pair(value, lane);
    return value.negated ? -pair : value.inverted ? ~pair : pair;
  }

  Row floats(int index) const {
    const Row& row = raw(index);
    const U32 keep = in_.values[index].absolute ? ~0U >> 1 : ~0U, flip = in_.values[index].negated ? 1U << 31 : 0;
    return each_lane([&](int lane) { return (row[lane] & keep) ^ flip; });
  }

  bool has_carries() const { return !in_.results.empty() || in_.is(kExtended); }
  U32 carry_in(int lane) const {
    U32 carry = 0;
    for (const Predicate& predicate : in_.predicates) carry += has(registers_.truth(predicate), lane) ? 1 : 0;
    return carry;
  }

  template <class Sum>
  void put_with_carries(Sum sum_of) {
    sim::Lanes<U64> sums;
    for (int lane = 0; lane < kWarpSize; ++lane) sums[lane] = sum_of(lane) + carry_in(lane);
    put(each_lane([&](int lane) { return sums[lane]; }));
    put_truth(0, lanes_where([&](int lane) { return sums[lane] >> 32 >= 1; }));
    put_truth(1, lanes_where([&](int lane) { return sums[lane] >> 32 >= 2; }));
  }

  void add() {
    const bool has_third = in_.values.size() > 3;
    if (in_.is(kWide)) {
      sim::Lanes<U64> sums;
      for (int lane = 0; lane < kWarpSize; ++lane) sums[lane] = wide(1, lane) + wide(2, lane) + wide(3, lane);
      return put_pairs(sums);
    }
    if (has_carries()) {
      const auto term = [&](int index, int lane) { return addend(raw(index)[lane], in_.values[index]); };
      return put_with_carries([&](int lane) { return term(1, lane) + term(2, lane) + term(3, lane); });
    }
    const Row a = integers(1), b = integers(2), c = has_third ? integers(3) : Row{};
    put(each_lane([&](int lane) { return a[lane] + b[lane] + c[lane]; }));
  }

  void multiply_add() {
    const Row a = integers(1), b = integers(2);
    if (!in_.is(kWide) && !in_.is(kHigh)) {
      const Row c = integers(3);
      const Mask carries = in_.is(kExtended) ? truth(0) : 0;
      return put(each_lane([&](int lane) { return a[lane] * b[lane] + c[lane] + (has(carries, lane) ? 1 : 0); }));
    }
    sim::Lanes<U64> sums;
    Mask carries = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const U64 product =
          in_.is(kUnsigned) ? U64{a[lane]} * b[lane] : S64{static_cast<S32>(a[lane])} * static_cast<S32>(b[lane]);
      sums[lane] = product + wide(3, lane) + carry_in(lane);
      carries |= sums[lane] < product ? bit(lane) : 0;
    }
    put_truth(0, carries);
    in_.is(kHigh) ? put(each_lane([&](int lane) { return sums[lane] >> 32; })) : put_pairs(sums);
  }

  void shift_add() {
    const U32 shift = registers_[in_.values.back().row][0];
    const Row &a = raw(1), &b = raw(2), &c = raw(3);
    put_with_carries([&](int lane) {
      const U64 pair = in_.is(kSignExtended) ? S64{static_cast<S32>(a[lane])} : U64{c[lane]} << 32 | a[lane];
      return addend(pair << shift >> (in_.is(kHigh) ? 32 : 0), in_.values[1]) + addend(b[lane], in_.values[2]);
    });
  }

  void funnel_shift() {
    const Row &low = raw(1), &counts = raw(2), &high = raw(3);
    const U32 width = in_.is(kWide) ? 64 : 32;
    put(each_lane([&](int lane) {
      const U32 count = in_.is(kWraps) ? counts[lane] % width : std::min({counts[lane], width, 63U});
      const U64 pair = U64{high[lane]} << 32 | low[lane];
      const U64 shifted = in_.is(kLeft)       ? pair << count
                          : in_.is(kUnsigned) ? pair >> count
                                              : static_cast<S64>(pair) >> count;
      const bool empties = counts[lane] >= 64 && width == 64 && !in_.is(kWraps) && in_.is(kUnsigned);
      return empties ? 0 : in_.is(kHigh) ? shifted >> 32 : shifted;
    }));
  }

  void logic() {
    const Row &a = raw(1), &b = raw(2), &c = raw(3);
    const U32 table = raw(4)[0];
    const Row result = each_lane([&](int lane) { return look_up(table, a[lane], b[lane], c[lane]); });
    if (!in_.results.empty()) {
      const Mask any = lanes_where([&](int lane) { return result[lane] != 0; });
      put_truth(0, in_.mentions("PAND") ? any & truth(0) : any | truth(0));
    }
    put(result);
  }

  void permute() {
    const Row &a = raw(1), &choices = raw(2), &b = raw(3);
    put(each_lane([&](int lane) {
      const U64 pair = U64{b[lane]} << 32 | a[lane];
      U32 word = 0;
      for (int byte = 0; byte < 4 && pair != 0; ++byte) {
        const U32 choice = choices[lane] >> 4 * byte, picked = pair >> 8 * (choice & 7) & 0xff;
        word |= ((choice & 8) != 0 ? (picked >> 7) * 0xff : picked) << 8 * byte;
      }
      return word;
    }));
  }

  void put_comparison(Mask less, Mask equal, Mask greater) {
    Mask holds = (in_.is(kLess) ? less : 0) | (in_.is(kEqual) ? equal : 0) | (in_.is(kGreater) ? greater : 0);
    if (in_.is(kUnordered)) holds |= ~(less | equal | greater);
    if (in_.is(kExtended)) holds = (holds & ~equal) | (truth(1) & equal);
    const Mask other = truth(0);
    const auto joined = [&](Mask own) { return in_.is(kOr) ? own | other : in_.is(kXor) ? own ^ other : own & other; };
    put_truth(0, joined(holds));
    put_truth(1, joined(~holds));
  }

  template <class Number>
  void compare(const Row& a, const Row& b, U32 flip) {
    const auto number = [&](U32 word) { return std::bit_cast<Number>(word ^ flip); };
    put_comparison(lanes_where([&](int lane) { return number(a[lane]) < number(b[lane]); }),
                   lanes_where([&](int lane) { return number(a[lane]) == number(b[lane]); }),
                   lanes_where([&](int lane) { return number(a[lane]) > number(b[lane]); }));
  }

  void min_max() {
    Row result = integers(1);
    const Mask takes_least = truth(0);
    for (int index = 2; index < std::ssize(in_.values); ++index) {
      const Row other = integers(index);
      result = each_lane([&](int lane) {
        if (in_.op == Op::kAddMinMax && index == 2) return result[lane] + other[lane];
        const bool is_less = static_cast<S32>(result[lane] ^ bias()) < static_cast<S32>(other[lane] ^ bias());
        return is_less == has(takes_least, lane) ? result[lane] : other[lane];
      });
    }
    put(each_lane([&](int lane) { return in_.is(kRelu) && result[lane] >> 31 != 0 ? 0 : result[lane]; }));
  }

  void bits() {
    const Row a = integers(1), b = in_.values.size() > 2 ? raw(2) : Row{};
    const auto apply = [&](auto function) { put(each_lane([&](int lane) { return function(a[lane], b[lane]); })); };
    if (in_.mentions("IABS")) return apply([](U32 x, U32) { return x >> 31 != 0 ? -x : x; });
    if (in_.mentions("POPC")) return apply([](U32 x, U32) { return std::popcount(x); });
    if (in_.mentions("BMSK")) return apply([](U32 at, U32 width) { return sim::low_bits(width) << std::min(at, 32U); });
    if (in_.mentions("BREV"))
      return apply([](U32 x, U32) { return lanes_where([&](int at) { return has(x, 31 - at); }); });
    if (in_.mentions("SGXT")) {
      return apply([&](U32 x, U32 width) {
        const U64 kept = sim::low_bits(width);
        return !in_.is(kUnsigned) && (x & ~(kept >> 1) & kept) != 0 ? x | ~kept : x & kept;
      });
    }
    const bool from_top = in_.mentions(".SH");
    apply([&](U32 x, U32) { return x == 0 ? -1 : from_top ? std::countl_zero(x) : 31 - std::countl_zero(x); });
  }

  void move_predicates() {
    const int first = in_.is_uniform ? kFirstUniformPredicate : 0;
    const U32 chosen = registers_[in_.values.back().row][0];
    const int shift = in_.op == Op::kToPredicates ? 8 * in_.values[1].byte
                      : in_.mentions(".B")        ? 8 * (in_.opcode.back() - '0')
                                                  : 0;
    Row row = raw(in_.op == Op::kToPredicates ? 1 : 2);
    for (const int index : Members(chosen & 0x7f)) {
      const Predicate predicate{first + index};
      if (in_.op == Op::kToPredicates) {
        registers_.write(predicate, lanes_where([&](int lane) { return has(row[lane], shift + index); }), lanes_);
      } else {
        const Mask mask = registers_.truth(predicate);
        row = each_lane(
            [&](int lane) { return (row[lane] & ~bit(shift + index)) | (mask >> lane & 1) << (shift + index); });
      }
    }
    if (in_.op == Op::kToRegister) put(row);
  }

  template <class Function>
  void on_floats(Function function) {
    const Row a = floats(1), b = floats(2), c = in_.values.size() > 3 ? floats(3) : Row{};
    Row result = each_lane(
        [&](int lane) { return as_bits(function(as_float(a[lane]), as_float(b[lane]), as_float(c[lane]), lane)); });
    if (in_.is(kSaturates))
      result = each_lane([&](int lane) { return as_bits(std::fmin(std::fmax(as_float(result[lane]), 0.F), 1.F)); });
    put(result);
  }

  float rounded(float x) const {
    return in_.is(kUp)          ? std::ceil(x)
           : in_.is(kDown)      ? std::floor(x)
           : in_.is(kTruncates) ? std::trunc(x)
                                : std::rint(x);
  }

  float special_function(float x) const {
    if (in_.mentions("EX2")) return std::exp2(x);
    if (in_.mentions("RCP")) return 1 / x;
    if (in_.mentions("LG2")) return std::log2(x);
    if (in_.mentions("RSQ")) return 1 / std::sqrt(x);
    if (in_.mentions("SQRT")) return std::sqrt(x);
    if (in_.mentions("TANH")) return std::tanh(x);
    if (in_.mentions("FRND")) return rounded(x);
    refuse("cannot trace {}", in_.opcode);
  }

  void special_functions() {
    const Row a = floats(1);
    Row result;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      result[lane] =
          lane > 0 && a[lane] == a[lane - 1] ? result[lane - 1] : as_bits(special_function(as_float(a[lane])));
    }
    put(result);
  }

  void to_float() {
    put(each_lane([&](int lane) {
      const U64 word = in_.is(kWide)       ? wide(1, lane)
                       : in_.is(kUnsigned) ? S64{raw(1)[lane]}
                                           : static_cast<S32>(raw(1)[lane]);
      const double exact = in_.is(kUnsigned) ? static_cast<double>(word) : static_cast<double>(static_cast<S64>(word));
      const auto nearest = static_cast<float>(exact);
      return as_bits(in_.is(kUp) && nearest < exact ? std::nextafter(nearest, INFINITY) : nearest);
    }));
  }

  void to_integer() {
    const Row a = floats(1);
    const double range = std::ldexp(1, (in_.is(kWide) ? 64 : 32) - (in_.is(kUnsigned) ? 0 : 1));
    sim::Lanes<U64> words;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const double x = std::isnan(as_float(a[lane])) ? 0 : rounded(as_float(a[lane]));
      const double within = std::clamp(x, in_.is(kUnsigned) ? 0 : -range, std::nextafter(range, 0));
      words[lane] = within < 0 ? static_cast<S64>(within) : static_cast<U64>(within);
    }
    in_.is(kWide) ? put_pairs(words) : put(each_lane([&](int lane) { return words[lane]; }));
  }

  void shuffle() {
    const Row &a = raw(1), &b = raw(2), &c = raw(3);
    Mask valid = 0;
    put(each_lane([&](int lane) {
      const int step = static_cast<int>(b[lane] & 31), segment = static_cast<int>(c[lane] >> 8 & 31);
      const int limit = (lane & segment) | (static_cast<int>(c[lane] & 31) & ~segment);
      const int source = in_.is(kUp)     ? lane - step
                         : in_.is(kDown) ? lane + step
                         : in_.is(kXor)  ? lane ^ step
                                         : (lane & segment) | (step & ~segment);
      const bool is_valid = in_.is(kUp) ? source >= limit : source <= limit;
      valid |= is_valid ? bit(lane) : 0;
      return a[is_valid ? source : lane];
    }));
    put_truth(0, valid);
  }

  void vote() {
    const Mask ballot = registers_.truth(in_.results.back()) & lanes_;
    const bool holds = in_.is(kAny) ? ballot != 0 : ballot == lanes_ || (in_.is(kEqual) && ballot == 0);
    if (!in_.values.empty()) put_all(ballot);
    put_truth(0, holds ? kAllLanes : 0);
  }

  void across_lanes() {
    const Row& a = raw(1);
    if (in_.is(kAny)) {
      return put(each_lane([&](int own) { return lanes_ & lanes_where([&](int lane) { return a[lane] == a[own]; }); }));
    }
    const U32 flip = in_.mentions("S32") ? 1U << 31 : 0;
    const bool sums = in_.mentions("SUM"), least = in_.mentions("MIN"), most = in_.mentions("MAX");
    U32 total = a[first_of(lanes_)];
    for (const int lane : Members(lanes_ & (lanes_ - 1))) {
      const U32 x = a[lane];
      if (least || most) {
        total = ((x ^ flip) < (total ^ flip)) == least ? x : total;
      } else {
        total = sums ? total + x : in_.is(kOr) ? total | x : in_.is(kXor) ? total ^ x : total & x;
      }
    }
    put_all(total);
  }

  // Its predicate tells which lanes hold another value.
  void to_uniform() {
    const Row& a = raw(1);
    const U32 first = a[first_of(lanes_)];
    put_all(first);
    if (in_.results.empty()) return;
    const Mask before = in_.is(kOr) ? registers_.truth(in_.results[0]) : 0;
    put_truth(0, before | lanes_where([&](int lane) { return a[lane] != first; }));
  }

  void move() {
    const Row& row = raw(1);
    const int unused = in_.bytes < 4 ? 32 - 8 * in_.bytes : 0;
    if (in_.bytes == 8) registers_.write(in_.values[0].high, registers_[in_.values[1].high], lanes_);
    put(each_lane([&](int lane) {
      const U32 top = row[lane] << unused;
      return in_.is(kSignExtended) ? static_cast<U32>(static_cast<S32>(top) >> unused) : top >> unused;
    }));
  }

  void select() {
    const Row a = floats(1), b = floats(2);
    const Mask takes_first = truth(0);
    put(each_lane([&](int lane) { return (takes_first & sim::kLaneBits[lane]) != 0 ? a[lane] : b[lane]; }));
  }

  void float_min_max() {
    const Mask takes_least = truth(0);
    on_floats([&](float a, float b, float, int lane) {
      return std::isnan(b) || (!std::isnan(a) && (a < b) == ((takes_least & sim::kLaneBits[lane]) != 0)) ? a : b;
    });
  }

  void predicate_logic() {
    const Mask a = truth(0), b = truth(1), c = truth(2);
    for (const int index : {0, 1}) put_truth(index, look_up(raw(index)[0], a, b, c));
  }

  const Instruction& in_;
  Registers& registers_;
  Mask lanes_;
};

void Computation::run() {
  switch (in_.op) {
      // clang-format off
    case Op::kZero: return registers_.clear(in_.values[0].row, in_.bytes == 8 ? 2 : 1, lanes_);
    case Op::kMma: return registers_.clear(in_.values[0].row, 4, lanes_);
    case Op::kMov: return move();
    case Op::kIadd: return add();
    case Op::kImad: return multiply_add();
    case Op::kLea: return shift_add();
    case Op::kLop3: return logic();
    case Op::kShf: return funnel_shift();
    case Op::kPrmt: return permute();
    case Op::kSel: return select();
    case Op::kIsetp: return compare<S32>(raw(0), raw(1), bias());
    case Op::kFsetp: return compare<float>(floats(0), floats(1), 0);
    case Op::kMinMax: case Op::kAddMinMax: return min_max();
    case Op::kBits: return bits();
    case Op::kPlop3: return predicate_logic();
    case Op::kToRegister: case Op::kToPredicates: return move_predicates();
    case Op::kFadd: return on_floats([](float a, float b, float, int) { return a + b; });
    case Op::kFmul: return on_floats([](float a, float b, float, int) { return a * b; });
    case Op::kFfma: return on_floats([](float a, float b, float c, int) { return static_cast<float>(double{a} * b + c); });
    case Op::kFmnmx: return float_min_max();
    case Op::kMufu: return special_functions();
    case Op::kToFloat: return to_float();
    case Op::kToInteger: return to_integer();
    case Op::kShfl: return shuffle();
    case Op::kVote: return vote();
    case Op::kAcrossLanes: return across_lanes();
    case Op::kToUniform: return to_uniform();
    case Op::kElect: put_all(first_of(lanes_)); return put_truth(0, bit(first_of(lanes_)));
    case Op::kSetTrue: return put_truth(0, kAllLanes);
    case Op::kSetFalse: return put_truth(0, 0);
    default: return;
      // clang-format on
  }
}

}  // namespace

void compute(const Instruction& instruction, Registers& registers, Mask lanes) {
  Computation(instruction, registers, lanes).run();
}

}  // namespace kernelgen::tracer
