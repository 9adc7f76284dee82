// Stands in for the library through which CuTe DSL's launchers reach the CUDA runtime. It hands each launch to a hook.

namespace {

using LaunchHook = int (*)(const void* config, void** arguments);

LaunchHook launch_hook = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

void set_cute_launch_hook(LaunchHook hook) { launch_hook = hook; }

int _cudaLaunchKernelEx(const void* config, void* /*kernel*/, void** arguments) {
  return launch_hook(config, arguments);
}

int _cudaGetDevice(int* device) {
  *device = 0;
  return 0;
}

int _cudaSetDevice(int /*device*/) { return 0; }

// The hook has the PTX, so no cubin is loaded.
int cuda_dialect_init_library_once() { return 0; }
void cuda_dialect_unload_library_once() {}

// These need only link: they load the cubin, or report errors that the hook keeps to itself.
const char* cuda_dialect_get_error_name() { return ""; }
void CuteDSLRT_TVMFFISetRaisedCudaError() {}
int _cudaLibraryLoadData() { return 1; }
int _cudaLibraryGetKernel() { return 1; }
int _cudaDeviceGetAttribute() { return 1; }
int _cuKernelGetAttribute() { return 1; }
int _cudaFuncSetAttribute() { return 1; }
int _cudaKernelSetAttributeForDevice() { return 1; }
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
