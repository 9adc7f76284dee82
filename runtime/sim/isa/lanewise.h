#pragma once

#include <utility>

#include "runtime/sim/isa/decoder.h"
#include "runtime/sim/machine/warp.h"

// Instructions that compute each lane's result from the same lane's sources. Inactive lanes are computed too and then
// dropped, so a function must be harmless for any input.
namespace kernelgen::sim {

template <class T>
using WordOf = std::conditional_t<sizeof(T) == 8, U64, U32>;

template <class T>
inline constexpr int kBitsOf = std::is_same_v<T, bool> ? 1 : 8 * sizeof(T);

template <class T>
T from_word(WordOf<T> word) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<T>(word);
  } else {
    return static_cast<T>(std::is_same_v<T, bool> ? word & 1 : word);
  }
}

template <class T>
WordOf<T> to_word(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<WordOf<T>>(value);
  } else {
    return static_cast<WordOf<T>>(value);
  }
}

template <class Result, class... Sources, class Function>
[[gnu::always_inline]] inline Lanes<WordOf<Result>> compute_lanes(RegisterFile& registers, const Operand* sources,
                                                                  const Function function) {
  return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    Lanes<WordOf<Result>> results;
    // Otherwise GCC adds a scalar copy of each loop, in case the results overlap a register.
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int lane = 0; lane < kWarpSize; ++lane) {
      results[lane] = to_word(
          static_cast<Result>(function(from_word<Sources>(registers.row<WordOf<Sources>>(sources[kIndex])[lane])...)));
    }
    return results;
  }(std::index_sequence_for<Sources...>{});
}

template <class Result, class... Sources, class Function>
auto lanewise_body(Function function) {
  return [function](Warp& warp, const Operand* operands, Mask lanes) {
    RegisterFile& registers = warp.registers();
    registers.write(operands[0], compute_lanes<Result, Sources...>(registers, operands + 1, function), lanes);
  };
}

template <class Result, class... Sources>
void take_operands(Decoder& decoder) {
  decoder.destination(kBitsOf<Result>);
  (decoder.source(kBitsOf<Sources>), ...);
}

template <class Result, class... Sources, class Function>
void lanewise(Decoder& decoder, Function function) {
  take_operands<Result, Sources...>(decoder);
  decoder.emit(Action::vectorized(lanewise_body<Result, Sources...>(function)));
}

// For functions that gain nothing from vector units, which saves compiling them twice.
template <class Result, class... Sources, class Function>
void lanewise_scalar(Decoder& decoder, Function function) {
  take_operands<Result, Sources...>(decoder);
  decoder.emit(Action::plain(lanewise_body<Result, Sources...>(function)));
}

// These call `visit` with a value of the C++ type that matches `type`.

template <class Visitor>
void with_unsigned(const Decoder& decoder, const Type& type, Visitor visit) {
  if (type.bits == 16) return visit(U16{});
  if (type.bits == 32) return visit(U32{});
  if (type.bits == 64) return visit(U64{});
  decoder.reject("expected a type of 16, 32 or 64 bits");
}

template <class Visitor>
void with_integer(const Decoder& decoder, const Type& type, Visitor visit) {
  with_unsigned(decoder, type,
                [&]<class T>(T value) { type.is_signed() ? visit(std::make_signed_t<T>{}) : visit(value); });
}

}  // namespace kernelgen::sim
