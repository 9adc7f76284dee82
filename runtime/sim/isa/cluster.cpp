// Addresses in a cluster's shared memory. A cluster is one block, so every address is the block's own.

#include "runtime/sim/fault.h"
#include "runtime/sim/isa/decoder.h"
#include "runtime/sim/machine/warp.h"

namespace kernelgen::sim {
namespace {

// Returns the width of an address.
int take_address_type(Decoder& decoder) {
  decoder.needs(90);
  decoder.accept("shared::cluster");
  return decoder.type({"u32", "u64"}).bits;
}

void decode_map_address(Decoder& decoder) {
  const int bits = take_address_type(decoder);
  decoder.destination(bits);
  decoder.source(bits);
  decoder.source(32);
  decoder.emit(Action::plain([](Warp& warp, const Operand* operands, Mask lanes) {
    RegisterFile& registers = warp.registers();
    for (const int lane : Members(lanes)) {
      if (const U32 rank = registers.row(operands[2])[lane]; rank != 0) {
        lane_fault(lane, CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds rank {} in a cluster of one block", rank);
      }
    }
    registers.write_any(operands[0], registers.read_any(operands[1]), lanes);
  }));
}

void decode_get_rank(Decoder& decoder) {
  const int bits = take_address_type(decoder);
  decoder.destination(32);
  decoder.source(bits);
  decoder.emit(Action::plain(
      [](Warp& warp, const Operand* operands, Mask lanes) { warp.registers().fill(operands[0], 0, lanes); }));
}

constexpr auto kOpcodes = std::to_array<Opcode>({{"mapa", decode_map_address}, {"getctarank", decode_get_rank}});

}  // namespace

Opcodes cluster_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
