#include "runtime/sim/machine/global_races.h"

namespace kernelgen::sim {

void GlobalRaces::Footprint::add(const Footprint& other) {
  read |= other.read;
  written |= other.written;
  strongly_read |= other.strongly_read;
  strongly_written |= other.strongly_written;
}

void GlobalRaces::start_block(U64 block) {
  block_ = block;
  fences_ = 0;
  acquired_ = false;
}

GlobalRaces::Sector& GlobalRaces::sector_at(U64 address) {
  if (cached_page_ == nullptr || address / kPageBytes != cached_page_number_) {
    cached_page_number_ = address / kPageBytes;
    std::unique_ptr<Page>& page = pages_[cached_page_number_];
    if (!page) page = std::make_unique<Page>();
    cached_page_ = page.get();
  }
  return (*cached_page_)[address % kPageBytes / kSectorBytes];
}

void GlobalRaces::retire_block(Sector& sector) const {
  const Footprint& done = sector.current;
  if ((done.read | done.strongly_read) != 0) sector.earlier_read = sector.latest;
  if ((done.written | done.strongly_written) != 0) sector.earlier_write = sector.latest;
  const auto released = released_fences_.find(sector.latest.block);
  const bool handed_on = released != released_fences_.end() && sector.fences < released->second;
  (handed_on ? sector.handed_on : sector.earlier).add(done);
  sector.current = {};
  sector.fences = 0;
}

std::optional<GlobalRaces::Race> GlobalRaces::record(const Access& access, int lane, U32 instruction) {
  const U64 address = access.addresses[lane];
  const U32 bytes = static_cast<U32>(low_bits(access.bytes_of(lane)) << address % kSectorBytes);
  Sector& sector = sector_at(address);
  if (sector.latest.block != block_) retire_block(sector);

  Footprint rivals = sector.earlier;
  if (!acquired_) rivals.add(sector.handed_on);
  if ((rivals.writes_against(access) & bytes) != 0) return Race{true, sector.earlier_write};
  if ((rivals.reads_against(access) & bytes) != 0) return Race{false, sector.earlier_read};

  Footprint& own = sector.current;
  // A write is the more telling site, so a later read does not replace it.
  if (access.writes() || (own.written | own.strongly_written) == 0) sector.latest = {block_, instruction};
  if (!access.strong) {
    (access.writes() ? own.written : own.read) |= bytes;
    sector.fences = fences_;
    return std::nullopt;
  }
  (access.writes() ? own.strongly_written : own.strongly_read) |= bytes;
  if (access.effect != Access::Effect::kWrite && (rivals.strongly_written & bytes) != 0) acquired_ = true;
  if (access.writes() && fences_ != 0) released_fences_[block_] = fences_;
  return std::nullopt;
}

}  // namespace kernelgen::sim
