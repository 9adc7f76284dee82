#pragma once

#include "runtime/sim/isa/decoder.h"
#include "runtime/sim/isa/tensor_core.h"
#include "runtime/sim/machine/register_file.h"

// The operands of tensor cores. Every fragment register is an 8-row tile: four neighbouring lanes hold one row.
namespace kernelgen::sim {

// An input type. magnitudes() gives a register's elements without their signs, two at a time in 16 bits each.
struct HalfElements {
  static constexpr int kPerRegister = 2;
  static constexpr FloatFormat kFormat = kHalf;
  static float get(U32 word, int index) { return half_to_float(word >> (16 * index)); }
  static U32 magnitudes(U32 word, int /*pair*/) { return word & 0x7fff'7fff; }
};

struct BfloatElements {
  static constexpr int kPerRegister = 2;
  static constexpr FloatFormat kFormat = kBfloat;
  static float get(U32 word, int index) { return bfloat_to_float(word >> (16 * index)); }
  static U32 magnitudes(U32 word, int /*pair*/) { return word & 0x7fff'7fff; }
};

// Each is paired with a zero. Its magnitude is cut to bf16's, but never to zero.
struct TensorFloatElements {
  static constexpr int kPerRegister = 1;
  static constexpr FloatFormat kFormat = kBfloat;
  static float get(U32 word, int index) { return index == 0 ? std::bit_cast<float>(word & 0xffff'e000) : 0; }
  static U32 magnitudes(U32 word, int /*pair*/) { return (word >> 16 & 0x7fff) | ((word & 0xe000) != 0 ? 1 : 0); }
};

struct E4m3Elements {
  static constexpr int kPerRegister = 4;
  static constexpr FloatFormat kFormat = kE4m3;
  static float get(U32 word, int index) { return e4m3_to_float(word >> (8 * index)); }
  static U32 magnitudes(U32 word, int pair) {
    return (word >> (16 * pair) & 0x7f) | (word >> (16 * pair) & 0x7f00) << 8;
  }
};

// Eight lanes of a register, or a row of the accumulator: its even columns, which one register holds, then its odd
// ones.
using Eight = float __attribute__((vector_size(32), aligned(4)));

inline Eight* eights(void* words) { return static_cast<Eight*>(words); }

// B's register holds a column in four neighbouring lanes. This puts its words in the order of the accumulator's rows.
inline void by_rows(const Eight* columns, Eight* rows) {
  const Eight low_front = __builtin_shufflevector(columns[0], columns[1], 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight low_back = __builtin_shufflevector(columns[2], columns[3], 0, 8, 1, 9, 4, 12, 5, 13);
  const Eight high_front = __builtin_shufflevector(columns[0], columns[1], 2, 10, 3, 11, 6, 14, 7, 15);
  const Eight high_back = __builtin_shufflevector(columns[2], columns[3], 2, 10, 3, 11, 6, 14, 7, 15);
  rows[0] = __builtin_shufflevector(low_front, low_back, 0, 1, 8, 9, 4, 5, 12, 13);
  rows[1] = __builtin_shufflevector(low_front, low_back, 2, 3, 10, 11, 6, 7, 14, 15);
  rows[2] = __builtin_shufflevector(high_front, high_back, 0, 1, 8, 9, 4, 5, 12, 13);
  rows[3] = __builtin_shufflevector(high_front, high_back, 2, 3, 10, 11, 6, 7, 14, 15);
}

// Turns eight lanes of two accumulator registers into two rows, or back.
inline void exchange_halves(const Eight& first, const Eight& second, Eight& low, Eight& high) {
  low = __builtin_shufflevector(first, second, 0, 1, 2, 3, 8, 9, 10, 11);
  high = __builtin_shufflevector(first, second, 4, 5, 6, 7, 12, 13, 14, 15);
}

// How many Factors one register makes.
template <class Elements>
inline constexpr std::size_t kPairs = (Elements::kPerRegister + 1) / 2;

// An operand's eight rows or columns, for the two steps of 16 bytes along k that an instruction has at most.
template <class Elements>
using Unpacked = std::array<Factors, 2 * kPairs<Elements>>;

// Turns the magnitudes of eight lanes into Factors' exponents.
template <class Elements>
void code_exponents(const U32* magnitudes, U16* exponents) {
  using Shorts = S16 __attribute__((vector_size(32), aligned(2)));
  constexpr FloatFormat kFormat = Elements::kFormat;
  constexpr S16 kInfinity = ((1 << kFormat.exponent_bits) - 1) << kFormat.mantissa_bits;
  constexpr S16 kLargest = kInfinity + (kFormat.has_infinity ? 0 : (1 << kFormat.mantissa_bits) - 1) - 1;
  constexpr S16 kOffset = Factors::kBias - ((1 << (kFormat.exponent_bits - 1)) - 1);
  const Shorts size = *reinterpret_cast<const Shorts*>(magnitudes);
  const Shorts field = size >> kFormat.mantissa_bits;
  const Shorts least = Shorts{} + 1;
  const Shorts finite = ((field > least ? field : least) + kOffset) & (size > 0);
  *reinterpret_cast<Shorts*>(exponents) = finite | ((size > kLargest) & Factors::kNotFinite);
}

template <class Elements>
void unpack(const Lanes<U32>& __restrict words, std::size_t step, Unpacked<Elements>& __restrict operand) {
#pragma GCC unroll 2
  for (int pair = 0; pair < static_cast<int>(kPairs<Elements>); ++pair) {
    Factors& factors = operand[step * kPairs<Elements> + pair];
#pragma GCC unroll 4
    for (std::size_t first = 0; first < kWarpSize; first += 8) {
      std::array<U32, 8> part;
      for (std::size_t lane = 0; lane < part.size(); ++lane) {
        const U32 word = words[first + lane];
        factors.values[0][first + lane] = Elements::get(word, 2 * pair);
        factors.values[1][first + lane] = Elements::get(word, 2 * pair + 1);
        part[lane] = Elements::magnitudes(word, pair);
      }
      code_exponents<Elements>(part.data(), &factors.exponents[2 * first]);
    }
  }
}

template <class Elements>
void unpack_right(Lanes<U32>& columns, std::size_t step, Unpacked<Elements>& operand) {
  Lanes<U32> words;
  by_rows(eights(&columns), eights(&words));
  unpack<Elements>(words, step, operand);
}

inline void read_tile(RegisterFile& registers, const Operand* pair, Eight* rows) {
  const Eight* even = eights(&registers.row(pair[0]));
  const Eight* odd = eights(&registers.row(pair[1]));
  for (std::size_t part = 0; part < 4; ++part)
    exchange_halves(even[part], odd[part], rows[2 * part], rows[2 * part + 1]);
}

inline void write_tile(RegisterFile& registers, const Operand* pair, Tile& tile) {
  const Eight* rows = eights(&tile);
  Eight* even = eights(&registers.row(pair[0]));
  Eight* odd = eights(&registers.row(pair[1]));
  for (std::size_t part = 0; part < 4; ++part)
    exchange_halves(rows[2 * part], rows[2 * part + 1], even[part], odd[part]);
}

// Transposes an 8 x 8 tile of 16-bit elements, by interleaving its two halves three times.
inline void transpose(Lanes<U32>& words) {
  using Row = U16 __attribute__((vector_size(16)));
  Row* rows = reinterpret_cast<Row*>(&words);
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    const Row before[] = {rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6], rows[7]};
#pragma GCC unroll 4
    for (std::size_t row = 0; row < 4; ++row) {
      rows[2 * row] = __builtin_shufflevector(before[row], before[row + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      rows[2 * row + 1] = __builtin_shufflevector(before[row], before[row + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
  }
}

inline void take_fragment(Decoder& decoder, int registers, bool written) {
  decoder.open_group(registers);
  for (int index = 0; index < registers; ++index) written ? decoder.destination(32) : decoder.source(32);
}

}  // namespace kernelgen::sim
