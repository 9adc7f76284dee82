#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <vector>

#include "runtime/sim/lanes.h"
#include "runtime/sim/simulator.h"
#include "support/format.h"

namespace kernelgen::sim {

// Makes a simulated device current until the end of the scope.
class ScopedDevice {
 public:
  explicit ScopedDevice(std::string_view target = "sm_80");
  ScopedDevice(const ScopedDevice&) = delete;
  ScopedDevice& operator=(const ScopedDevice&) = delete;
  ~ScopedDevice();
};

// Throws the fault's story unless the call succeeded.
void must(CUresult result);

CUfunction load_function(const std::string& ptx, const char* name = "test");

template <class T>
DeclaredBuffer buffer_of(std::string_view name, const std::vector<T>& values, DeclaredBuffer::Use use) {
  return {name, device_address(values.data()), values.size() * sizeof(T), use};
}

// The arguments of cuTensorMapEncodeTiled.
struct MapSpec {
  U64 address = 0;
  std::vector<cuuint64_t> sizes;
  std::vector<cuuint64_t> strides;
  std::vector<cuuint32_t> box;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT16;
  std::vector<cuuint32_t> steps = {1, 1, 1, 1, 1};
  CUtensorMapFloatOOBfill fill = CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;

  CUresult encode(CUtensorMap* map) const;
};

inline constexpr std::size_t kBufferWords = 1024;

// A kernel `test(in, out)`. Its body finds these ready:
//   %t, %block    the thread's and the block's index
//   %in, %out     buffers of 1,024 words: `in` holds 0, 1, 2... and is read-only, `out` holds zeros
//   %my_in, %my_out   the addresses of their word %t
//   %s, %my_s     8 KiB of shared memory, and its word %t
//   %p0.., %h0.., %r0.., %d0..   registers of 1, 16, 32 and 64 bits
struct Snippet {
  std::string body;
  U32 threads = 32;
  U32 blocks = 1;
  std::string target = "sm_80";
  std::string module_variables;
  std::string directives;
  bool dependent = false;
  // A third argument, at %map. Its address is an offset into `in`, or into `out`.
  std::optional<MapSpec> map;
  bool maps_out = false;

  std::string ptx() const;
  CUresult launch(CUfunction function, CUstream stream, void** arguments) const;
};

struct Outcome {
  CUresult result = CUDA_SUCCESS;
  std::string fault;
  std::vector<U32> out;
  Counters counters;
};

Outcome run(const Snippet& snippet);

// Runs the snippet, which must pass, and returns each thread's %r0.
std::vector<U32> results_of(Snippet snippet);

// A spin until the mbarrier's phase of this parity is over.
std::string wait_on(std::string_view barrier, std::string_view parity = "0");

template <class Function>
std::vector<U32> for_threads(U32 threads, Function value_of) {
  std::vector<U32> values(threads);
  for (U32 thread = 0; thread < threads; ++thread) values[thread] = value_of(thread);
  return values;
}

}  // namespace kernelgen::sim
