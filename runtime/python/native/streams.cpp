// Waiting on the host, for tensors whose library has streams that cannot be made to wait.
#include "runtime/python/native/binding.h"
#include "runtime/python/native/gil.h"

namespace kernelgen::python {
namespace {

// A stream that is being captured runs nothing yet, and waiting for it would end the capture.
void wait_for_stream(int ordinal, std::uintptr_t handle) {
  without_gil([&] {
    const Driver& driver = cuda_driver();
    const DeviceScope scope({&driver, ordinal});
    if (driver.is_capturing(stream_from(handle))) return;
    driver.check(driver.stream_synchronize(stream_from(handle)), "waiting for the call's kernels");
  });
}

}  // namespace

void bind_streams(nb::module_& module) { module.def("wait_for_stream", &wait_for_stream); }

}  // namespace kernelgen::python
