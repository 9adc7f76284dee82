// Arithmetic on f16, bf16 and their pairs. It is done in fp32 in such a way that only the last rounding counts.

#include <functional>

#include "runtime/sim/isa/float_math.h"
#include "runtime/sim/isa/lanewise.h"

namespace kernelgen::sim {
namespace {

template <std::size_t>
using Pair = U32;

struct Modifiers {
  bool flush = false;
  bool saturate = false;
  bool relu = false;
};

template <bool kBrain, class Function>
auto on_elements(Modifiers modifiers, Function function) {
  const U32 kept_of_subnormal = modifiers.flush ? 0x8000 : 0xffff;
  const float low = modifiers.relu || modifiers.saturate ? 0 : -std::numeric_limits<float>::infinity();
  const float high = modifiers.saturate ? 1 : std::numeric_limits<float>::infinity();
  return [=](auto... sources) {
    const auto flush = [=](U32 bits) {
      return (bits & (kBrain ? 0x7f80 : 0x7c00)) == 0 ? bits & kept_of_subnormal : bits;
    };
    const float exact = function((kBrain ? bfloat_to_float(flush(sources)) : half_to_float(flush(sources)))...);
    const float floored = exact <= low ? low : exact;
    const float result = high == 1 ? saturate(exact) : floored;
    return flush(kBrain ? float_to_bfloat(result) : float_to_half(result));
  };
}

// A single value is computed as a pair whose upper half nobody reads.
template <bool kBrain, std::size_t... kIndex, class Function>
Action on_pairs(Modifiers modifiers, std::index_sequence<kIndex...> /*sources*/, Function function) {
  const auto one = on_elements<kBrain>(modifiers, function);
  return Action::vectorized(lanewise_body<U32, Pair<kIndex>...>(
      [one](auto... pairs) { return one(pairs...) | one((pairs >> 16)...) << 16; }));
}

template <std::size_t kSources, class Function>
void emit(Decoder& decoder, int bfloat_capability, Modifiers modifiers, Function function) {
  const Type& type = decoder.type({"f16", "f16x2", "bf16", "bf16x2"});
  decoder.destination(type.bits);
  for (std::size_t source = 0; source < kSources; ++source) decoder.source(type.bits);
  constexpr std::make_index_sequence<kSources> kIndices;
  if (type.format == &kHalf) return decoder.emit(on_pairs<false>(modifiers, kIndices, function));
  decoder.needs(bfloat_capability);
  decoder.emit(on_pairs<true>(modifiers, kIndices, function));
}

template <class Operation>
void decode_arithmetic(Decoder& decoder) {
  decoder.accept("rn");
  emit<2>(decoder, 90, {decoder.accept("ftz"), decoder.accept("sat")}, Operation{});
}

// Rounds to odd: an inexact result gets an odd mantissa, so that rounding it again is like rounding once.
float multiply_add_to_odd(float a, float b, float c) {
  const double product = static_cast<double>(a) * b;
  const double sum = product + c;
  const double addend_part = sum - product;
  const double sum_error = (product - (sum - addend_part)) + (c - addend_part);
  const auto nearest = static_cast<float>(sum);
  const double error = (sum - nearest) + sum_error;
  const U32 bits = to_word(nearest);
  if (!std::isfinite(nearest) || error == 0 || bits % 2 == 1) return nearest;
  return from_word<float>(std::signbit(error) == std::signbit(nearest) ? bits + 1 : bits - 1);
}

void decode_multiply_add(Decoder& decoder) {
  decoder.expect("rn");
  emit<3>(decoder, 80, {decoder.accept("ftz"), decoder.accept("sat"), decoder.accept("relu")},
          [](float a, float b, float c) { return multiply_add_to_odd(a, b, c); });
}

void decode_sign(Decoder& decoder) {
  const bool negates = decoder.name() == "neg";
  emit<1>(decoder, 80, {decoder.accept("ftz")}, [negates](float a) { return negates ? -a : std::fabs(a); });
}

template <bool kMaximum>
void decode_extreme(Decoder& decoder) {
  const bool prefer_nan = decoder.accept("NaN");
  const bool by_magnitude = decoder.accept("xorsign");
  if (by_magnitude) {
    decoder.expect("abs");
    decoder.needs(86);
  }
  emit<2>(decoder, 80, {decoder.accept("ftz")}, [=](float a, float b) {
    return by_magnitude ? extreme_magnitude<kMaximum>(a, b, prefer_nan) : extreme<kMaximum>(a, b, prefer_nan);
  });
}

void decode_approximation(Decoder& decoder) {
  decoder.expect("approx");
  emit<1>(decoder, 90, {decoder.accept("ftz")}, [exponential = decoder.name() == "ex2"](float a) {
    return exponential ? power_of_two(a) : static_cast<float>(std::tanh(static_cast<double>(a)));
  });
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"add", decode_arithmetic<std::plus<>>},
    {"sub", decode_arithmetic<std::minus<>>},
    {"mul", decode_arithmetic<std::multiplies<>>},
    {"fma", decode_multiply_add},
    {"neg", decode_sign},
    {"abs", decode_sign},
    {"min", decode_extreme<false>},
    {"max", decode_extreme<true>},
    {"ex2", decode_approximation},
    {"tanh", decode_approximation},
});

}  // namespace

Opcodes half_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
