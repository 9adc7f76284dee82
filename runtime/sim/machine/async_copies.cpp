#include "runtime/sim/machine/async_copies.h"

#include <utility>

namespace kernelgen::sim {

void AsyncCopies::wait(int thread, U32 pending_groups) {
  copies_[thread].wait(pending_groups, [&](const Copy& copy) {
    races_.finish_copy({thread / kWarpSize, copy.instruction, copy.bytes}, thread % kWarpSize, copy.offset);
  });
}

void AsyncCopies::finish_with(int thread, Event phase) {
  copies_[thread].finish_all([&](const Copy& copy) {
    races_.finish_copy_with({thread / kWarpSize, copy.instruction, copy.bytes}, copy.offset, phase);
  });
}

void AsyncCopies::finish_all() {
  if (!std::exchange(used_, false)) return;
  for (int thread = 0; thread < std::ssize(copies_); ++thread) {
    commit(thread);
    wait(thread, 0);
  }
}

void AsyncCopies::wait_for_stores(int thread, U32 pending_groups) {
  stores_[thread].wait(pending_groups, [&](AsyncReads::Id source) { races_.async_reads().finish(source); });
}

}  // namespace kernelgen::sim
