#include "runtime/sim/machine/wgmma_queue.h"

#include "runtime/sim/fault.h"

namespace kernelgen::sim {

void WgmmaQueue::start_block() {
  states_.assign(program_.wgmma_registers, {});
  issued_ = finished_ = fences_ = 0;
}

inline void WgmmaQueue::check_idle(Use use, std::string_view verb, std::string_view role) const {
  if (!is_pending(use)) return;
  fault(CUDA_ERROR_LAUNCH_FAILED,
        "missing wait: this {} {} of a wgmma that the warp has not waited for\n  the wgmma: {}", verb, role,
        program_.describe(use.instruction));
}

inline void WgmmaQueue::check_writable(const State& state) const {
  if (!state.moved) check_idle(state.accumulator, "overwrites", "an accumulator");
  check_idle(state.a_operand, "overwrites", "an A register");
}

inline void WgmmaQueue::check_fenced(Use use) const {
  if (use.when != fences_) return;
  fault(CUDA_ERROR_LAUNCH_FAILED,
        "missing wgmma.fence: one of its registers was touched after the last one\n  the access: {}",
        program_.describe(use.instruction));
}

void WgmmaQueue::claim(U32 instruction, Registers accumulators, Registers a) {
  if (fences_ == 0) fault(CUDA_ERROR_LAUNCH_FAILED, "missing wgmma.fence: there is none before the first wgmma");
  const Use use{++issued_, instruction};
  for (const U32 index : a) {
    State& state = states_[index];
    check_idle(state.accumulator, "reads", "an accumulator");
    check_fenced(state.written);
    check_fenced(state.accumulated);
    state.a_operand = use;
  }
  const auto shape = static_cast<U32>(accumulators.size());
  for (const U32 index : accumulators) {
    State& state = states_[index];
    check_idle(state.a_operand, "overwrites", "an A register");
    if (state.shape != shape) check_fenced(state.accumulated);
    check_fenced(state.written);
    check_fenced(state.read);
    state = {.accumulator = use, .accumulated = {fences_, instruction}, .shape = shape};
  }
}

void WgmmaQueue::wait(U32 pending_groups, AsyncReads& reads) {
  groups_.wait(pending_groups, [&](AsyncReads::Id read) {
    reads.finish(read);
    ++finished_;
  });
}

void WgmmaQueue::access(U32 instruction, Registers read, Registers written) {
  for (const U32 index : read) {
    State& state = states_[index];
    check_idle(state.accumulator, "reads", "an accumulator");
    check_idle(state.a_operand, "reads", "an A register");
    state.read = {fences_, instruction};
  }
  for (const U32 index : written) {
    check_writable(states_[index]);
    states_[index] = {.written = {fences_, instruction}};
  }
}

void WgmmaQueue::copy(U32 destination, Registers source) {
  State state = source.empty() ? State{} : states_[source[0]];
  if (!is_pending(state.accumulator)) check_writable(states_[destination]);
  if (!source.empty()) states_[source[0]].moved = true;
  state.a_operand = {};
  state.moved = false;
  state.read = states_[destination].read;
  states_[destination] = state;
}

}  // namespace kernelgen::sim
