#pragma once

#include <functional>

#include "runtime/device.h"
#include "tools/harness/device_objects.h"

namespace kernelgen::harness {

struct Timing {
  double median_seconds;
  double least_seconds;
  double most_seconds;
  int samples;
};

// Times the work that `enqueue` puts on the stream, with events. It warms the device up, then takes 10 to 200 samples,
// as many as fit in about half a second, overwriting the L2 cache before each.
Timing time_on_device(Device device, const Stream& stream, const std::function<void()>& enqueue);

}  // namespace kernelgen::harness
