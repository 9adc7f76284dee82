// cp.async.bulk, with and without a tensor map.

#include "runtime/sim/machine/bulk_copy.h"

#include <algorithm>

#include "runtime/sim/fault.h"
#include "runtime/sim/isa/memory_operands.h"
#include "runtime/sim/machine/block.h"

namespace kernelgen::sim {
namespace {

// A load's operands are the shared address, the global side and the mbarrier. A store's are the global side and the
// shared address. The global side is an address, or a map's and its coordinates. A size follows both addresses.
struct Bulk {
  U64 shared_offset = 0;
  U64 global_offset = 0;
  U64 barrier_offset = 0;
  int rank = 0;  // 0 without a tensor map
  bool loads = false;

  BulkCopy copy_of(Warp& warp, const Operand* operands, int lane) const {
    RegisterFile& registers = warp.registers();
    const Operand* global = operands + (loads ? 1 : 0);
    const U64 address = registers.read_lane(global[0], lane) + global_offset;
    if (rank == 0) return {warp, lane, address, registers.row(operands[2])[lane]};
    std::vector<S32> corner(rank);
    for (int axis = 0; axis < rank; ++axis) corner[axis] = static_cast<S32>(registers.row(global[1 + axis])[lane]);
    if (!loads && std::ranges::min(corner) < 0) {
      lane_fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION, "a store's coordinates must not be negative, but are ({})",
                 joined(corner));
    }
    return {warp, lane, read_tensor_map(warp, lane, address), corner};
  }

  void operator()(Warp& warp, const Operand* operands, Mask lanes) const {
    for (const int lane : Members(lanes)) {
      BulkCopy copy = copy_of(warp, operands, lane);
      const U64 shared = warp.registers().read_lane(operands[loads ? 0 : 1 + rank], lane) + shared_offset;
      if (loads) {
        const U64 barrier = warp.registers().read_lane(operands[2 + std::max(rank, 1)], lane) + barrier_offset;
        copy.load(shared, warp.block().mbarriers().initialised_at(warp, bit(lane), Space::kShared, barrier));
      } else {
        copy.store(shared);
      }
    }
  }
};

int take_rank(Decoder& decoder) {
  if (!decoder.accept("tensor")) return 0;
  decoder.accept("tile");
  return decoder.choose({"1d", "2d", "3d", "4d", "5d"})[0] - '0';
}

U64 take_global_side(Decoder& decoder, int rank) {
  decoder.expect("global");
  return rank == 0 ? decoder.address(Space::kGlobal) : decoder.address(Space::kGeneric, rank);
}

void decode_copy(Decoder& decoder) {
  Bulk bulk{.rank = take_rank(decoder)};
  bulk.loads = decoder.choose({"mbarrier::complete_tx::bytes", "bulk_group"}) != "bulk_group";
  bulk.loads ? decoder.choose({"shared::cta", "shared::cluster"}) : decoder.choose({"shared::cta"});
  if (bulk.loads) bulk.shared_offset = decoder.address(Space::kShared);
  bulk.global_offset = take_global_side(decoder, bulk.rank);
  if (!bulk.loads) bulk.shared_offset = decoder.address(Space::kShared);
  if (bulk.rank == 0) decoder.source(32);
  if (bulk.loads) bulk.barrier_offset = decoder.address(Space::kShared);
  skip_cache_hints(decoder);
  decoder.emit(Action::plain(bulk));
}

// It moves nothing that the counters measure, but its operands must be as good as a copy's.
void decode_prefetch(Decoder& decoder) {
  decoder.expect("L2");
  // A stand-in for the shared address gives the operands a load's order.
  decoder.constant(0);
  Bulk bulk{.rank = take_rank(decoder), .loads = true};
  bulk.global_offset = take_global_side(decoder, bulk.rank);
  if (bulk.rank == 0) decoder.source(32);
  skip_cache_hints(decoder);
  decoder.emit(Action::plain([bulk](Warp& warp, const Operand* operands, Mask lanes) {
    for (const int lane : Members(lanes)) bulk.copy_of(warp, operands, lane);
  }));
}

void decode_commit(Decoder& decoder) {
  decoder.emit(Action::plain([](Warp& warp, const Operand*, Mask lanes) {
    for (const int lane : Members(lanes)) warp.block().copies().commit_stores(warp.thread(lane));
  }));
}

void decode_wait(Decoder& decoder) {
  decoder.accept("read");
  decoder.emit(Action::plain([pending = static_cast<U32>(decoder.literal())](Warp& warp, const Operand*, Mask lanes) {
    for (const int lane : Members(lanes)) warp.block().copies().wait_for_stores(warp.thread(lane), pending);
  }));
}

}  // namespace

void decode_bulk_copy(Decoder& decoder) {
  decoder.needs(90);
  decoder.set_role(Role::kAsynchronous);
  if (decoder.accept("commit_group")) return decode_commit(decoder);
  if (decoder.accept("wait_group")) return decode_wait(decoder);
  decoder.accept("prefetch") ? decode_prefetch(decoder) : decode_copy(decoder);
}

}  // namespace kernelgen::sim
