// Arithmetic on f32, f32x2 and f64. The .approx functions are more exact here than on a GPU.

#include <cfenv>
#include <functional>

#include "runtime/sim/isa/float_math.h"
#include "runtime/sim/isa/lanewise.h"

namespace kernelgen::sim {
namespace {

template <class T, std::size_t>
using Repeated = T;

struct Modifiers {
  bool flush = false;
  bool saturate = false;
  Rounding rounding = Rounding::kNearestEven;
};

// The body reads and writes registers in memory, which the compiler cannot move across the two calls.
template <class Body>
auto rounded(Rounding rounding, Body body) {
  constexpr std::array kHostModes = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  return
      [mode = kHostModes[static_cast<std::size_t>(rounding)], body](Warp& warp, const Operand* operands, Mask lanes) {
        std::fesetround(mode);
        body(warp, operands, lanes);
        std::fesetround(FE_TONEAREST);
      };
}

template <class T, class Function>
auto with_modifiers(Modifiers modifiers, Function function) {
  return [flush = Flush<T>(modifiers.flush), saturates = modifiers.saturate, function](auto... sources) {
    const T result = flush(function(flush(sources)...));
    return saturates ? saturate(result) : canonical(result);
  };
}

template <class T, std::size_t kSources, class Function>
void emit(Decoder& decoder, Rounding rounding, Function function) {
  [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    take_operands<T, Repeated<T, kIndex>...>(decoder);
    const auto body = lanewise_body<T, Repeated<T, kIndex>...>(function);
    decoder.emit(rounding == Rounding::kNearestEven ? Action::vectorized(body)
                                                    : Action::plain(rounded(rounding, body)));
  }(std::make_index_sequence<kSources>{});
}

template <std::size_t kSources, class Function>
void emit_scalar(Decoder& decoder, Modifiers modifiers, Function function) {
  const Rounding rounding = modifiers.rounding;
  if (decoder.type({"f32", "f64"}).bits == 64) {
    emit<double, kSources>(decoder, rounding, with_modifiers<double>(modifiers, function));
  } else if (modifiers.flush || modifiers.saturate) {
    emit<float, kSources>(decoder, rounding, with_modifiers<float>(modifiers, function));
  } else {
    emit<float, kSources>(decoder, rounding, [function](auto... sources) { return canonical(function(sources...)); });
  }
}

struct FusedMultiplyAdd {
  template <class T>
  T operator()(T a, T b, T c) const {
    return std::fma(a, b, c);
  }
};

template <class Operation, std::size_t kSources>
void decode_arithmetic(Decoder& decoder) {
  const Modifiers modifiers{decoder.accept("ftz"), decoder.accept("sat"),
                            decoder.rounding().value_or(Rounding::kNearestEven)};
  if (!decoder.accept("f32x2")) return emit_scalar<kSources>(decoder, modifiers, Operation{});
  decoder.needs(100);
  emit<U64, kSources>(
      decoder, modifiers.rounding, [one = with_modifiers<float>(modifiers, Operation{})](auto... pairs) {
        return to_word(one(from_word<float>(pairs)...)) | U64{to_word(one(from_word<float>(pairs >> 32)...))} << 32;
      });
}

// For div, rcp and sqrt, which are either rounded or approximate.
Modifiers take_precision(Decoder& decoder) {
  const std::optional<Rounding> rounding = decoder.rounding();
  if (!rounding) decoder.choose({"approx", "full"});
  return {.flush = decoder.accept("ftz"), .rounding = rounding.value_or(Rounding::kNearestEven)};
}

void decode_divide(Decoder& decoder) {
  if (!decoder.accept("approx")) return emit_scalar<2>(decoder, take_precision(decoder), std::divides{});
  decoder.type({"f32"});
  // The hardware multiplies by a reciprocal, which is zero for a huge divisor.
  const auto divide = [](float a, float b) { return std::fabs(b) > 0x1p126F ? a * std::copysign(0.0F, b) : a / b; };
  lanewise<float, float, float>(decoder, with_modifiers<float>({.flush = decoder.accept("ftz")}, divide));
}

void decode_reciprocal(Decoder& decoder) {
  emit_scalar<1>(decoder, take_precision(decoder), [](auto a) { return 1 / a; });
}

void decode_square_root(Decoder& decoder) {
  emit_scalar<1>(decoder, take_precision(decoder), [](auto a) { return std::sqrt(a); });
}

void decode_reciprocal_root(Decoder& decoder) {
  decoder.expect("approx");
  emit_scalar<1>(decoder, {.flush = decoder.accept("ftz")},
                 []<class T>(T a) { return static_cast<T>(1 / std::sqrt(static_cast<double>(a))); });
}

Modifiers take_approximation(Decoder& decoder) {
  decoder.expect("approx");
  decoder.type({"f32"});
  return {.flush = decoder.accept("ftz")};
}

void decode_exponential(Decoder& decoder) {
  const Flush<float> flush(take_approximation(decoder).flush);
  lanewise<float, float>(decoder, [flush](float a) { return canonical(flush(power_of_two(a))); });
}

void approximate(Decoder& decoder, double (*function)(double)) {
  const auto narrowed = [function](float a) { return static_cast<float>(function(a)); };
  lanewise_scalar<float, float>(decoder, with_modifiers<float>(take_approximation(decoder), narrowed));
}

void decode_negate(Decoder& decoder) { emit_scalar<1>(decoder, {.flush = decoder.accept("ftz")}, std::negate{}); }

void decode_absolute(Decoder& decoder) {
  emit_scalar<1>(decoder, {.flush = decoder.accept("ftz")}, [](auto a) { return std::fabs(a); });
}

void decode_copy_sign(Decoder& decoder) {
  const auto copy = [](auto sign, auto magnitude) { return std::copysign(magnitude, sign); };
  if (decoder.type({"f32", "f64"}).bits == 64) return lanewise_scalar<double, double, double>(decoder, copy);
  lanewise<float, float, float>(decoder, copy);
}

template <bool kMaximum>
void decode_extreme_of_three(Decoder& decoder, Modifiers modifiers, bool prefer_nan) {
  decoder.needs(100);
  decoder.type({"f32"});
  const U32 kept = decoder.accept("abs") ? 0x7fff'ffff : 0xffff'ffff;
  lanewise<float, float, float, float>(
      decoder, with_modifiers<float>(modifiers, [=](float a, float b, float c) {
        const auto input = [kept](float value) { return from_word<float>(to_word(value) & kept); };
        return extreme<kMaximum>(extreme<kMaximum>(input(a), input(b), prefer_nan), input(c), prefer_nan);
      }));
}

template <bool kMaximum>
void decode_extreme(Decoder& decoder) {
  const Modifiers modifiers{.flush = decoder.accept("ftz")};
  const bool prefer_nan = decoder.accept("NaN");
  if (decoder.operands_left() == 4) return decode_extreme_of_three<kMaximum>(decoder, modifiers, prefer_nan);
  if (decoder.accept("xorsign")) {
    decoder.expect("abs");
    decoder.needs(86);
    decoder.type({"f32"});
    const auto pick = [prefer_nan](float a, float b) { return extreme_magnitude<kMaximum>(a, b, prefer_nan); };
    return lanewise_scalar<float, float, float>(decoder, with_modifiers<float>(modifiers, pick));
  }
  if (prefer_nan)
    return emit_scalar<2>(decoder, modifiers, [](auto a, auto b) { return extreme<kMaximum>(a, b, true); });
  emit_scalar<2>(decoder, modifiers, [](auto a, auto b) { return extreme<kMaximum>(a, b, false); });
}

void decode_classify(Decoder& decoder) {
  const std::string_view test = decoder.choose({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  const auto holds = [test](auto a) {
    if (test == "finite") return std::isfinite(a);
    if (test == "infinite") return std::isinf(a);
    if (test == "normal") return std::isnormal(a) || a == 0;
    if (test == "subnormal") return std::fpclassify(a) == FP_SUBNORMAL;
    return std::isnan(a) == (test == "notanumber");
  };
  if (decoder.type({"f32", "f64"}).bits == 64) return lanewise_scalar<bool, double>(decoder, holds);
  lanewise_scalar<bool, float>(decoder, holds);
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"add", decode_arithmetic<std::plus<>, 2>},
    {"sub", decode_arithmetic<std::minus<>, 2>},
    {"mul", decode_arithmetic<std::multiplies<>, 2>},
    {"fma", decode_arithmetic<FusedMultiplyAdd, 3>},
    {"mad", decode_arithmetic<FusedMultiplyAdd, 3>},
    {"div", decode_divide},
    {"rcp", decode_reciprocal},
    {"sqrt", decode_square_root},
    {"rsqrt", decode_reciprocal_root},
    {"ex2", decode_exponential},
    {"lg2", [](Decoder& decoder) { approximate(decoder, [](double a) { return std::log2(a); }); }},
    {"sin", [](Decoder& decoder) { approximate(decoder, [](double a) { return std::sin(a); }); }},
    {"cos", [](Decoder& decoder) { approximate(decoder, [](double a) { return std::cos(a); }); }},
    {"tanh", [](Decoder& decoder) { approximate(decoder, [](double a) { return std::tanh(a); }); }},
    {"neg", decode_negate},
    {"abs", decode_absolute},
    {"copysign", decode_copy_sign},
    {"min", decode_extreme<false>},
    {"max", decode_extreme<true>},
    {"testp", decode_classify},
});

}  // namespace

Opcodes float_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
