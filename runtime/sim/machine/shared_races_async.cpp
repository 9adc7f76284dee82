// The checks for what mbarriers, bulk copies and wgmma do to shared memory.

#include "runtime/sim/machine/shared_races.h"
#include "runtime/sim/race_warnings.h"

namespace kernelgen::sim {

void SharedRaces::finish_copy_with(const Actor& actor, U32 offset, Event phase) {
  const Touch copy = touch(actor, 0, offset);
  copy.granule.in_flight &= ~copy.bytes;
  add_write_of_phase(copy, phase, Kind::kPlain);
}

void SharedRaces::add_write_of_phase(const Touch& touch, Event phase, Kind kind) {
  const U32 index = new_record();
  records_[index] = {touch.granule.writes,         phase.time, 0, touch.actor.instruction, touch.bytes,
                     static_cast<U8>(phase.agent), kind};
  touch.granule.writes = index;
}

[[gnu::always_inline]] inline void SharedRaces::check_async_proxy_sees_writes(const Touch& touch, Mask lanes,
                                                                              std::string_view verb) const {
  if (touch.granule.in_flight != 0) report_copy_in_flight(touch, verb);
  for (U32 index = touch.granule.writes; index != kEnd; index = records_[index].next) {
    const Record& write = records_[index];
    if (!ordering_.all_know(&Knowledge::visible, write.event(), touch.actor.warp, lanes)) {
      report_race(touch, verb, write, "wrote");
    }
    if (write.kind != Kind::kAsyncProxy &&
        !ordering_.all_know(&Knowledge::fenced, write.event(), touch.actor.warp, lanes)) {
      report_missing_proxy_fence(touch, verb, write);
    }
  }
}

void SharedRaces::write_in_async_proxy(const Actor& actor, int lane, std::span<const U32> offsets, Event phase) {
  for (const U32 offset : offsets) {
    const Touch write = touch(actor, lane, offset);
    check_async_proxy_sees_writes(write, bit(lane), "overwrites");
    check_unknown_write(write);
    add_write_of_phase(write, phase, Kind::kAsyncProxy);
  }
}

AsyncReads::Id SharedRaces::read_in_async_proxy(const Actor& actor, int lane, std::span<const U32> offsets) {
  const Mask lanes = actor.collective ? kAllLanes : bit(lane);
  for (const U32 offset : offsets) check_async_proxy_sees_writes(touch(actor, lane, offset), lanes, "reads");
  return async_reads_.begin(actor.warp, actor.collective ? 0 : lanes, actor.instruction, offsets);
}

void SharedRaces::check_async_reads(const Touch& write) {
  const AsyncReads::Read* read =
      async_reads_.find_rival(write.offset, write.actor.warp, write.lane, write.actor.bytes == kGranuleBytes);
  if (read == nullptr) return;
  race_fault(write.lane,
             "{}: this thread overwrites {} bytes at offset {}, the source of an asynchronous read that warp {} {}\n"
             "  the read: {}",
             read->is_pending() ? "missing wait" : "race in shared memory", write.actor.bytes, write.offset,
             read->end.agent, read->is_pending() ? "has not waited for" : "waited for with no barrier in between",
             program_.describe(read->instruction));
}

void SharedRaces::reserve_for_mbarrier(const Actor& actor, int lane, U32 offset) {
  write(actor, lane, offset, {});
  const Touch place = touch(actor, lane, offset);
  place.granule.in_flight |= place.bytes;
  place.granule.copy_instruction = actor.instruction;
  place.granule.copy_thread = kMbarrier;
}

void SharedRaces::free_mbarrier(U32 offset) {
  granules_[offset / kGranuleBytes].in_flight &= ~(0xff << offset % kGranuleBytes);
}

void SharedRaces::report_missing_proxy_fence(const Touch& touch, std::string_view verb, const Record& write) const {
  race_fault(touch.lane,
             "missing proxy fence: the async proxy {} shared memory at offset {}, and no fence.proxy.async lies "
             "between the last write and this\n  the write: {}",
             verb, touch.offset, program_.describe(write.instruction));
}

}  // namespace kernelgen::sim
