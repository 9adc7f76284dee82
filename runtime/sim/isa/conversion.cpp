// cvt: one exact path for all pairs of types, and vectorised ones for what inner loops use.

#include "runtime/sim/isa/float_math.h"
#include "runtime/sim/isa/lanewise.h"

namespace kernelgen::sim {
namespace {

struct Conversion {
  const Type* to;
  const Type* from;
  Rounding rounding = Rounding::kNearestEven;
  bool to_whole = false;  // .rni and its kin
  bool flushes = false;
  bool saturates = false;
  bool relu = false;
  bool finite = false;

  bool is_plain() const {
    return rounding == Rounding::kNearestEven && !to_whole && !flushes && !saturates && !relu && !finite;
  }
  bool is(std::string_view to_name, std::string_view from_name) const {
    return to->name == to_name && from->name == from_name;
  }
  int sources() const { return to->elements / from->elements; }
  U64 highest() const { return low_bits(to->bits - (to->is_signed() ? 1 : 0)); }
  U64 lowest() const { return to->is_signed() ? ~highest() : 0; }

  double round_to_whole(double value) const {
    if (rounding == Rounding::kTowardZero) return std::trunc(value);
    if (rounding == Rounding::kDown) return std::floor(value);
    return rounding == Rounding::kUp ? std::ceil(value) : std::nearbyint(value);
  }

  U64 float_to_integer(double whole) const {
    if (std::isnan(whole)) return from->bits == 64 || to->bits == 64 ? to->extend(U64{1} << (to->bits - 1)) : 0;
    if (whole >= static_cast<double>(highest())) return highest();
    if (whole <= static_cast<double>(static_cast<S64>(lowest()))) return lowest();
    return whole < 0 ? static_cast<U64>(static_cast<S64>(whole)) : static_cast<U64>(whole);
  }

  U64 from_float(U64 bits) const {
    double value = from->format->decode(flushes && from->format == &kSingle ? kSingle.flush_subnormal(bits) : bits);
    if (to_whole) value = round_to_whole(value);
    if (!to->is_float()) return float_to_integer(value);
    if (saturates) value = saturate(value);
    if (relu && value <= 0) value = 0;
    const U64 result = to->format->encode(value, rounding, finite);
    if (to->format == &kTensorFloat) return result << (kSingle.mantissa_bits - kTensorFloat.mantissa_bits);
    return flushes && to->format == &kSingle ? kSingle.flush_subnormal(result) : result;
  }

  U64 from_integer(U64 value) const {
    const bool negative = from->is_signed() && static_cast<S64>(value) < 0;
    if (!to->is_float())
      return negative ? std::max(static_cast<S64>(value), static_cast<S64>(lowest())) : std::min(value, highest());
    if (saturates) return to->format->encode(negative || value == 0 ? 0 : 1);
    return to->format->encode_scaled(negative, negative ? 0 - value : value, 0, rounding, false);
  }

  U64 convert(U64 bits) const { return from->is_float() ? from_float(bits) : from_integer(from->extend(bits)); }

