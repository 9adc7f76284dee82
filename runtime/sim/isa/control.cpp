// Branches, exits and barriers.

#include "runtime/sim/fault.h"
#include "runtime/sim/isa/decoder.h"
#include "runtime/sim/machine/block.h"

namespace kernelgen::sim {
namespace {

void decode_branch(Decoder& decoder) {
  decoder.set_uniform(decoder.accept("uni"));
  decoder.branch_target();
  decoder.emit({}, Flow::kBranch);
}

void decode_indexed_branch(Decoder& decoder) {
  decoder.expect("idx");
  decoder.set_uniform(decoder.accept("uni"));
  decoder.source(32);
  decoder.branch_table();
  decoder.emit({}, Flow::kIndexedBranch);
}

void decode_exit(Decoder& decoder) {
  decoder.set_uniform(decoder.accept("uni"));
  decoder.emit({}, Flow::kExit);
}

void decode_trap(Decoder& decoder) {
  decoder.emit(Action::plain([](Warp&, const Operand*, Mask lanes) {
    lane_fault(first_of(lanes), CUDA_ERROR_LAUNCH_FAILED, "the kernel trapped");
  }));
}

void decode_sleep(Decoder& decoder) {
  decoder.source(decoder.type({"u32"}).bits);
  decoder.emit(Action::plain([](Warp&, const Operand*, Mask) {}));
}

// Kernels run one after another, so letting the next one start changes nothing.
void decode_grid_dependency(Decoder& decoder) {
  decoder.needs(90);
  const bool waits = decoder.choose({"wait", "launch_dependents"}) == "wait";
  decoder.emit(Action::plain([waits](Warp& warp, const Operand*, Mask lanes) {
    if (waits) warp.block().wait_for_earlier_grid(warp.index(), lanes);
  }));
}

void synchronize_members(Warp& warp, const Operand* operands, Mask lanes) {
  Ordering& ordering = warp.block().ordering();
  for (Mask rest = lanes; rest != 0;) {
    const Mask named = warp.registers().row(operands[0])[first_of(rest)];
    ordering.synchronize(warp.index(), named);
    rest &= ~named;
  }
}

void decode_warp_barrier(Decoder& decoder) {
  decoder.expect("sync");
  decoder.source(32);
  decoder.emit(Action::plain(&synchronize_members), Flow::kMemberLanes);
}

Arrival::Kind take_arrival_kind(Decoder& decoder) {
  const std::string_view kind = decoder.choose({"sync", "arrive", "red"});
  if (kind != "red") return kind == "sync" ? Arrival::Kind::kSync : Arrival::Kind::kArrive;
  const std::string_view reduction = decoder.choose({"popc", "and", "or"});
  decoder.destination(decoder.type({reduction == "popc" ? "u32" : "pred"}).bits);
  if (reduction == "popc") return Arrival::Kind::kCount;
  return reduction == "and" ? Arrival::Kind::kAll : Arrival::Kind::kAny;
}

void decode_barrier(Decoder& decoder) {
  if (decoder.accept("warp")) return decode_warp_barrier(decoder);
  decoder.accept("cta");
  const bool aligned = decoder.name() == "bar" || decoder.accept("aligned");
  const Arrival::Kind kind = take_arrival_kind(decoder);
  const bool reduces = kind > Arrival::Kind::kSync;
  decoder.source(32);
  const bool has_count = kind == Arrival::Kind::kArrive || decoder.operands_left() > (reduces ? 1 : 0);
  has_count ? decoder.source(32) : decoder.constant(0);
  if (reduces) decoder.condition();
  const auto arrive = [=](Warp& warp, const Operand* operands, Mask lanes) {
    const Operand* sources = operands + (reduces ? 1 : 0);
    const auto value = [&](int index) { return warp.registers().row(sources[index])[first_of(lanes)]; };
    const Mask votes = reduces ? warp.registers().truth(sources[2]) & lanes : 0;
    warp.block().barriers().arrive(warp, {kind, aligned, value(0), value(1), votes, operands[0]});
  };
  decoder.emit(Action::plain(arrive), aligned || reduces ? Flow::kLiveLanes : Flow::kLiveLanesAnywhere);
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"bra", decode_branch},
    {"brx", decode_indexed_branch},
    {"ret", decode_exit},
    {"exit", decode_exit},
    {"trap", decode_trap},
    {"nanosleep", decode_sleep},
    {"griddepcontrol", decode_grid_dependency},
    {"bar", decode_barrier},
    {"barrier", decode_barrier},
});

}  // namespace

Opcodes control_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
