#include "runtime/sim/isa/lanewise.h"
#include "runtime/sim/isa/memory_operands.h"
#include "runtime/sim/machine/block.h"

namespace kernelgen::sim {
namespace {

template <class Visitor>
void with_element(const Type& type, Visitor visit) {
  if (type.bits == 8) return visit(U8{});
  if (type.bits == 16) return visit(U16{});
  type.bits == 32 ? visit(U32{}) : visit(U64{});
}

template <class Element>
void run_load(const Transfer& transfer, Warp& warp, const Operand* operands, Mask lanes) {
  Lanes<LaneBytes> data;
  if (lanes != kAllLanes) data = {};
  load(warp, transfer.access(warp, Access::Effect::kRead, operands[transfer.count], lanes), data);
  const Type type = *transfer.type;
  for (int index = 0; index < transfer.count; ++index) {
    Lanes<U64> values;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      Element element;
      std::memcpy(&element, &data[lane][index * sizeof element], sizeof element);
      values[lane] = element;
    }
    if (type.is_signed()) {
      for (U64& value : values) value = type.extend(value);
    }
    warp.registers().write_any(operands[index], values, lanes);
  }
}

template <class Element>
void run_store(const Transfer& transfer, Warp& warp, const Operand* operands, Mask lanes) {
  Lanes<LaneBytes> data;
  for (int index = 0; index < transfer.count; ++index) {
    const Lanes<U64> values = warp.registers().read_any(operands[1 + index]);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      std::memcpy(&data[lane][index * sizeof(Element)], &values[lane], sizeof(Element));
    }
  }
  store(warp, transfer.access(warp, Access::Effect::kWrite, operands[0], lanes), data);
}

void decode_load(Decoder& decoder) {
  Transfer transfer = take_transfer(decoder);
  transfer.order.non_coherent = decoder.accept("nc") || decoder.name() == "ldu";
  decoder.accept_any({"ca", "cg", "cs", "lu", "cv"});
  decoder.open_group(transfer.count);
  for (int index = 0; index < transfer.count; ++index) decoder.destination(transfer.type->bits, Decoder::Fit::kOrWider);
  transfer.offset = decoder.address(transfer.space);
  skip_cache_hints(decoder);
  with_element(*transfer.type, [&]<class Element>(Element) {
    decoder.emit(Action::vectorized([transfer](Warp& warp, const Operand* operands, Mask lanes) {
      run_load<Element>(transfer, warp, operands, lanes);
    }));
  });
}

void decode_store(Decoder& decoder) {
  Transfer transfer = take_transfer(decoder);
  decoder.accept_any({"wb", "cg", "cs", "wt"});
  transfer.offset = decoder.address(transfer.space);
  decoder.open_group(transfer.count);
  for (int index = 0; index < transfer.count; ++index) decoder.source(transfer.type->bits, Decoder::Fit::kOrWider);
  skip_cache_hints(decoder);
  with_element(*transfer.type, [&]<class Element>(Element) {
    decoder.emit(Action::vectorized([transfer](Warp& warp, const Operand* operands, Mask lanes) {
      run_store<Element>(transfer, warp, operands, lanes);
    }));
  });
}

// A prefetch cannot fault, and moves nothing that the counters measure.
void decode_prefetch(Decoder& decoder) {
  if (decoder.choose({"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"}) == "tensormap") decoder.needs(90);
  decoder.address(decoder.space());
  decoder.emit(Action::plain([](Warp&, const Operand*, Mask) {}));
}

void decode_create_policy(Decoder& decoder) {
  decoder.expect("fractional");
  decoder.choose({"L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"});
  decoder.accept_any({"L2::evict_first", "L2::evict_unchanged"});
  decoder.destination(decoder.type({"b64"}).bits);
  if (decoder.operands_left() > 0) decoder.source(32);
  decoder.emit(Action::plain(
      [](Warp& warp, const Operand* operands, Mask lanes) { warp.registers().fill(operands[0], 0, lanes); }));
}

// Only shared memory is checked for proxy fences.
void decode_proxy_fence(Decoder& decoder) {
  decoder.needs(90);
  decoder.expect("async");
  const bool covers_shared = decoder.accept_any({"global", "shared::cta", "shared::cluster"}) != "global";
  decoder.emit(Action::plain([covers_shared](Warp& warp, const Operand*, Mask lanes) {
    if (covers_shared) warp.block().ordering().fence_proxy(warp.index(), lanes);
  }));
}

// Within a block, the barrier that must follow an mbarrier.init does all the ordering.
void decode_mbarrier_init_fence(Decoder& decoder) {
  decoder.needs(90);
  decoder.expect("release");
  decoder.expect("cluster");
  decoder.emit(Action::plain([](Warp&, const Operand*, Mask) {}));
}

void decode_fence(Decoder& decoder) {
  if (decoder.accept("proxy")) return decode_proxy_fence(decoder);
  if (decoder.accept("mbarrier_init")) return decode_mbarrier_init_fence(decoder);
  const std::string_view semantics = decoder.accept_any({"sc", "acq_rel", "acquire", "release"});
  const Handovers::Fence fence{.acquires = semantics != "release",
                               .releases = semantics != "acquire",
                               .sequential = semantics == "sc" || decoder.name() == "membar"};
  const bool reaches_other_blocks = decoder.choose({"cta", "gl", "gpu", "sys"}) != "cta";
  decoder.emit(Action::plain([=](Warp& warp, const Operand*, Mask lanes) {
    if (reaches_other_blocks) warp.block().global().races().handovers().fence(warp.index(), lanes, fence);
  }));
}

constexpr auto kOpcodes = std::to_array<Opcode>({
    {"ld", decode_load},
    {"ldu", decode_load},
    {"st", decode_store},
    {"prefetch", decode_prefetch},
    {"prefetchu", decode_prefetch},
    {"createpolicy", decode_create_policy},
    {"fence", decode_fence},
    {"membar", decode_fence},
});

}  // namespace

Opcodes memory_opcodes() { return kOpcodes; }

}  // namespace kernelgen::sim
