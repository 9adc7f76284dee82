// gpu.h on the first GPU, through CUDA's driver. Link with -lcuda.
#include <cuda.h>

#include <stdexcept>

#include "gpu.h"

namespace {

void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* message = nullptr;
  cuGetErrorString(result, &message);
  throw std::runtime_error(message != nullptr ? message : "unknown CUDA error");
}

CUstream open_gpu() {
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  check(cuInit(0));
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxSetCurrent(context));
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

CUstream the_stream() {
  static CUstream stream = open_gpu();
  return stream;
}

}  // namespace

kernelgen_device gpu::device() { return {KERNELGEN_DEVICE_CUDA, 0}; }

void* gpu::stream() { return the_stream(); }

void* gpu::allocate(std::size_t bytes) {
  the_stream();  // makes the context current
  CUdeviceptr address = 0;
  check(cuMemAlloc(&address, bytes));
  return reinterpret_cast<void*>(address);  // NOLINT(*-no-int-to-ptr)
}

void gpu::copy(void* to, const void* from, std::size_t bytes) {
  check(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), bytes, the_stream()));
  check(cuStreamSynchronize(the_stream()));
}

std::function<void()> gpu::capture(const std::function<void()>& enqueue) {
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  check(cuStreamBeginCapture(the_stream(), CU_STREAM_CAPTURE_MODE_GLOBAL));
  enqueue();
  check(cuStreamEndCapture(the_stream(), &graph));
  check(cuGraphInstantiateWithFlags(&executable, graph, 0));
  check(cuGraphDestroy(graph));
  return [executable] { check(cuGraphLaunch(executable, the_stream())); };
}
