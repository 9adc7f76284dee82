#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

// X(member, symbol, version) for each Driver API function in use. The version pins the signature, since newer
// drivers give some names more arguments.
#define KERNELGEN_DRIVER_FUNCTIONS(X)                                \
  X(init, cuInit, 2000)                                              \
  X(driver_get_version, cuDriverGetVersion, 2020)                    \
  X(get_error_string, cuGetErrorString, 6000)                        \
  X(device_get_count, cuDeviceGetCount, 2000)                        \
  X(device_get, cuDeviceGet, 2000)                                   \
  X(device_get_name, cuDeviceGetName, 2000)                          \
  X(device_get_attribute, cuDeviceGetAttribute, 2000)                \
  X(primary_context_retain, cuDevicePrimaryCtxRetain, 7000)          \
  X(context_get_device, cuCtxGetDevice, 2000)                        \
  X(context_get_id, cuCtxGetId, 12000)                               \
  X(context_push, cuCtxPushCurrent, 4000)                            \
  X(context_pop, cuCtxPopCurrent, 4000)                              \
  X(context_synchronize, cuCtxSynchronize, 2000)                     \
  X(module_load_data, cuModuleLoadData, 2000)                        \
  X(module_get_function, cuModuleGetFunction, 2000)                  \
  X(function_set_attribute, cuFuncSetAttribute, 9000)                \
  X(launch_kernel, cuLaunchKernel, 4000)                             \
  X(launch_kernel_ex, cuLaunchKernelEx, 11060)                       \
  X(tensor_map_encode_tiled, cuTensorMapEncodeTiled, 12000)          \
  X(tensor_map_replace_address, cuTensorMapReplaceAddress, 12000)    \
  X(memory_allocate, cuMemAlloc, 3020)                               \
  X(memory_free, cuMemFree, 3020)                                    \
  X(host_allocate, cuMemHostAlloc, 2020)                             \
  X(host_free, cuMemFreeHost, 2000)                                  \
  X(host_register, cuMemHostRegister, 6050)                          \
  X(host_device_address, cuMemHostGetDevicePointer, 3020)            \
  X(memory_set_async, cuMemsetD8Async, 3020)                         \
  X(copy_to_device_async, cuMemcpyHtoDAsync, 3020)                   \
  X(copy_to_host_async, cuMemcpyDtoHAsync, 3020)                     \
  X(copy_on_device_async, cuMemcpyDtoDAsync, 3020)                   \
  X(address_reserve, cuMemAddressReserve, 10020)                     \
  X(address_free, cuMemAddressFree, 10020)                           \
  X(mapping_granularity, cuMemGetAllocationGranularity, 10020)       \
  X(physical_create, cuMemCreate, 10020)                             \
  X(physical_release, cuMemRelease, 10020)                           \
  X(memory_map, cuMemMap, 10020)                                     \
  X(memory_unmap, cuMemUnmap, 10020)                                 \
  X(memory_set_access, cuMemSetAccess, 10020)                        \
  X(stream_create, cuStreamCreate, 2000)                             \
  X(stream_destroy, cuStreamDestroy, 4000)                           \
  X(stream_synchronize, cuStreamSynchronize, 2000)                   \
  X(stream_get_id, cuStreamGetId, 12000)                             \
  X(stream_wait_event, cuStreamWaitEvent, 3020)                      \
  X(stream_is_capturing, cuStreamIsCapturing, 10000)                 \
  X(stream_begin_capture, cuStreamBeginCapture, 10010)               \
  X(stream_end_capture, cuStreamEndCapture, 10000)                   \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010) \
  X(graph_instantiate, cuGraphInstantiateWithFlags, 11040)           \
  X(graph_launch, cuGraphLaunch, 10000)                              \
  X(graph_destroy, cuGraphDestroy, 10000)                            \
  X(graph_exec_destroy, cuGraphExecDestroy, 10000)                   \
  X(event_create, cuEventCreate, 2000)                               \
  X(event_destroy, cuEventDestroy, 4000)                             \
  X(event_record, cuEventRecord, 2000)                               \
  X(event_query, cuEventQuery, 2000)                                 \
  X(event_synchronize, cuEventSynchronize, 2000)                     \
  X(event_elapsed_time, cuEventElapsedTime, 2000)

namespace kernelgen {

// Memory that a call's kernels may touch.
struct DeclaredBuffer {
  enum class Use : std::uint8_t {
    kRead,
    kWrite,    // may be read too
    kScratch,  // like kWrite, and poisoned before the call's first kernel
  };

  std::string_view name;
  std::uint64_t address;
  std::size_t bytes;
  Use use;
};

// The real driver and the simulator fill the same table, so the runtime has one code path.
struct Driver {
#define KERNELGEN_DECLARE(member, symbol, version) PFN_##symbol##_v##version member = nullptr;
  KERNELGEN_DRIVER_FUNCTIONS(KERNELGEN_DECLARE)
#undef KERNELGEN_DECLARE

  // The rest is set by the simulator alone, which loads PTX where a GPU loads a cubin.

  // Confines this thread's next launches, captured ones too, to `buffers`. An empty list ends that: kernels may then
  // touch whatever the driver allocated or mapped. Pinned memory with CU_MEMHOSTALLOC_DEVICEMAP is always in reach.
  void (*declare_buffers)(std::span<const DeclaredBuffer> buffers) = nullptr;
  // Makes kernels and copies fault on this memory wherever it is mapped later, while the host may still touch it.
  CUresult (*keep_kernels_out)(CUmemGenericAllocationHandle memory) = nullptr;
  // The whole story of this thread's last failed call.
  std::string (*describe_fault)() = nullptr;

  bool is_simulator() const { return declare_buffers != nullptr; }

  bool is_capturing(CUstream stream) const;

  // Throws a device error that names `action` unless the call succeeded.
  void check(CUresult result, std::string_view action) const {
    if (result != CUDA_SUCCESS) report_failure(result, action);
  }

 private:
  [[noreturn]] void report_failure(CUresult result, std::string_view action) const;
};

// While it lives, this thread may allocate, free and wait without spoiling a stream capture, its own or another's.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) { driver_.exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Opens and initialises the installed CUDA driver. Fails as unavailable, saying where it looked.
Driver open_cuda_driver();

// The same, opened on first use and kept.
const Driver& cuda_driver();

}  // namespace kernelgen
