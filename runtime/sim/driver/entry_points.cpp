#include "runtime/sim/driver/entry_points.h"

#include "runtime/sim/simulator.h"
#include "support/per_thread.h"

namespace kernelgen::sim {
namespace {

struct LastFault {
  std::string message;
};

std::string& last_fault() { return PerThread<LastFault>::get().message; }

constexpr auto kErrorTexts = std::to_array<std::pair<CUresult, const char*>>({
    {CUDA_SUCCESS, "success"},
    {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
    {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
    {CUDA_ERROR_INVALID_DEVICE, "no such device"},
    {CUDA_ERROR_INVALID_CONTEXT, "invalid context"},
    {CUDA_ERROR_NO_BINARY_FOR_GPU, "the module is for another GPU"},
    {CUDA_ERROR_INVALID_PTX, "invalid PTX"},
    {CUDA_ERROR_INVALID_HANDLE, "invalid handle"},
    {CUDA_ERROR_ILLEGAL_STATE, "not allowed in this state"},
    {CUDA_ERROR_NOT_FOUND, "not found"},
    {CUDA_ERROR_ILLEGAL_ADDRESS, "illegal memory access"},
    {CUDA_ERROR_LAUNCH_TIMEOUT, "the kernel never ends"},
    {CUDA_ERROR_ILLEGAL_INSTRUCTION, "illegal use of an instruction"},
    {CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address"},
    {CUDA_ERROR_INVALID_PC, "invalid branch target"},
    {CUDA_ERROR_LAUNCH_FAILED, "the kernel failed"},
    {CUDA_ERROR_NOT_SUPPORTED, "not supported"},
    {CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not allowed during stream capture"},
    {CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture was invalidated"},
    {CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a capture waited for work outside it"},
    {CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream was used during stream capture"},
    {CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture"},
    {CUDA_ERROR_CAPTURED_EVENT, "the event was recorded during stream capture"},
    {CUDA_ERROR_UNKNOWN, "unknown error"},
});

// This one must leave the last fault's story alone.
CUresult get_error_string(CUresult result, const char** text) noexcept {
  if (text == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *text = nullptr;
  for (const auto& [code, description] : kErrorTexts) {
    if (code == result) *text = description;
  }
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

Driver make_driver() {
  Driver table;
  table.get_error_string = get_error_string;
  table.describe_fault = [] { return last_fault(); };
  add_device_functions(table);
  add_module_functions(table);
  add_memory_functions(table);
  add_virtual_memory_functions(table);
  add_stream_functions(table);
  add_tensor_map_functions(table);
  add_work_functions(table);
  return table;
}

}  // namespace

CUresult record_fault(CUresult code, std::string_view story) noexcept {
  last_fault() = story;
  return code;
}

CUresult record_current_exception() noexcept {
  try {
    throw;
  } catch (const Fault& cause) {
    return record_fault(cause.code(), cause.what());
  } catch (const std::bad_alloc&) {
    return record_fault(CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& cause) {
    return record_fault(CUDA_ERROR_UNKNOWN, cause.what());
  }
}

const Driver& driver() {
  struct Table {
    Driver functions = make_driver();
  };
  return the<Table>().functions;
}

}  // namespace kernelgen::sim
