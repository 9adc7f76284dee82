// Comparing and selecting.

#include "runtime/sim/isa/float_math.h"
#include "runtime/sim/isa/lanewise.h"

namespace kernelgen::sim {
namespace {

// A comparison is the set of outcomes for which it holds.
enum Outcome : U8 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

struct Relation {
  std::string_view name;
  U32 outcomes;
};

constexpr auto kRelations = std::to_array<Relation>({
    {"eq", kEqual},
    {"ne", kLess | kGreater},
    {"lt", kLess},
    {"le", kLess | kEqual},
    {"gt", kGreater},
    {"ge", kGreater | kEqual},
    {"lo", kLess},
    {"ls", kLess | kEqual},
    {"hi", kGreater},
    {"hs", kGreater | kEqual},
    {"equ", kEqual | kUnordered},
    {"neu", kLess | kGreater | kUnordered},
    {"ltu", kLess | kUnordered},
    {"leu", kLess | kEqual | kUnordered},
    {"gtu", kGreater | kUnordered},
    {"geu", kGreater | kEqual | kUnordered},
    {"num", kLess | kEqual | kGreater},
    {"nan", kUnordered},
});

U32 take_relation(Decoder& decoder) {
  for (const Relation& relation : kRelations) {
    if (decoder.accept(relation.name)) return relation.outcomes;
  }
  decoder.reject("the comparison is missing or unknown");
}

template <class T>
U32 holds(U32 outcomes, T a, T b) {
  const U32 outcome = (a < b ? kLess : 0) | (a == b ? kEqual : 0) | (a > b ? kGreater : 0);
  return (outcomes & (outcome == 0 ? U32{kUnordered} : outcome)) != 0 ? 1 : 0;
}

// Where a comparison's two bits go. The second is the upper element's result, or the first's complement.
struct Delivery {
  U32 true_bits = 1;
  U8 destinations = 1;
  bool packs_pair = false;
  U8 combination = 0;  // with the last operand, as a truth table indexed by 2 * predicate + result; 0 for none

  bool is_plain() const { return true_bits == 1 && destinations == 1 && combination == 0; }

  [[gnu::noinline]] void operator()(RegisterFile& registers, const Operand* operands, const Lanes<U32>& results,
                                    Mask lanes) const {
    const Mask predicate = combination != 0 ? registers.truth(operands[destinations + 2]) : 0;
    std::array<Lanes<U32>, 2> values{};
    for (const int lane : Members(lanes)) {
      for (int index = 0; index < 2; ++index) {
        const U32 result = results[lane] >> index & 1;
        const U32 combined = combination != 0 ? combination >> (2 * (predicate >> lane & 1) + result) & 1 : result;
        values[index][lane] = combined * true_bits;
      }
      if (packs_pair) values[0][lane] |= values[1][lane] << 16;
    }
    for (int index = 0; index < destinations; ++index) registers.write(operands[index], values[index], lanes);
  }
};

template <class T, class Compare>
void emit(Decoder& decoder, Delivery delivery, Compare compare) {
  decoder.emit(Action::vectorized([=](Warp& warp, const Operand* operands, Mask lanes) {
    const Lanes<U32> results = compute_lanes<U32, T, T>(warp.registers(), operands + delivery.destinations, compare);
    if (delivery.is_plain()) return warp.registers().write(operands[0], results, lanes);
    delivery(warp.registers(), operands, results, lanes);
  }));
}

void emit_for_halves(Decoder& decoder, const Type& type, Delivery delivery, U32 outcomes, bool flushes) {
  if (type.format == &kBfloat) decoder.needs(90);
  emit<U32>(decoder, delivery, [&type, outcomes, flushes](U32 a, U32 b) {
    const auto value = [&](U32 pair, int index) {
      const U64 bits = type.element(pair, index);
      return type.format->decode(flushes ? type.format->flush_subnormal(bits) : bits);
    };
    const U32 first = holds(outcomes, value(a, 0), value(b, 0));
    return type.elements == 1 ? 2 - first : first | holds(outcomes, value(a, 1), value(b, 1)) << 1;
  });
}

U8 take_combination(Decoder& decoder) {
  if (decoder.accept("and")) return 0b1000;
  if (decoder.accept("or")) return 0b1110;
  return decoder.accept("xor") ? 0b0110 : 0;
}

void decode_comparison(Decoder& decoder, const Type& type, Delivery delivery) {
  const U32 outcomes = take_relation(decoder);
  const bool flushes = type.is_float() && decoder.accept("ftz");
  delivery.combination = take_combination(decoder);
  decoder.source(type.bits);
  decoder.source(type.bits);
  if (delivery.combination != 0) decoder.condition();
  const auto compare = [outcomes](auto a, auto b) { return 2 - holds(outcomes, a, b); };
  if (!type.is_float()) return with_integer(decoder, type, [&]<class T>(T) { emit<T>(decoder, delivery, compare); });
  if (type.name == "f64") return emit<double>(decoder, delivery, compare);
  if (type.element_bits() == 16) return emit_for_halves(decoder, type, delivery, outcomes, flushes);
  if (type.name != "f32") decoder.reject("this type cannot be compared");
  emit<float>(decoder, delivery,
              [=, flush = Flush<float>(flushes)](float a, float b) { return compare(flush(a), flush(b)); });
}

void decode_set_predicate(Decoder& decoder) {
  const int destinations = decoder.open_group() == 1 ? 1 : 2;
  for (int index = 0; index < destinations; ++index) decoder.destination(1);
  decode_comparison(decoder, decoder.type(), {.destinations = static_cast<U8>(destinations)});
}

void decode_set(Decoder& decoder) {
  const Type& result = decoder.type({"u16", "s16", "u32", "s32", "f32", "f16", "bf16", "f16x2", "bf16x2"});
  const Type& type = decoder.type();
  const U64 true_bits = result.is_float() ? result.format->encode(1) : low_bits(result.bits / type.elements);
  decoder.destination(result.bits);
  decode_comparison(decoder, type, {.true_bits = static_cast<U32>(true_bits), .packs_pair = type.elements == 2});
}

void decode_select(Decoder& decoder) {
  with_unsigned(decoder, decoder.type(), [&]<class T>(T) {
    take_operands<T, T, T, bool>(decoder);
    decoder.emit(Action::vectorized(lanewise_body<WordOf<T>, WordOf<T>, WordOf<T>, U32>(
        [](WordOf<T> a, WordOf<T> b, WordOf<T> predicate) { return b ^ ((a ^ b) & (0 - (predicate & 1))); })));
  });
}

void decode_select_by_sign(Decoder& decoder) {
  with_unsigned(decoder, decoder.type(), [&]<class T>(T) {
    const bool by_float = decoder.type({"s32", "f32"}).is_float();
    lanewise_scalar<T, T, T, S32>(decoder, [by_float, flush = Flush<float>(decoder.accept("ftz"))](T a, T b, S32 c) {
      return (by_float ? flush(std::bit_cast<float>(c)) >= 0 : c >= 0) ? a : b;
    });
  });
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"setp", decode_set_predicate},
    {"set", decode_set},
    {"selp", decode_select},
    {"slct", decode_select_by_sign},
});

}  // namespace

Opcodes comparison_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
