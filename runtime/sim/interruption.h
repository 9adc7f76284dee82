#pragma once

#include <chrono>
#include <functional>

namespace kernelgen::sim {

// While one lives, this thread's simulated launches ask it about ten times a second whether to stop. One that stops
// fails like one with a fault.
class Interruption {
 public:
  explicit Interruption(std::function<bool()> should_stop);
  ~Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  // For the simulator to call often.
  static void poll();

 private:
  std::function<bool()> should_stop_;
  Interruption* outer_;
  std::chrono::steady_clock::time_point next_question_;  // set by the first poll, so a launch on a GPU reads no clock
};

}  // namespace kernelgen::sim
