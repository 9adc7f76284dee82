// Logic, shifts and bit fields.

#include <algorithm>
#include <functional>

#include "runtime/sim/isa/lanewise.h"

namespace kernelgen::sim {
namespace {

// Logic needs no more of a type than the width of its row.
template <class Operation, class... Words>
void logic(Decoder& decoder, int bits) {
  decoder.destination(bits);
  for (std::size_t source = 1; source < sizeof...(Words); ++source) decoder.source(bits);
  decoder.emit(Action::vectorized(lanewise_body<Words...>(Operation{})));
}

int logic_bits(Decoder& decoder) { return decoder.type({"pred", "b16", "b32", "b64"}).bits; }

template <class Operation>
void decode_logic(Decoder& decoder) {
  const int bits = logic_bits(decoder);
  bits == 64 ? logic<Operation, U64, U64, U64>(decoder, bits) : logic<Operation, U32, U32, U32>(decoder, bits);
}

void decode_not(Decoder& decoder) {
  const int bits = logic_bits(decoder);
  bits == 64 ? logic<std::bit_not<>, U64, U64>(decoder, bits) : logic<std::bit_not<>, U32, U32>(decoder, bits);
}

void decode_is_zero(Decoder& decoder) {
  with_unsigned(decoder, decoder.type({"b16", "b32", "b64"}),
                [&]<class T>(T) { lanewise_scalar<T, T>(decoder, [](T a) { return a == 0; }); });
}

void decode_truth_table(Decoder& decoder) {
  decoder.type({"b32"});
  take_operands<U32, U32, U32, U32>(decoder);
  const U32 table = static_cast<U32>(decoder.literal());
  decoder.emit(Action::vectorized(lanewise_body<U32, U32, U32, U32>([table](U32 a, U32 b, U32 c) {
    const auto entry = [table](int index) { return 0 - (table >> index & 1); };
    const auto pick = [](U32 mask, U32 ones, U32 zeros) { return (mask & ones) | (~mask & zeros); };
    const auto half = [&](int base) {
      return pick(b, pick(c, entry(base + 3), entry(base + 2)), pick(c, entry(base + 1), entry(base)));
    };
    return pick(a, half(4), half(0));
  })));
}

void decode_shift_left(Decoder& decoder) {
  with_unsigned(decoder, decoder.type({"b16", "b32", "b64"}), [&]<class T>(T) {
    lanewise<T, T, U32>(decoder, [](WordOf<T> a, WordOf<T> count) { return count < kBitsOf<T> ? a << count : 0; });
  });
}

void decode_shift_right(Decoder& decoder) {
  with_integer(decoder, decoder.type(), [&]<class T>(T) {
    lanewise<T, T, U32>(decoder, [](T a, U32 count) {
      const U32 limited = count < kBitsOf<T> ? count : kBitsOf<T> - 1;
      return std::is_signed_v<T> || count < kBitsOf<T> ? a >> limited : 0;
    });
  });
}

// .clamp limits a count to 32, where .wrap takes it modulo 32.
auto take_count_limit(Decoder& decoder) {
  const bool wraps = decoder.choose({"wrap", "clamp"}) == "wrap";
  return [wraps](U32 count) { return wraps ? count & 31 : std::min(count, 32U); };
}

void decode_funnel_shift(Decoder& decoder) {
  const bool left = decoder.choose({"l", "r"}) == "l";
  const auto limit = take_count_limit(decoder);
  decoder.type({"b32"});
  lanewise_scalar<U32, U32, U32, U32>(decoder, [=](U64 low, U64 high, U32 count) {
    return (high << 32 | low) >> (left ? 32 - limit(count) : limit(count));
  });
}

void decode_mask(Decoder& decoder) {
  const auto limit = take_count_limit(decoder);
  decoder.type({"b32"});
  lanewise_scalar<U32, U32, U32>(decoder, [=](U32 start, U32 width) { return low_bits(limit(width)) << limit(start); });
}

U64 extract(U64 value, int bits, bool is_signed, U32 start, U32 length) {
  if (length == 0) return 0;
  const U32 available = std::min<U32>(length, std::max(bits - static_cast<int>(start), 0));
  const U64 field = available == 0 ? 0 : value >> start & low_bits(available);
  const bool negative = is_signed && (value >> std::min<U32>(start + length - 1, bits - 1) & 1) != 0;
  return negative ? field | ~low_bits(available) : field;
}

void decode_extend(Decoder& decoder) {
  const auto limit = take_count_limit(decoder);
  const bool is_signed = decoder.type({"u32", "s32"}).is_signed();
  lanewise_scalar<U32, U32, U32>(decoder, [=](U32 a, U32 width) { return extract(a, 32, is_signed, 0, limit(width)); });
}

void decode_extract(Decoder& decoder) {
  const Type& type = decoder.type({"u32", "s32", "u64", "s64"});
  with_unsigned(decoder, type, [&]<class T>(T) {
    lanewise_scalar<T, T, U32, U32>(decoder, [is_signed = type.is_signed()](T a, U32 start, U32 length) {
      return extract(a, kBitsOf<T>, is_signed, start & 0xff, length & 0xff);
    });
  });
}

void decode_insert(Decoder& decoder) {
  with_unsigned(decoder, decoder.type({"b32", "b64"}), [&]<class T>(T) {
    lanewise_scalar<T, T, T, U32, U32>(decoder, [](U64 field, U64 base, U32 position, U32 length) {
      const U32 start = position & 0xff;
      if (start >= kBitsOf<T>) return base;
      const U64 mask = low_bits(length & 0xff) << start;
      return (base & ~mask) | (field << start & mask);
    });
  });
}

U32 permute(U32 low, U32 high, U32 selectors) {
  const auto byte = [=](int index) {
    const U32 selector = selectors >> (4 * index);
    const U32 picked = ((selector & 4) != 0 ? high : low) >> (selector & 3) * 8 & 0xff;
    return ((selector & 8) != 0 ? (0 - (picked >> 7)) & 0xff : picked) << (8 * index);
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

void decode_permute(Decoder& decoder) {
  struct Mode {
    std::string_view name;
    U64 selectors;  // 16 bits for each value of the operand's low two bits
  };
  constexpr std::array kModes = {Mode{"f4e", 0x6543'5432'4321'3210}, Mode{"b4e", 0x0123'7012'6701'5670},
                                 Mode{"rc8", 0x3333'2222'1111'0000}, Mode{"ecl", 0x3333'3222'3211'3210},
                                 Mode{"ecr", 0x3210'2210'1110'0000}, Mode{"rc16", 0x3232'1010'3232'1010}};
  decoder.type({"b32"});
  for (const Mode& mode : kModes) {
    if (!decoder.accept(mode.name)) continue;
    return lanewise_scalar<U32, U32, U32, U32>(decoder, [selectors = mode.selectors](U32 a, U32 b, U32 c) {
      return permute(a, b, static_cast<U32>(selectors >> (c & 3) * 16));
    });
  }
  lanewise<U32, U32, U32, U32>(decoder, [](U32 a, U32 b, U32 c) { return permute(a, b, c); });
}

void decode_count(Decoder& decoder) {
  const bool zeros = decoder.name() == "clz";
  with_unsigned(decoder, decoder.type({"b32", "b64"}), [&]<class T>(T) {
    lanewise_scalar<U32, T>(decoder, [zeros](T a) { return zeros ? std::countl_zero(a) : std::popcount(a); });
  });
}

void decode_reverse(Decoder& decoder) {
  with_unsigned(decoder, decoder.type({"b32", "b64"}), [&]<class T>(T) {
    lanewise_scalar<T, T>(decoder, [](U64 a) {
      U64 reversed = 0;
      for (int index = 0; index < kBitsOf<T>; ++index) reversed = reversed << 1 | (a >> index & 1);
      return reversed;
    });
  });
}

void decode_find_leading(Decoder& decoder) {
  const bool as_shift = decoder.accept("shiftamt");
  const Type& type = decoder.type({"u32", "s32", "u64", "s64"});
  with_unsigned(decoder, type, [&]<class T>(T) {
    lanewise_scalar<U32, T>(decoder, [as_shift, is_signed = type.is_signed()](T a) {
      const int zeros = is_signed && std::countl_zero(a) == 0 ? std::countl_one(a) : std::countl_zero(a);
      if (zeros == kBitsOf<T>) return -1;
      return as_shift ? zeros : kBitsOf<T> - 1 - zeros;
    });
  });
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"and", decode_logic<std::bit_and<>>},
    {"or", decode_logic<std::bit_or<>>},
    {"xor", decode_logic<std::bit_xor<>>},
    {"not", decode_not},
    {"cnot", decode_is_zero},
    {"lop3", decode_truth_table},
    {"shl", decode_shift_left},
    {"shr", decode_shift_right},
    {"shf", decode_funnel_shift},
    {"bmsk", decode_mask},
    {"szext", decode_extend},
    {"bfe", decode_extract},
    {"bfi", decode_insert},
    {"prmt", decode_permute},
    {"popc", decode_count},
    {"clz", decode_count},
    {"brev", decode_reverse},
    {"bfind", decode_find_leading},
});

}  // namespace

Opcodes bit_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
