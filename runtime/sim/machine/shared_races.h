#pragma once

#include <vector>

#include "runtime/sim/machine/ordering.h"
#include "runtime/sim/program/program.h"

namespace kernelgen::sim {

// Finds races in shared memory, to the byte. Each 16 bytes keep lists of the accesses that a later one could still race
// with. A barrier for the whole block drops all lists at once, which keeps them short.
class SharedRaces {
 public:
  struct Actor {
    int warp;
    U32 instruction;
    U32 bytes;
    bool strong = false;
    bool collective = false;
  };

  // The bytes before and after a write; null if they are not known.
  struct Change {
    const std::byte* before = nullptr;
    const std::byte* after = nullptr;
  };

  SharedRaces(const Program& program, const LaunchShape& shape, const Ordering& ordering, std::size_t bytes);

  void read(Actor actor, const Lanes<U32>& offsets, Mask lanes);
  void write(const Actor& actor, int lane, U32 offset, Change change);
  void begin_copy(const Actor& actor, int lane, U32 offset, Change change);
  // From here on the copy counts as a write by the thread that waited for it.
  void finish_copy(const Actor& actor, int lane, U32 offset);
  // All accesses so far happen before all later ones. Copies stay in flight.
  void forget_accesses();

 private:
  static constexpr U32 kGranuleBytes = 16;
  static constexpr U32 kEnd = 0;
  using ByteSet = U16;

  struct Record {
    U32 next;
    U32 time;
    Mask lanes;  // none for a collective read
    U32 instruction;
    ByteSet bytes;
    U8 warp;
    bool strong;
  };

  struct Granule {
    U32 generation = 0;  // the lists are empty unless it is the current one
    U32 reads = kEnd;
    U32 writes = kEnd;
    U32 copy_instruction = 0;
    U16 copy_thread = 0;
    ByteSet in_flight = 0;
  };

  // One lane's part of an instruction.
  struct Touch {
    const Actor& actor;
    int lane;
    U32 offset;
    ByteSet bytes;
    Granule& granule;
  };

  Touch touch(const Actor& actor, int lane, U32 offset);
  static ByteSet changed_bytes(const Touch& touch, Change change);
  bool precedes(const Record& record, const Touch& touch) const;
  bool is_visible(const Record& write, const Touch& read) const;
  void check_read(Touch touch) const;
  void check_write(const Touch& touch, Change change);
  void supersede(U32& list, const Touch& touch, const Change* change);
  void remember(U32& list, const Touch& touch);
  U32 new_record();
  [[noreturn]] void report_race(const Touch& touch, std::string_view verb, const Record& record,
                                std::string_view other_verb) const;
  [[noreturn]] void report_copy_in_flight(Touch touch, std::string_view verb) const;
  std::string describe_thread(U32 thread) const;

  const Program& program_;
  const LaunchShape& shape_;
  const Ordering& ordering_;
  std::vector<Granule> granules_;
  std::vector<Record> records_;
  U32 used_records_ = kEnd + 1;
  U32 free_records_ = kEnd;
  U32 generation_ = 0;
};

}  // namespace kernelgen::sim
