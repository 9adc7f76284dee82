// Tensor-core instructions of one warp.

#include "runtime/sim/isa/fragments.h"
#include "runtime/sim/isa/memory_operands.h"
#include "runtime/sim/machine/block.h"

namespace kernelgen::sim {
namespace {

// m16n8: D and C have 4 registers. For each step along k, A has one for each 8 rows and B has one.
struct Product {
  TensorCore core;
  std::size_t steps;

  using Sums = std::array<Tile, 2>;  // the upper and the lower 8 rows

  // `fetch` gives an operand's register.
  template <class Elements, class Fetch>
  void accumulate(const Operand* d, Fetch fetch, Sums& sums) const {
    const Operand* a = d + 4;
    const Operand* b = a + 2 * steps;
    Unpacked<Elements> left;
    Unpacked<Elements> right;
    for (std::size_t step = 0; step < steps; ++step) {
      auto&& columns = fetch(b[step]);
      unpack_right<Elements>(columns, step, right);
    }
    const std::size_t group = (core.fuses_steps() ? steps : 1) * kPairs<Elements>;
    for (std::size_t half = 0; half < 2; ++half) {
      for (std::size_t step = 0; step < steps; ++step) unpack<Elements>(fetch(a[2 * step + half]), step, left);
      for (std::size_t first = 0; first < steps * kPairs<Elements>; first += group)
        core.accumulate(sums[half], {&left[first], group}, &right[first]);
    }
  }

  void read_start(Warp& warp, const Operand* d, Sums& sums) const {
    const Operand* c = d + 4 + 3 * steps;
    for (std::size_t half = 0; half < 2; ++half) read_tile(warp.registers(), c + 2 * half, eights(&sums[half]));
  }

  void finish(Warp& warp, const Operand* d, Sums& sums, int per_register) const {
    for (std::size_t half = 0; half < 2; ++half) write_tile(warp.registers(), d + 2 * half, sums[half]);
    warp.block().count_mma(steps * kLanesPerRow * per_register * 2 * 16 * 8);
  }
};

template <class Elements>
struct MultiplyAccumulate : Product {
  static constexpr int kElementBits = 32 / Elements::kPerRegister;

  void operator()(Warp& warp, const Operand* d, Mask /*lanes*/) const {
    Sums sums;
    read_start(warp, d, sums);
    accumulate<Elements>(d, [&](Operand operand) -> Lanes<U32>& { return warp.registers().row(operand); }, sums);
    finish(warp, d, sums, Elements::kPerRegister);
  }
};

// Where the hardware has no mma of fp8, ptxas widens the low and then the high half of each register to fp16,
// multiplies them from zero, and adds C with an ordinary addition.
struct MultiplyWidened : Product {
  static constexpr int kElementBits = 16;

  void operator()(Warp& warp, const Operand* d, Mask /*lanes*/) const {
    Sums products{};
    for (const int shift : {0, 16}) {
      const auto widened = [&](Operand operand) {
        Lanes<U32> words = warp.registers().row(operand);
        for (U32& word : words)
          word = float_to_half(e4m3_to_float(word >> shift)) | float_to_half(e4m3_to_float(word >> shift >> 8)) << 16;
        return words;
      };
      accumulate<HalfElements>(d, widened, products);
    }
    Sums sums;
    read_start(warp, d, sums);
    for (std::size_t half = 0; half < 2; ++half) {
      for (std::size_t index = 0; index < sums[half].size(); ++index)
        sums[half][index] = canonical(sums[half][index] + products[half][index]);
    }
    finish(warp, d, sums, E4m3Elements::kPerRegister);
  }
};

template <class Multiply>
void emit_mma(Decoder& decoder, std::string_view one_step, std::string_view two_steps) {
  const int steps = decoder.choose({one_step, two_steps}) == one_step ? 1 : 2;
  take_fragment(decoder, 4, true);
  for (const int registers : {2 * steps, steps, 4}) take_fragment(decoder, registers, false);
  const Product product{{decoder.capability(), Multiply::kElementBits}, static_cast<std::size_t>(steps)};
  decoder.emit(Action::vectorized(Multiply{product}), Flow::kWholeWarp);
}

void decode_mma(Decoder& decoder) {
  for (const std::string_view modifier : {"sync", "aligned", "row", "col"}) decoder.expect(modifier);
  decoder.type({"f32"});
  const std::string_view input = decoder.type({"f16", "bf16", "tf32", "e4m3"}).name;
  decoder.type({input});
  decoder.type({"f32"});
  if (input == "f16") return emit_mma<MultiplyAccumulate<HalfElements>>(decoder, "m16n8k8", "m16n8k16");
  if (input == "bf16") return emit_mma<MultiplyAccumulate<BfloatElements>>(decoder, "m16n8k8", "m16n8k16");
  if (input == "tf32") return emit_mma<MultiplyAccumulate<TensorFloatElements>>(decoder, "m16n8k4", "m16n8k8");
  decoder.needs(89);
  if (decoder.capability() >= 90 && decoder.capability() < 120)
    return emit_mma<MultiplyWidened>(decoder, "m16n8k16", "m16n8k32");
  emit_mma<MultiplyAccumulate<E4m3Elements>>(decoder, "m16n8k16", "m16n8k32");
}

constexpr U32 kRowBytes = 16;

// Each lane gives the address of one 16-byte row, eight lanes a tile.
struct TileRows {
  U64 offset;
  Space space;
  int tiles;
  bool transposed;

