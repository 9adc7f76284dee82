#include "runtime/sim/interruption.h"

#include <utility>

#include "runtime/sim/fault.h"

namespace kernelgen::sim {
namespace {

constexpr std::chrono::milliseconds kPeriod{100};

thread_local Interruption* current = nullptr;

}  // namespace

Interruption::Interruption(std::function<bool()> should_stop)
    : should_stop_(std::move(should_stop)), outer_(std::exchange(current, this)) {}

Interruption::~Interruption() { current = outer_; }

void Interruption::poll() {
  if (current == nullptr) return;
  using Clock = std::chrono::steady_clock;
  if (Clock::now() < current->next_question_) return;
  if (current->next_question_ != Clock::time_point{} && current->should_stop_())
    fault(CUDA_ERROR_LAUNCH_FAILED, "the launch was interrupted");
  current->next_question_ = Clock::now() + kPeriod;
}

}  // namespace kernelgen::sim
