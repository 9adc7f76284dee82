#pragma once

#include <map>

#include "runtime/sim/machine/mbarrier.h"
#include "runtime/sim/ptx/type.h"

namespace kernelgen::sim {

class Block;

// A block's mbarriers, by their place in shared memory.
class Mbarriers {
 public:
  // Whatever state it is in.
  Mbarrier& at(Warp& warp, int lane, Space space, U64 address);
  // One that these lanes may use.
  Mbarrier& initialised_at(Warp& warp, Mask lanes, Space space, U64 address);
  void finish_block(Block& block);

  void note_progress() { fruitless_timeouts_ = 0; }
  // Lets waits return false, in case a warp has other work. False if none waits, or if that has long been of no use.
  bool time_out_waits();
  std::string describe_waits() const;

 private:
  std::map<U32, Mbarrier> barriers_;
  int fruitless_timeouts_ = 0;
};

}  // namespace kernelgen::sim
