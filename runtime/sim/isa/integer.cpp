// Integer arithmetic. It wraps, so most of it is done on unsigned types.

#include <algorithm>
#include <limits>

#include "runtime/sim/isa/lanewise.h"

namespace kernelgen::sim {
namespace {

template <class T>
using UnsignedDouble = std::conditional_t<sizeof(T) == 2, U32, std::conditional_t<sizeof(T) == 4, U64, __uint128_t>>;

// The whole product. Converting a signed factor extends its sign.
template <class T>
UnsignedDouble<T> product(T a, T b) {
  return static_cast<UnsignedDouble<T>>(a) * static_cast<UnsignedDouble<T>>(b);
}

template <class T>
WordOf<T> high_product(T a, T b) {
  return static_cast<WordOf<T>>(product(a, b) >> kBitsOf<T>);
}

S32 saturated(S64 value) {
  return static_cast<S32>(std::clamp<S64>(value, std::numeric_limits<S32>::min(), std::numeric_limits<S32>::max()));
}

const Type& integer_type(Decoder& decoder) { return decoder.type({"u16", "u32", "u64", "s16", "s32", "s64"}); }

struct CarryChain {
  const Type* type;
  bool subtracts;
  bool multiplies;
  bool high;
  bool reads_carry;
  bool writes_carry;

  U64 multiply(U64 a, U64 b) const {
    if (type->bits == 32) return type->extend(a) * type->extend(b) >> (high ? 32 : 0);
    if (!high) return a * b;
    return type->is_signed() ? high_product(static_cast<S64>(a), static_cast<S64>(b)) : high_product(a, b);
  }

