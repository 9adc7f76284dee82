#include "runtime/sim/machine/global_memory.h"

#include <algorithm>

#include "runtime/sim/fault.h"

namespace kernelgen::sim {

GlobalMemory::GlobalMemory(const Program& program, const LaunchShape& shape, std::vector<Region> regions,
                           CallUses& call, Ordering& ordering)
    : program_(program), shape_(shape), regions_(std::move(regions)), call_(call), races_(ordering) {
  for (const ModuleVariable& variable : program.variables) {
    const U64 address = device_address(variable.bytes.data());
    const AddressRange range{address, address + variable.bytes.size()};
    regions_.push_back({variable.name, range, variable.writable, {range}});
  }
  for (const Region& region : regions_) {
    const bool may_race = region.writable || std::ranges::any_of(regions_, [&](const Region& other) {
                            return other.writable && other.range.overlaps(region.range);
                          });
    for (const AddressRange& range : region.backed) pieces_.push_back({range, region.writable, may_race});
  }
  std::ranges::sort(pieces_, {}, [](const Piece& piece) { return piece.range.begin; });
  U64 reach = 0;
  for (Piece& piece : pieces_) piece.reach = reach = std::max(reach, piece.range.end);
}

void GlobalMemory::check(const Access& access, int warp, U32 instruction) {
  for (const int lane : Members(access.lanes)) {
    if (!recent_.allows(access, lane)) recent_ = find_piece(access, lane);
    if (!recent_.may_race) continue;
    if (access.writes() || access.order.non_coherent) check_coherence(access, lane);
    if (const auto race = races_.record(access, warp, lane, instruction)) report_race(access, lane, *race);
  }
}

void GlobalMemory::check_range(AddressRange range, Access::Effect effect, int warp, int lane, U32 instruction) {
  if (effect == Access::Effect::kRead && !recent_.may_race && recent_.range.contains(range.begin, range.size())) return;
  Access part{Space::kGlobal, effect, 0, bit(lane), {}};
  for (U64 done = 0; done < range.size(); done += part.bytes) {
    part.addresses[lane] = range.begin + done;
    part.bytes =
        static_cast<U32>(std::min(range.size() - done, kMaxAccessBytes - part.addresses[lane] % kMaxAccessBytes));
    check(part, warp, instruction);
  }
}

void GlobalMemory::check_coherence(const Access& access, int lane) {
  const U32 bytes = CallUses::bytes_at(access.addresses[lane], access.bytes_of(lane));
  CallUse& use = call_.at(access.addresses[lane]);
  if (((access.writes() ? use.read_non_coherently : use.written) & bytes) != 0) {
    lane_fault(lane, CUDA_ERROR_LAUNCH_FAILED, "non-coherent load of written memory: {}, which this call {}",
               describe(access, lane), access.writes() ? "read with ld.global.nc" : "wrote");
  }
  (access.writes() ? use.written : use.read_non_coherently) |= bytes;
}

const GlobalMemory::Piece& GlobalMemory::find_piece(const Access& access, int lane) const {
  const U64 address = access.addresses[lane];
  auto piece = std::ranges::upper_bound(pieces_, address, {}, [](const Piece& each) { return each.range.begin; });
  while (piece != pieces_.begin()) {
    --piece;
    if (piece->reach <= address) break;
    if (piece->allows(access, lane)) return *piece;
  }
  report_illegal(access, lane);
}

const Region* GlobalMemory::nearest_region(U64 address, U64 bytes) const {
  const auto distance = [&](const Region& region) -> U64 {
    if (region.range.contains(address, bytes)) return region.writable ? 0 : 1;
    if (address < region.range.begin) return 2 + region.range.begin - address;
    return 2 + address - std::min(address, region.range.end);
  };
  return regions_.empty() ? nullptr : &*std::ranges::min_element(regions_, {}, distance);
}

std::string GlobalMemory::describe(const Access& access, int lane) const {
  const U64 address = access.addresses[lane];
  const std::string what = formatted("{} of {} bytes at {:#x}", access.noun(), access.bytes_of(lane), address);
  const Region* region = nearest_region(address, access.bytes_of(lane));
  if (region == nullptr) return what + ", and there is no buffer at all";
  return formatted("{}, offset {} of {} ({} bytes)", what, static_cast<S64>(address - region->range.begin),
                   region->name, region->range.size());
}

void GlobalMemory::report_illegal(const Access& access, int lane) const {
  const U64 address = access.addresses[lane];
  const Region* region = nearest_region(address, access.bytes_of(lane));
  std::string_view problem = "out-of-bounds global";
  if (region != nullptr && region->range.contains(address, access.bytes_of(lane))) {
    problem = access.writes() && !region->writable ? "read-only buffer:" : "unmapped memory:";
  }
  lane_fault(lane, CUDA_ERROR_ILLEGAL_ADDRESS, "{} {}", problem, describe(access, lane));
}

void GlobalMemory::report_race(const Access& access, int lane, const GlobalRaces::Race& race) const {
  lane_fault(
      lane, CUDA_ERROR_LAUNCH_FAILED,
      "race between blocks: {}, which another block {}{}\n  the last to do so in these 32 bytes: block ({}) in {}",
      describe(access, lane), race.other_wrote ? "wrote" : "read",
      race.released ? " and released, but this thread has not acquired it" : "",
      joined(coordinates(race.other.block, shape_.grid)), program_.describe(race.other.instruction));
}

}  // namespace kernelgen::sim
