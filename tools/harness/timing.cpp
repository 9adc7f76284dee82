#include "tools/harness/timing.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace kernelgen::harness {
namespace {

constexpr double kMeasuringSeconds = 0.5;
constexpr double kLeastSamples = 10;
constexpr double kMostSamples = 200;
constexpr int kSamplesPerWarmUp = 4;

class Sampler {
 public:
  Sampler(Device device, const Stream& stream, const std::function<void()>& enqueue)
      : stream_(stream), enqueue_(enqueue), cache_filler_(*device.driver, 2UL * properties_of(device).l2_bytes) {}

  // All samples are queued before any is awaited, and the fill keeps the GPU busy while the host queues the next.
  // So the time between two events is the GPU's alone.
  std::vector<double> sorted_seconds(int count) {
    std::vector<std::pair<Event, Event>> events;
    while (std::ssize(events) < count) events.emplace_back(stream_.driver(), stream_.driver());
    for (auto& [start, end] : events) {
      cache_filler_.fill(0, stream_);
      start.record(stream_);
      enqueue_();
      end.record(stream_);
    }
    std::vector<double> seconds;
    seconds.reserve(count);
    for (const auto& [start, end] : events) seconds.push_back(end.seconds_since(start));
    std::ranges::sort(seconds);
    return seconds;
  }

 private:
  const Stream& stream_;
  const std::function<void()>& enqueue_;
  DeviceBuffer cache_filler_;
};

}  // namespace

Timing time_on_device(Device device, const Stream& stream, const std::function<void()>& enqueue) {
  Sampler sampler(device, stream, enqueue);
  // The first of these two may include one-off costs.
  const double estimate = sampler.sorted_seconds(2).front();
  const int count = static_cast<int>(std::clamp(kMeasuringSeconds / estimate, kLeastSamples, kMostSamples));
  sampler.sorted_seconds(count / kSamplesPerWarmUp);
  const std::vector<double> seconds = sampler.sorted_seconds(count);
  return {std::midpoint(seconds[(count - 1) / 2], seconds[count / 2]), seconds.front(), seconds.back(), count};
}

}  // namespace kernelgen::harness