  // The operands are d, a, [b,] c, the carry that is read and, if there is one, the carry that is written.
  void operator()(Warp& warp, const Operand* operands, Mask lanes) const {
    RegisterFile& registers = warp.registers();
    const Operand* addend = operands + (multiplies ? 3 : 2);
    Lanes<U64> values = registers.read_any(operands[1]);
    const Lanes<U64> factors = registers.read_any(operands[2]);
    const Lanes<U64> addends = registers.read_any(addend[0]);
    Lanes<U32> carries = registers.row(addend[1]);
    for (const int lane : Members(lanes)) {
      const __uint128_t left =
          (multiplies ? multiply(values[lane], factors[lane]) : values[lane]) & low_bits(type->bits);
      const __uint128_t right = __uint128_t{addends[lane]} + (carries[lane] & 1);
      const __uint128_t sum = subtracts ? left - right : left + right;
      values[lane] = static_cast<U64>(sum);
      carries[lane] = static_cast<U32>(sum >> type->bits) & 1;
    }
    registers.write_any(operands[0], values, lanes);
    if (writes_carry) registers.write(addend[2], carries, lanes);
  }
};

void decode_carry_chain(Decoder& decoder, bool writes_carry) {
  const bool multiplies = decoder.name().starts_with("mad");
  const CarryChain chain{.type = &decoder.type({"u32", "s32", "u64", "s64"}),
                         .subtracts = decoder.name().starts_with("sub"),
                         .multiplies = multiplies,
                         .high = multiplies && decoder.choose({"hi", "lo"}) == "hi",
                         .reads_carry = decoder.name().ends_with('c'),
                         .writes_carry = writes_carry};
  decoder.destination(chain.type->bits);
  for (int source = 0; source < (multiplies ? 3 : 2); ++source) decoder.source(chain.type->bits);
  chain.reads_carry ? decoder.carry_flag(false) : decoder.constant(0);
  if (writes_carry) decoder.carry_flag(true);
  decoder.emit(Action::plain(chain));
}

void decode_with_carry(Decoder& decoder) { decode_carry_chain(decoder, decoder.accept("cc")); }

template <int kSign>
void decode_add(Decoder& decoder) {
  if (decoder.accept("cc")) return decode_carry_chain(decoder, true);
  if (decoder.accept("sat")) {
    decoder.type({"s32"});
    return lanewise_scalar<S32, S32, S32>(decoder, [](S64 a, S64 b) { return saturated(a + kSign * b); });
  }
  with_unsigned(decoder, integer_type(decoder),
                [&]<class T>(T) { lanewise<T, T, T>(decoder, [](T a, T b) { return kSign > 0 ? a + b : a - b; }); });
}

// `mul` is `mad` with nothing to add.
template <class Result, class T, class Product>
void multiply_and_add(Decoder& decoder, Product multiply) {
  if (decoder.name().starts_with("mul")) return lanewise<Result, T, T>(decoder, multiply);
  lanewise<Result, T, T, Result>(decoder, [multiply](T a, T b, Result c) { return multiply(a, b) + c; });
}

void decode_multiply(Decoder& decoder) {
  if (decoder.name() == "mad" && decoder.accept("cc")) return decode_carry_chain(decoder, true);
  const std::string_view part = decoder.choose({"lo", "hi", "wide"});
  const Type& type = integer_type(decoder);
  if (part == "lo") {
    return with_unsigned(decoder, type, [&]<class T>(T) {
      multiply_and_add<T, T>(decoder, [](WordOf<T> a, WordOf<T> b) { return a * b; });
    });
  }
  with_integer(decoder, type, [&]<class T>(T) {
    if (part == "hi") {
      multiply_and_add<std::make_unsigned_t<T>, T>(decoder, [](T a, T b) { return high_product(a, b); });
    } else if constexpr (sizeof(T) < 8) {
      multiply_and_add<UnsignedDouble<T>, T>(decoder, [](T a, T b) { return product(a, b); });
    } else {
      decoder.reject(".wide takes 16 or 32 bits");
    }
  });
}

void decode_multiply24(Decoder& decoder) {
  const int shift = decoder.choose({"lo", "hi"}) == "hi" ? 16 : 0;
  const U64 sign = decoder.type({"u32", "s32"}).is_signed() ? 1 << 23 : 0;
  multiply_and_add<U32, U32>(decoder, [=](U32 a, U32 b) {
    return (((a & 0xffffff) ^ sign) - sign) * (((b & 0xffffff) ^ sign) - sign) >> shift;
  });
}

// Dividing by zero is unspecified in PTX, and gives all ones here.
void decode_divide(Decoder& decoder) {
  const bool remainder = decoder.name() == "rem";
  with_integer(decoder, integer_type(decoder), [&]<class T>(T) {
    lanewise_scalar<T, T, T>(decoder, [remainder](T a, T b) -> WordOf<T> {
      if (b == 0) return ~WordOf<T>{0};
      if (std::is_signed_v<T> && b == static_cast<T>(-1)) return remainder ? 0 : 0 - to_word(a);
      return remainder ? a % b : a / b;
    });
  });
}

template <bool kAbsolute>
void decode_negate(Decoder& decoder) {
  with_unsigned(decoder, decoder.type({"s16", "s32", "s64"}), [&]<class T>(T) {
    lanewise<T, T>(decoder, [](T a) -> T { return kAbsolute && a >> (kBitsOf<T> - 1) == 0 ? a : 0 - a; });
  });
}

template <bool kMaximum>
void decode_extreme(Decoder& decoder) {
  const auto pick = [](auto a, auto b) { return (a < b) == kMaximum ? b : a; };
  if (decoder.accept("relu")) {
    decoder.needs(90);
    decoder.type({"s32"});
    return lanewise<S32, S32, S32>(decoder, [pick](S32 a, S32 b) { return std::max(pick(a, b), 0); });
  }
  with_integer(decoder, integer_type(decoder), [&]<class T>(T) { lanewise<T, T, T>(decoder, pick); });
}

void decode_sum_of_difference(Decoder& decoder) {
  with_integer(decoder, integer_type(decoder), [&]<class T>(T) {
    lanewise_scalar<T, T, T, T>(
        decoder, [](T a, T b, T c) { return to_word(c) + to_word(std::max(a, b)) - to_word(std::min(a, b)); });
  });
}

void decode_byte_dot_product(Decoder& decoder) {
  const Type* left = find_type(decoder.type({"u32", "s32"}).is_signed() ? "s8" : "u8");
  const Type* right = find_type(decoder.type({"u32", "s32"}).is_signed() ? "s8" : "u8");
  lanewise_scalar<U32, U32, U32, U32>(decoder, [=](U32 a, U32 b, U64 sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += left->extend(a >> shift) * right->extend(b >> shift);
    return sum;
  });
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"add", decode_add<1>},
    {"sub", decode_add<-1>},
    {"mul", decode_multiply},
    {"mad", decode_multiply},
    {"mul24", decode_multiply24},
    {"mad24", decode_multiply24},
    {"addc", decode_with_carry},
    {"subc", decode_with_carry},
    {"madc", decode_with_carry},
    {"div", decode_divide},
    {"rem", decode_divide},
    {"neg", decode_negate<false>},
    {"abs", decode_negate<true>},
    {"min", decode_extreme<false>},
    {"max", decode_extreme<true>},
    {"sad", decode_sum_of_difference},
    {"dp4a", decode_byte_dot_product},
});

}  // namespace

Opcodes integer_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