  // Of two sources, the first becomes the upper element.
  void operator()(Warp& warp, const Operand* operands, Mask lanes) const {
    const Lanes<U64> upper = warp.registers().read_any(operands[1]);
    Lanes<U64> values = warp.registers().read_any(operands[sources()]);
    for (const int lane : Members(lanes)) {
      values[lane] = convert(from->element(values[lane], 0));
      if (to->elements == 2)
        values[lane] |= convert(from->element(upper[lane], from->elements - 1)) << to->element_bits();
    }
    warp.registers().write_any(operands[0], values, lanes);
  }
};

Action resize_integer(const Type& to, const Type& from) {
  return Action::vectorized([&to, &from](Warp& warp, const Operand* operands, Mask lanes) {
    const Type source = from;
    const Type result = to;
    Lanes<U64> values = warp.registers().read_any(operands[1]);
    for (U64& value : values) value = result.extend(source.extend(value));
    warp.registers().write_any(operands[0], values, lanes);
  });
}

template <class Result, class... Sources, class Function>
Action fast(Function function) {
  return Action::vectorized(lanewise_body<Result, Sources...>(function));
}

U32 e4m3_to_half(U32 bits) { return float_to_half(e4m3_to_float(bits)); }

// These take registers of at most 32 bits.
std::optional<Action> fast_action(const Conversion& c) {
  if (c.is("f32", "f16")) return fast<float, U32>([](U32 a) { return canonical(half_to_float(a)); });
  if (c.is("f32", "bf16")) return fast<float, U32>([](U32 a) { return canonical(bfloat_to_float(a)); });
  if (c.is("f32", "s32")) return fast<float, S32>([](S32 a) { return a; });
  if (c.is("f16", "f32")) return fast<U32, float>([](float a) { return float_to_half(a); });
  if (c.is("bf16", "f32")) return fast<U32, float>([](float a) { return float_to_bfloat(a); });
  if (c.is("f16x2", "e4m3x2"))
    return fast<U32, U32>([](U32 a) { return e4m3_to_half(a >> 8) << 16 | e4m3_to_half(a); });
  if (c.is("f16x2", "f32")) {
    return fast<U32, float, float>([](float a, float b) { return float_to_half(a) << 16 | float_to_half(b); });
  }
  if (c.is("bf16x2", "f32")) {
    return fast<U32, float, float>([](float a, float b) { return float_to_bfloat(a) << 16 | float_to_bfloat(b); });
  }
  return std::nullopt;
}

void take_rounding(Decoder& decoder, Conversion& conversion) {
  constexpr std::array kWholeModes = {"rni", "rzi", "rmi", "rpi"};
  for (std::size_t mode = 0; mode < kWholeModes.size() && conversion.from->is_float(); ++mode) {
    if (!decoder.accept(kWholeModes[mode])) continue;
    conversion.rounding = static_cast<Rounding>(mode);
    conversion.to_whole = true;
    return;
  }
  if (conversion.to->is_float()) {
    conversion.rounding =
        decoder.accept("rna") ? Rounding::kNearestAway : decoder.rounding().value_or(Rounding::kNearestEven);
  } else if (conversion.from->is_float()) {
    decoder.reject("expected the modifier .rni, .rzi, .rmi or .rpi");
  }
}

int least_capability(const Conversion& c) {
  const auto involves = [&](const FloatFormat& format) { return c.to->format == &format || c.from->format == &format; };
  if (involves(kE4m3) || involves(kE5m2)) return 89;
  if (involves(kTensorFloat) && c.rounding != Rounding::kNearestAway) return c.finite ? 100 : 90;
  return involves(kBfloat) && !involves(kSingle) ? 90 : 80;
}

void decode_conversion(Decoder& decoder) {
  Conversion conversion{.to = &decoder.type(), .from = &decoder.type()};
  const Type& to = *conversion.to;
  const Type& from = *conversion.from;
  if (conversion.sources() == 0 || to.bits == 1 || from.bits == 1) decoder.reject("there is no such conversion");
  take_rounding(decoder, conversion);
  conversion.flushes = decoder.accept("ftz");
  conversion.saturates = decoder.accept("sat");
  conversion.relu = decoder.accept("relu");
  conversion.finite = decoder.accept("satfinite");
  if (to.is_float() && to.element_bits() == 8 && !conversion.finite) decoder.expect("satfinite");
  decoder.needs(least_capability(conversion));

  bool narrow = decoder.register_bits() <= 32;
  decoder.destination(to.bits, Decoder::Fit::kOrWider);
  for (int source = 0; source < conversion.sources(); ++source) {
    narrow &= decoder.register_bits() <= 32;
    decoder.source(from.bits, Decoder::Fit::kOrWider);
  }
  if (!to.is_float() && !from.is_float() && !conversion.saturates) return decoder.emit(resize_integer(to, from));
  const std::optional<Action> quick = narrow && conversion.is_plain() ? fast_action(conversion) : std::nullopt;
  decoder.emit(quick.value_or(Action::plain(conversion)));
}

constexpr auto kOpcodes = std::to_array<Opcode>({{"cvt", decode_conversion}});

}  // namespace

Opcodes conversion_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
