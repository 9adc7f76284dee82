// Tensor-core instructions. Every fragment register is an 8-row tile: four neighbouring lanes hold one row.

#include "runtime/sim/isa/memory_operands.h"
#include "runtime/sim/machine/block.h"

namespace kernelgen::sim {
namespace {

constexpr int kTileRows = 8;
constexpr int kLanesPerRow = 4;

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

Eight* eights(void* words) { return static_cast<Eight*>(words); }

// B's register holds a column in four neighbouring lanes. This puts its words in the order of the accumulator's rows.
void by_rows(const Eight* columns, Eight* rows) {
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
void exchange_halves(const Eight& first, const Eight& second, Eight& low, Eight& high) {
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

void read_tile(RegisterFile& registers, const Operand* pair, Eight* rows) {
  const Eight* even = eights(&registers.row(pair[0]));
  const Eight* odd = eights(&registers.row(pair[1]));
  for (std::size_t part = 0; part < 4; ++part)
    exchange_halves(even[part], odd[part], rows[2 * part], rows[2 * part + 1]);
}

void write_tile(RegisterFile& registers, const Operand* pair, Tile& tile) {
  for (Lanes<float>& values : tile) {
    for (float& value : values) value = canonical(value);
  }
  const Eight* rows = eights(&tile);
  Eight* even = eights(&registers.row(pair[0]));
  Eight* odd = eights(&registers.row(pair[1]));
  for (std::size_t part = 0; part < 4; ++part)
    exchange_halves(rows[2 * part], rows[2 * part + 1], even[part], odd[part]);
}

// m16n8: D and C have 4 registers. For each step along k, A has one for each 8 rows and B has one.
template <class Elements>
struct MultiplyAccumulate {
  std::size_t steps;

  void operator()(Warp& warp, const Operand* d, Mask /*lanes*/) const {
    RegisterFile& registers = warp.registers();
    const Operand* a = d + 4;
    const Operand* b = a + 2 * steps;
    const Operand* c = b + steps;
    std::array<Tile, 2> sums;
    for (std::size_t half = 0; half < 2; ++half) read_tile(registers, c + 2 * half, eights(&sums[half]));
    for (std::size_t step = 0; step < steps; ++step) {
      Unpacked<Elements> left;
      Unpacked<Elements> right;
      Lanes<U32> words;
      by_rows(eights(&registers.row(b[step])), eights(&words));
      unpack<Elements>(words, right);
      for (std::size_t half = 0; half < 2; ++half) {
        unpack<Elements>(registers.row(a[2 * step + half]), left);
        accumulate<Elements>(eights(&sums[half]), left, right);
      }
    }
    for (std::size_t half = 0; half < 2; ++half) write_tile(registers, d + 2 * half, sums[half]);
    warp.block().count_mma(steps * kLanesPerRow * Elements::kPerRegister * 2 * 16 * 8);
  }
};

void take_fragment(Decoder& decoder, int registers, bool written) {
  decoder.open_group(registers);
  for (int index = 0; index < registers; ++index) written ? decoder.destination(32) : decoder.source(32);
}

template <class Elements>
void emit_mma(Decoder& decoder, std::string_view one_step, std::string_view two_steps) {
  const int steps = decoder.choose({one_step, two_steps}) == one_step ? 1 : 2;
  take_fragment(decoder, 4, true);
  for (const int registers : {2 * steps, steps, 4}) take_fragment(decoder, registers, false);
  decoder.emit(Action::vectorized(MultiplyAccumulate<Elements>{static_cast<std::size_t>(steps)}), Flow::kWholeWarp);
}

void decode_mma(Decoder& decoder) {
  for (const std::string_view modifier : {"sync", "aligned", "row", "col"}) decoder.expect(modifier);
  decoder.type({"f32"});
  const std::string_view input = decoder.type({"f16", "bf16", "tf32", "e4m3"}).name;
  decoder.type({input});
  decoder.type({"f32"});
  if (input == "f16") return emit_mma<HalfElements>(decoder, "m16n8k8", "m16n8k16");
  if (input == "bf16") return emit_mma<BfloatElements>(decoder, "m16n8k8", "m16n8k16");
  if (input == "tf32") return emit_mma<TensorFloatElements>(decoder, "m16n8k4", "m16n8k8");
  decoder.needs(89);
  emit_mma<E4m3Elements>(decoder, "m16n8k16", "m16n8k32");
}

// Transposes an 8 x 8 tile of 16-bit elements, by interleaving its two halves three times.
void transpose(Lanes<U32>& words) {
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

// Each lane gives the address of one 16-byte row, eight lanes a tile.
struct LoadTiles {
  U64 offset;
  Space space;
  int tiles;
  bool transposed;

  void operator()(Warp& warp, const Operand* operands, Mask /*lanes*/) const {
    constexpr U32 kRowBytes = 16;
    Lanes<LaneBytes> rows;
    const auto addressing_lanes = static_cast<Mask>(low_bits(static_cast<U64>(tiles) * kTileRows));
    load(warp,
         {space, Access::Effect::kRead, kRowBytes, addressing_lanes, addresses_of(warp, operands[tiles], offset), false,
          true},
         rows);
    for (int tile = 0; tile < tiles; ++tile) {
      Lanes<U32>& words = warp.registers().row(operands[tile]);
      for (int row = 0; row < kTileRows; ++row) {
        std::memcpy(&words[static_cast<std::size_t>(row) * kLanesPerRow], &rows[tile * kTileRows + row], kRowBytes);
      }
      if (transposed) transpose(words);
    }
  }
};

void expect_tile_shape(Decoder& decoder) {
  for (const std::string_view modifier : {"sync", "aligned", "m8n8", "b16"}) decoder.expect(modifier);
}

void decode_load_matrix(Decoder& decoder) {
  expect_tile_shape(decoder);
  const int tiles = decoder.choose({"x1", "x2", "x4"})[1] - '0';
  const Space space = decoder.accept_any({"shared", "shared::cta"}).empty() ? Space::kGeneric : Space::kShared;
  take_fragment(decoder, tiles, true);
  decoder.emit(Action::vectorized(LoadTiles{decoder.address(space), space, tiles, decoder.accept("trans")}),
               Flow::kWholeWarp);
}

void decode_move_matrix(Decoder& decoder) {
  expect_tile_shape(decoder);
  decoder.expect("trans");
  decoder.destination(32);
  decoder.source(32);
  const auto move = [](Warp& warp, const Operand* operands, Mask) {
    transpose(warp.registers().row(operands[0]) = warp.registers().row(operands[1]));
  };
  decoder.emit(Action::vectorized(move), Flow::kWholeWarp);
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"mma", decode_mma},
    {"ldmatrix", decode_load_matrix},
    {"movmatrix", decode_move_matrix},
});

}  // namespace

Opcodes matrix_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
