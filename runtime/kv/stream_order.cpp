#include "runtime/kv/stream_order.h"

namespace kernelgen::kv {

void wait_for_device(const Driver& driver) {
  driver.check(driver.context_synchronize(), "waiting for the KV pool's work");
}

// A new stream may get the handle of one that was destroyed with work still queued.
bool StreamOrder::is_current(Device device, CUstream stream) const {
  if (stream != current_ || stream == CU_STREAM_PER_THREAD) return false;
  if (stream == nullptr || stream == CU_STREAM_LEGACY) return true;
  StreamId id = 0;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  const Driver& driver = *device.driver;
  return driver.stream_is_capturing(stream, &capture) == CUDA_SUCCESS && capture == CU_STREAM_CAPTURE_STATUS_NONE &&
         driver.stream_get_id(stream, &id) == CUDA_SUCCESS && id == id_of_current_;
}

std::optional<StreamOrder::StreamId> StreamOrder::use(Device device, CUstream stream) {
  const Driver& driver = *device.driver;
  const DeviceScope scope(device);
  if (driver.is_capturing(stream)) return std::nullopt;
  StreamId id = 0;
  driver.check(driver.stream_get_id(stream == CU_STREAM_LEGACY ? nullptr : stream, &id), "identifying the stream");
  const std::lock_guard lock(mutex_);
  if (others_are_busy_ || current_id_.value_or(id) != id) {
    current_ = CU_STREAM_PER_THREAD;       // work that another thread queues during the wait must not count as ordered
    const RelaxedCapture relaxed(driver);  // another GPU may be capturing
    wait_for_device(driver);
  }
  others_are_busy_ = false;
  current_id_ = id_of_current_ = id;
  current_ = stream;
  return id;
}

void StreamOrder::note_work_on(StreamId id) {
  const std::lock_guard lock(mutex_);
  if (current_id_ == id) return;
  others_are_busy_ = true;
  current_ = CU_STREAM_PER_THREAD;
}

}  // namespace kernelgen::kv
