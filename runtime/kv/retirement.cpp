#include "runtime/kv/retirement.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>
#include <vector>

#include "runtime/kv/stream_order.h"
#include "support/fork.h"

namespace kernelgen::kv {
namespace {

using Objects = std::vector<std::shared_ptr<const void>>;

struct Retired {
  std::atomic<bool> any = false;
  ForkSafeMutex mutex;
  // By process generation and device, so that a forked child never frees its parent's.
  std::map<std::tuple<std::uint32_t, const Driver*, int>, Objects> by_device;
  Objects inherited;
};

bool sees_capture(const Driver& driver, Streams streams) {
  const auto is_capturing = [&](CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    return driver.stream_is_capturing(stream, &status) == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT ||
           status != CU_STREAM_CAPTURE_STATUS_NONE;
  };
  return is_capturing(nullptr) || std::ranges::any_of(streams, is_capturing);
}

void keep(Objects objects, Device device) {
  auto& retired = process_wide<Retired>();
  const std::lock_guard lock(retired.mutex);
  Objects& kept = retired.by_device[{process_generation(), device.driver, device.ordinal}];
  for (auto& object : objects) kept.push_back(std::move(object));
  retired.any = true;
}

Objects take_kept(Device device) {
  auto& retired = process_wide<Retired>();
  const std::lock_guard lock(retired.mutex);
  auto entry = retired.by_device.extract({process_generation(), device.driver, device.ordinal});
  retired.any = !retired.by_device.empty();
  return entry ? std::move(entry.mapped()) : Objects{};
}

}  // namespace

void free_unless_capturing(std::shared_ptr<const void> object, Device device, Streams streams) {
  Objects one;
  one.push_back(std::move(object));
  keep(std::move(one), device);
  free_retired(device, streams);
}

void free_retired(Device device, Streams streams) {
  if (!process_wide<Retired>().any) return;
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
  auto& retired = process_wide<Retired>();
  const std::lock_guard lock(retired.mutex);
  retired.inherited.push_back(std::move(object));
}

}  // namespace kernelgen::kv
