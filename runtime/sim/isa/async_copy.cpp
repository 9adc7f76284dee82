// cp.async, from global to shared memory.

#include "runtime/sim/fault.h"
#include "runtime/sim/isa/memory_operands.h"
#include "runtime/sim/machine/block.h"

namespace kernelgen::sim {
namespace {

// The operands are the two addresses, then the source's size or a predicate that says to ignore the source.
struct Copy {
  U64 destination_offset;
  U64 source_offset;
  U32 bytes;
  bool has_ignore_flag;

  Lanes<U32> source_sizes(Warp& warp, Operand operand) const {
    if (!has_ignore_flag) return warp.registers().row(operand);
    const Mask ignored = warp.registers().truth(operand);
    Lanes<U32> sizes;
    for (int lane = 0; lane < kWarpSize; ++lane) sizes[lane] = has(ignored, lane) ? 0 : bytes;
    return sizes;
  }

  void operator()(Warp& warp, const Operand* operands, Mask lanes) const {
    const Lanes<U32> sizes = source_sizes(warp, operands[2]);
    Access source{Space::kGlobal, Access::Effect::kRead, bytes, lanes, addresses_of(warp, operands[1], source_offset)};
    Lanes<LaneBytes> data;
    for (const int lane : Members(lanes)) {
      if (sizes[lane] == bytes) continue;
      if (sizes[lane] > bytes) {
        lane_fault(lane, CUDA_ERROR_ILLEGAL_INSTRUCTION, "the source size {} exceeds the copy's {} bytes", sizes[lane],
                   bytes);
      }
      data[lane] = {};
      source.shortened = &sizes;
      if (sizes[lane] == 0) source.lanes &= ~bit(lane);
    }
    load(warp, source, data);
    store_asynchronously(
        warp,
        {Space::kShared, Access::Effect::kWrite, bytes, lanes, addresses_of(warp, operands[0], destination_offset)},
        data);
  }
};

void decode_copy(Decoder& decoder) {
  const bool bypasses_l1 = decoder.choose({"ca", "cg"}) == "cg";
  decoder.choose({"shared", "shared::cta"});
  decoder.expect("global");
  Copy copy{decoder.address(Space::kShared), decoder.address(Space::kGlobal), static_cast<U32>(decoder.literal()),
            false};
  if (copy.bytes != 16 && (bypasses_l1 || (copy.bytes != 4 && copy.bytes != 8))) {
    decoder.reject(formatted("a copy has 16 bytes, or with .ca also 4 or 8, but this one has {}", copy.bytes));
  }
  copy.has_ignore_flag = decoder.register_bits() == 1;
  if (copy.has_ignore_flag) {
    decoder.condition();
  } else if (decoder.operands_left() > 0 && decoder.register_bits() != 64) {
    decoder.source(32);
  } else {
    decoder.constant(copy.bytes);
  }
  skip_cache_hints(decoder);
  decoder.emit(Action::vectorized(copy));
}

void emit_group_action(Decoder& decoder, bool commits, std::optional<U32> pending_groups) {
  decoder.emit(Action::plain([=](Warp& warp, const Operand*, Mask lanes) {
    AsyncCopies& copies = warp.block().copies();
    for (const int lane : Members(lanes)) {
      if (commits) copies.commit(warp.thread(lane));
      if (pending_groups) copies.wait(warp.thread(lane), *pending_groups);
    }
  }));
}

void decode_async(Decoder& decoder) {
  decoder.expect("async");
  if (decoder.accept("bulk")) return decode_bulk_copy(decoder);
  if (decoder.accept("mbarrier")) return decode_arrive_after_copies(decoder);
  if (decoder.accept("commit_group")) return emit_group_action(decoder, true, std::nullopt);
  if (decoder.accept("wait_all")) return emit_group_action(decoder, true, 0);
  if (decoder.accept("wait_group")) return emit_group_action(decoder, false, static_cast<U32>(decoder.literal()));
  decode_copy(decoder);
}

constexpr auto kOpcodes = std::to_array<Opcode>({{"cp", decode_async}});

}  // namespace

Opcodes async_copy_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
