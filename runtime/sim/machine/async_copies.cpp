#include "runtime/sim/machine/async_copies.h"

#include <utility>

namespace kernelgen::sim {

void AsyncCopies::wait(int thread, U32 pending_groups) {
  Queue& queue = queues_[thread];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && queue.open_group - copy->group > pending_groups; ++copy) {
    races_.finish_copy({thread / kWarpSize, copy->instruction, copy->bytes}, thread % kWarpSize, copy->offset);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

void AsyncCopies::finish_all() {
  if (!std::exchange(used_, false)) return;
  for (int thread = 0; thread < std::ssize(queues_); ++thread) {
    commit(thread);
    wait(thread, 0);
  }
}

}  // namespace kernelgen::sim
