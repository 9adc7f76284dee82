#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "runtime/sim/machine/access.h"

namespace kernelgen::sim {

// Finds races between the blocks of one launch, to the byte. Blocks run one after another, so a sector needs only the
// bytes that this block touched and the bytes that earlier ones did.
//
// A block may hand its work on: what it did before a fence and an atomic write is open to any later block that has read
// another block's atomic write.
class GlobalRaces {
 public:
  struct Site {
    U64 block : 40 = 0;
    U64 instruction : 24 = 0;
  };
  struct Race {
    bool other_wrote;
    Site other;  // the last such access to the sector
  };

  void start_block(U64 block);
  void fence() { ++fences_; }
  std::optional<Race> record(const Access& access, int lane, U32 instruction);

 private:
  static constexpr U64 kSectorBytes = 32;
  static constexpr U64 kPageBytes = 4096;

  // Sets of a sector's bytes.
  struct Footprint {
    U32 read = 0;
    U32 written = 0;
    U32 strongly_read = 0;
    U32 strongly_written = 0;

    void add(const Footprint& other);
    U32 writes_against(const Access& access) const { return written | (access.strong ? 0 : strongly_written); }
    U32 reads_against(const Access& access) const {
      return access.writes() ? read | (access.strong ? 0 : strongly_read) : 0;
    }
  };

  struct Sector {
    Site latest;
    Site earlier_read;
    Site earlier_write;
    U32 fences = 0;  // that the latest block had run at its last plain access
    Footprint current;
    Footprint earlier;
    Footprint handed_on;
  };
  using Page = std::array<Sector, kPageBytes / kSectorBytes>;

  Sector& sector_at(U64 address);
  void retire_block(Sector& sector) const;

  std::unordered_map<U64, std::unique_ptr<Page>> pages_;
  U64 cached_page_number_ = 0;
  Page* cached_page_ = nullptr;
  // For each block, the fences that it had run at its last atomic write.
  std::unordered_map<U64, U32> released_fences_;
  U64 block_ = 0;
  U32 fences_ = 0;
  bool acquired_ = false;
};

}  // namespace kernelgen::sim
