#pragma once

#include "runtime/sim/isa/decoder.h"
#include "runtime/sim/machine/register_file.h"

// The arithmetic of tensor cores. Every fragment register is an 8-row tile: four neighbouring lanes hold one row.
namespace kernelgen::sim {

inline constexpr int kTileRows = 8;
inline constexpr int kLanesPerRow = 4;

struct HalfElements {
  static constexpr int kPerRegister = 2;
  static float get(U32 word, int index) { return half_to_float(word >> (16 * index)); }
};

struct BfloatElements {
  static constexpr int kPerRegister = 2;
  static float get(U32 word, int index) { return bfloat_to_float(word >> (16 * index)); }
};

struct TensorFloatElements {
  static constexpr int kPerRegister = 1;
  static float get(U32 word, int /*index*/) { return std::bit_cast<float>(word & 0xffff'e000); }
};

struct E4m3Elements {
  static constexpr int kPerRegister = 4;
  static float get(U32 word, int index) { return e4m3_to_float(word >> (8 * index)); }
};

// Eight lanes of a register, or a row of the accumulator: its even columns, which one register holds, then its odd
// ones.
using Eight = float __attribute__((vector_size(32), aligned(4)));
using Tile = std::array<Lanes<float>, 2>;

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

template <class Elements>
using Unpacked = std::array<Lanes<float>, Elements::kPerRegister>;

template <class Elements>
void unpack(const Lanes<U32>& words, Unpacked<Elements>& values) {
#pragma GCC unroll 4
  for (int index = 0; index < Elements::kPerRegister; ++index) {
    for (int lane = 0; lane < kWarpSize; ++lane) values[index][lane] = Elements::get(words[lane], index);
  }
}

template <class Elements>
void unpack_right(Lanes<U32>& columns, Unpacked<Elements>& values) {
  Lanes<U32> words;
  by_rows(eights(&columns), eights(&words));
  unpack<Elements>(words, values);
}

// Products are exact, and are added in the order of k. The sums are copied so that they stay in the host's registers.
template <class Elements>
void accumulate(Eight* tile, const Unpacked<Elements>& a, Unpacked<Elements>& b) {
  Eight sums[kTileRows];
#pragma GCC unroll 8
  for (int row = 0; row < kTileRows; ++row) sums[row] = tile[row];
  for (int lane = 0; lane < kLanesPerRow; ++lane) {
#pragma GCC unroll 4
    for (int index = 0; index < Elements::kPerRegister; ++index) {
      const Eight right = eights(&b[index])[lane];
#pragma GCC unroll 8
      for (int row = 0; row < kTileRows; ++row) sums[row] += a[index][row * kLanesPerRow + lane] * right;
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kTileRows; ++row) tile[row] = sums[row];
}

inline void read_tile(RegisterFile& registers, const Operand* pair, Eight* rows) {
  const Eight* even = eights(&registers.row(pair[0]));
  const Eight* odd = eights(&registers.row(pair[1]));
  for (std::size_t part = 0; part < 4; ++part)
    exchange_halves(even[part], odd[part], rows[2 * part], rows[2 * part + 1]);
}

inline void write_tile(RegisterFile& registers, const Operand* pair, Tile& tile) {
  for (Lanes<float>& values : tile) {
    for (float& value : values) value = canonical(value);
  }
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
