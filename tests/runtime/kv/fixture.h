#pragma once

#include <cstdint>
#include <kernelgen/kv.hpp>
#include <string>
#include <vector>

#include "runtime/api/c_boundary.h"
#include "runtime/sim/simulator.h"
#include "tests/kernels/test_cache.h"
#include "tests/support/helpers.h"

namespace kernelgen {

inline constexpr std::int64_t kMebibyte = 1 << 20;
inline constexpr std::int64_t kGranule = 2 * kMebibyte;  // of virtual memory, on the simulator and on GPUs

// One driver function: how often it was called, and when it is to fail.
struct Tap {
  std::int64_t calls = 0;
  std::int64_t failing_call = -1;
  CUresult failure = CUDA_ERROR_OUT_OF_MEMORY;

  void fail_after(std::int64_t more_calls) { failing_call = calls + more_calls; }
};

struct Taps {
  Tap create, map, access, unmap, upload, device_copy, launch, allocate, stream_wait, context_wait;
  std::size_t uploaded_bytes = 0;
  std::size_t unpinned_bytes = 0;  // of those

  std::int64_t waits() const { return stream_wait.calls + context_wait.calls; }
};

// Drives the public API through a tapped driver, on a simulated CUDA device or on the GPU of KERNELGEN_TEST_DEVICE.
class KvTest : public testing::Test {
 protected:
  KvTest();

  static Taps& taps();
  Device tapped() const { return context.get()->engine->device_for(device); }

  // Layers with one int32 "value" for each token or sequence, and as much "ballast" as fills a page of `page_bytes`.
  kernelgen_kv_layer paged(std::int64_t page_size, std::int64_t window = 0, std::int64_t page_bytes = 256);
  kernelgen_kv_layer recurrent(std::int64_t page_bytes = 256);

  Context context;
  kernelgen_device device;

 private:
  struct Formats {
    std::array<std::int64_t, 2> sizes;
    std::array<kernelgen_kv_format, 2> tensors;
  };
  std::vector<std::unique_ptr<Formats>> formats_;
};

// Of the device under test. On a GPU they wait for the legacy stream.
void read_device(void* to, const void* from, std::size_t bytes);
void write_device(void* to, const void* from, std::size_t bytes);

template <class Value = std::int32_t>
Value element(const kernelgen_tensor* tensor, std::int64_t row, std::int64_t column = 0) {
  Value value{};
  read_device(&value, static_cast<Value*>(tensor->data) + row * tensor->strides[0] + column, sizeof value);
  return value;
}

inline void set_element(const kernelgen_tensor* tensor, std::int64_t row, std::int64_t column, std::int32_t value) {
  write_device(static_cast<std::int32_t*>(tensor->data) + row * tensor->strides[0] + column, &value, sizeof value);
}

std::vector<std::int32_t> values_of(const kernelgen_tensor* vector);

using Extensions = std::vector<kernelgen_kv_extension>;

inline void step(const KvCache& cache, const Extensions& extensions, const KvStepOptions& options = {}) {
  cache.begin(extensions, options);
  cache.commit();
}

// All of its figures, to compare.
std::vector<std::int64_t> figures_of(const kernelgen_kv_usage& usage);

// The message of the Exception that `action` throws. The test fails if there is none, or it has another status.
template <class Action>
std::string failure_of(kernelgen_status status, Action action) {
  try {
    action();
  } catch (const Exception& error) {
    EXPECT_EQ(error.status(), status) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "no error was thrown";
  return "";
}

#define EXPECT_REFUSED(call, text) EXPECT_THAT(failure_of(KERNELGEN_BAD_INPUT, [&] { call; }), testing::HasSubstr(text))

}  // namespace kernelgen
