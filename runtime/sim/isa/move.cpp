// Moving, packing and unpacking registers, and converting addresses.

#include "runtime/sim/isa/lanewise.h"
#include "runtime/sim/machine/access.h"

namespace kernelgen::sim {
namespace {

int part_bits(const Decoder& decoder, int bits, int parts) {
  if ((parts != 2 && parts != 4) || bits < 8 * parts) decoder.reject("the operand does not split into that many parts");
  return bits / parts;
}

void decode_unpack(Decoder& decoder, int bits, int parts) {
  const int width = part_bits(decoder, bits, parts);
  for (int part = 0; part < parts; ++part) decoder.destination(width);
  decoder.source(bits);
  decoder.emit(Action::vectorized([parts, width](Warp& warp, const Operand* operands, Mask lanes) {
    const Lanes<U64> whole = warp.registers().read_any(operands[parts]);
    for (int part = 0; part < parts; ++part) {
      Lanes<U32> values;
      for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = static_cast<U32>(whole[lane] >> (part * width));
      warp.registers().write(operands[part], values, lanes);
    }
  }));
}

void decode_pack(Decoder& decoder, int bits, int parts) {
  const int width = part_bits(decoder, bits, parts);
  for (int part = 0; part < parts; ++part) decoder.source(width);
  decoder.emit(Action::vectorized([parts, width](Warp& warp, const Operand* operands, Mask lanes) {
    const U64 mask = low_bits(width);
    Lanes<U64> whole{};
    for (int part = 0; part < parts; ++part) {
      const Lanes<U32>& values = warp.registers().row(operands[1 + part]);
      for (int lane = 0; lane < kWarpSize; ++lane) whole[lane] |= (values[lane] & mask) << (part * width);
    }
    warp.registers().write_any(operands[0], whole, lanes);
  }));
}

void decode_move(Decoder& decoder) {
  const int bits = decoder.type().bits;
  if (const int parts = decoder.open_group(); parts > 1) return decode_unpack(decoder, bits, parts);
  decoder.destination(bits);
  if (const int parts = decoder.open_group(); parts > 1) return decode_pack(decoder, bits, parts);
  decoder.source(bits);
  if (bits == 32) decoder.set_role(Role::kCopy);
  const auto same = [](auto value) { return value; };
  decoder.emit(bits == 64 ? Action::vectorized(lanewise_body<U64, U64>(same))
                          : Action::vectorized(lanewise_body<U32, U32>(same)));
}

Space take_window(Decoder& decoder) {
  const Space space = decoder.space();
  if (space == Space::kGeneric) decoder.reject("the state space is missing or unknown");
  return space;
}

void decode_convert_address(Decoder& decoder) {
  const U64 base = window_base(take_window(decoder));
  decoder.type({"u64"});
  lanewise<U64, U64>(decoder, [step = decoder.accept("to") ? 0 - base : base](U64 address) { return address + step; });
}

void decode_is_in_space(Decoder& decoder) {
  const U64 base = window_base(take_window(decoder));
  lanewise_scalar<bool, U64>(decoder, [base](U64 address) { return window_base(space_of(address)) == base; });
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"mov", decode_move},
    {"cvta", decode_convert_address},
    {"isspacep", decode_is_in_space},
});

}  // namespace

Opcodes move_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
