#include "runtime/sim/isa/memory_operands.h"

namespace kernelgen::sim {

Access Transfer::access(Warp& warp, Access::Effect effect, Operand base, Mask lanes) const {
  return {space, effect, bytes(), lanes, addresses_of(warp, base, offset), strong, false, order};
}

Transfer take_transfer(Decoder& decoder) {
  Transfer transfer{.type = &decoder.type(), .space = decoder.space()};
  const std::string_view vector = decoder.accept_any({"v2", "v4", "v8"});
  if (!vector.empty()) transfer.count = vector[1] - '0';
  if (transfer.bytes() > 16) decoder.needs(100);
  if (transfer.bytes() == 0 || transfer.bytes() > (transfer.space == Space::kGlobal ? kMaxAccessBytes : 16)) {
    decoder.reject("this state space has no access of that size");
  }
  decoder.accept("weak");
  transfer.order.within_block = decoder.accept_any({"cta", "gpu", "sys"}) == "cta";
  const std::string_view semantics = decoder.accept_any({"volatile", "relaxed", "acquire", "release", "acq_rel"});
  transfer.strong = !semantics.empty();
  transfer.order.observes = decoder.name() == "ld" || decoder.name() == "atom";
  transfer.order.acquires = semantics == "acquire" || semantics == "acq_rel";
  transfer.order.releases = semantics == "release" || semantics == "acq_rel";
  return transfer;
}

void skip_cache_hints(Decoder& decoder) {
  decoder.accept_any(
      {"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  decoder.accept_any({"L2::evict_normal", "L2::evict_first", "L2::evict_last"});
  decoder.accept_any({"L2::64B", "L2::128B", "L2::256B"});
  if (decoder.accept("L2::cache_hint")) decoder.source(64);
}

}  // namespace kernelgen::sim
