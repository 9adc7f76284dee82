#include "runtime/kv/stream_order.h"

namespace kernelgen::kv {

void wait_for_device(const Driver& driver) {
  driver.check(driver.context_synchronize(), "waiting for the KV pool's work");
}

std::optional<StreamOrder::StreamId> StreamOrder::use(Device device, CUstream stream) {
  const Driver& driver = *device.driver;
  const DeviceScope scope(device);
  if (driver.is_capturing(stream)) return std::nullopt;
  StreamId id = 0;
  driver.check(driver.stream_get_id(stream == CU_STREAM_LEGACY ? nullptr : stream, &id), "identifying the stream");
  const std::lock_guard lock(mutex_);
  if (others_are_busy_ || current_id_.value_or(id) != id) {
    current_ = CU_STREAM_PER_THREAD;  // work that another thread queues during the wait must not count as ordered
    wait_for_device(driver);
  }
  others_are_busy_ = false;
  current_id_ = id;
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
