#pragma once

#include <vector>

#include "runtime/sim/machine/shared_races.h"

namespace kernelgen::sim {

// Each thread's cp.async copies in flight, by commit group.
class AsyncCopies {
 public:
  AsyncCopies(SharedRaces& races, std::size_t threads) : races_(races), queues_(threads) {}

  void add(int thread, U32 offset, U32 bytes, U32 instruction) {
    queues_[thread].copies.push_back({offset, bytes, instruction, queues_[thread].open_group});
    used_ = true;
  }
  void commit(int thread) { ++queues_[thread].open_group; }
  // Finishes the committed copies, except those of the newest `pending_groups` groups.
  void wait(int thread, U32 pending_groups);
  // A block may end with copies that nobody waited for.
  void finish_all();

 private:
  struct Copy {
    U32 offset;
    U32 bytes;
    U32 instruction;
    U32 group;
  };
  struct Queue {
    std::vector<Copy> copies;
    U32 open_group = 0;
  };

  SharedRaces& races_;
  std::vector<Queue> queues_;
  bool used_ = false;
};

}  // namespace kernelgen::sim
