// The examples' GPU, on the simulator.

#include <cstring>
#include <deque>

#include "examples/gpu.h"
#include "runtime/sim/simulator.h"
#include "tests/kernels/rig.h"

namespace {

using namespace kernelgen;

struct Simulator {
  // This is the device that host tensors run on.
  DeviceScope scope{{&sim::driver(), sim::device_ordinal(default_target(), default_target().usual_sm_count)}};
  harness::Stream stream{sim::driver()};
  std::deque<harness::DeviceBuffer> buffers;
};

Simulator& simulator() {
  static auto* const kept = new Simulator;  // the driver's own statics may end before it would
  return *kept;
}

}  // namespace

kernelgen_device gpu::device() { return {KERNELGEN_DEVICE_HOST, 0}; }

void* gpu::stream() { return simulator().stream.get(); }

void* gpu::allocate(std::size_t bytes) { return simulator().buffers.emplace_back(sim::driver(), bytes).data(); }

void gpu::copy(void* to, const void* from, std::size_t bytes) { std::memcpy(to, from, bytes); }

std::function<void()> gpu::capture(const std::function<void()>& enqueue) {
  return [graph = std::make_shared<CapturedGraph>(simulator().stream, enqueue)] { graph->replay(); };
}