  Access access(Warp& warp, Access::Effect effect, Operand base) const {
    const auto addressing_lanes = static_cast<Mask>(low_bits(static_cast<U64>(tiles) * kTileRows));
    return {space, effect, kRowBytes, addressing_lanes, addresses_of(warp, base, offset), false, true};
  }
};

struct LoadTiles : TileRows {
  void operator()(Warp& warp, const Operand* operands, Mask /*lanes*/) const {
    Lanes<LaneBytes> rows;
    load(warp, access(warp, Access::Effect::kRead, operands[tiles]), rows);
    for (int tile = 0; tile < tiles; ++tile) {
      Lanes<U32>& words = warp.registers().row(operands[tile]);
      for (int row = 0; row < kTileRows; ++row) {
        std::memcpy(&words[static_cast<std::size_t>(row) * kLanesPerRow], &rows[tile * kTileRows + row], kRowBytes);
      }
      if (transposed) transpose(words);
    }
  }
};

struct StoreTiles : TileRows {
  void operator()(Warp& warp, const Operand* operands, Mask /*lanes*/) const {
    Lanes<LaneBytes> rows;
    for (int tile = 0; tile < tiles; ++tile) {
      Lanes<U32> words = warp.registers().row(operands[1 + tile]);
      if (transposed) transpose(words);
      for (int row = 0; row < kTileRows; ++row) {
        std::memcpy(&rows[tile * kTileRows + row], &words[static_cast<std::size_t>(row) * kLanesPerRow], kRowBytes);
      }
    }
    store(warp, access(warp, Access::Effect::kWrite, operands[0]), rows);
  }
};

void expect_tile_shape(Decoder& decoder) {
  for (const std::string_view modifier : {"sync", "aligned", "m8n8", "b16"}) decoder.expect(modifier);
}

TileRows take_tile_rows(Decoder& decoder) {
  expect_tile_shape(decoder);
  const Space space = decoder.accept_any({"shared", "shared::cta"}).empty() ? Space::kGeneric : Space::kShared;
  return {0, space, decoder.choose({"x1", "x2", "x4"})[1] - '0', decoder.accept("trans")};
}

void decode_load_matrix(Decoder& decoder) {
  TileRows rows = take_tile_rows(decoder);
  take_fragment(decoder, rows.tiles, true);
  rows.offset = decoder.address(rows.space);
  decoder.emit(Action::vectorized(LoadTiles{rows}), Flow::kWholeWarp);
}

void decode_store_matrix(Decoder& decoder) {
  decoder.needs(90);
  TileRows rows = take_tile_rows(decoder);
  rows.offset = decoder.address(rows.space);
  take_fragment(decoder, rows.tiles, false);
  decoder.emit(Action::vectorized(StoreTiles{rows}), Flow::kWholeWarp);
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
    {"stmatrix", decode_store_matrix},
    {"movmatrix", decode_move_matrix},
});

}  // namespace

Opcodes matrix_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
