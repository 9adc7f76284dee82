#include "runtime/kv/retirement.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/kv/stream_order.h"

namespace kernelgen::kv {
namespace {

using Objects = std::vector<std::shared_ptr<const void>>;

struct Process {
  const Process* parent = nullptr;
  std::int64_t fork_depth = 0;
  std::atomic<bool> any_retired = false;
  std::mutex mutex;
  std::map<std::pair<const Driver*, int>, Objects> retired;  // by device
  Objects inherited;
};

// Never destroyed, since the driver may have shut down by then. A forked child starts one of its own.
Process& this_process() {
  static Process* process = new Process;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { process = new Process{process, process->fork_depth + 1}; });
  return *process;
}

bool sees_capture(const Driver& driver, Streams streams) {
  const auto is_capturing = [&](CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return driver.stream_is_capturing(stream, &status) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ||
           status != CU_STREAM_CAPTURE_STATUS_NONE;
  };
  return is_capturing(nullptr) || std::ranges::any_of(streams, is_capturing);
}

void keep(Objects objects, Device device) {
  Process& process = this_process();
  const std::lock_guard lock(process.mutex);
  Objects& kept = process.retired[{device.driver, device.ordinal}];
  for (auto& object : objects) kept.push_back(std::move(object));
  process.any_retired = true;
}

Objects take_kept(Device device) {
  Process& process = this_process();
  const std::lock_guard lock(process.mutex);
  auto entry = process.retired.extract({device.driver, device.ordinal});
  process.any_retired = !process.retired.empty();
  return entry ? std::move(entry.mapped()) : Objects{};
}

}  // namespace

std::int64_t fork_depth() { return this_process().fork_depth; }

void free_unless_capturing(std::shared_ptr<const void> object, Device device, Streams streams) {
  Objects one;
  one.push_back(std::move(object));
  keep(std::move(one), device);
  free_retired(device, streams);
}

void free_retired(Device device, Streams streams) {
  if (!this_process().any_retired) return;
  const Driver& driver = *device.driver;
  const DeviceScope scope(device);
  const RelaxedCapture relaxed(driver);  // another GPU may be capturing
  Objects objects = take_kept(device);
  if (objects.empty()) return;
  // After any other failure the device runs nothing.
  if (sees_capture(driver, streams) || driver.context_synchronize() == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) {
    keep(std::move(objects), device);
  }
}

void abandon_inherited(std::shared_ptr<const void> object) {
  const std::lock_guard lock(this_process().mutex);
  this_process().inherited.push_back(std::move(object));
}

}  // namespace kernelgen::kv
