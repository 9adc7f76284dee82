#pragma once

#include <cuda.h>

#include <array>
#include <deque>
#include <map>
#include <string>
#include <vector>

// A libcuda that runs nothing and records what it is asked. Tests link to it for these controls, and the runtime opens
// the same file through KERNELGEN_DRIVER.
namespace kernelgen::stub {

struct Context {
  CUdevice device;
  unsigned long long id;
};

struct Gpu {
  int capability;
  int sm_count;
  Context primary;
};

// Stands for a module, and for its one function.
struct Module {
  unsigned long long context_id;
  std::string magic;  // the image's first four bytes
  int max_shared_bytes = 48 << 10;
};

struct Launch {
  unsigned long long context_id;
  CUstream stream;
};

struct State {
  std::array<Gpu, 2> gpus;  // in place, as the runtime keeps the addresses of their primary contexts
  CUresult init_result = CUDA_SUCCESS;
  CUresult launch_result = CUDA_SUCCESS;
  std::string null_symbol;  // its lookup succeeds and gives a null pointer

  std::map<std::string, int> versions_asked;
  std::deque<Module> modules;
  std::vector<Context*> context_stack;
  int launch_count = 0;
  int launches_awaited = 0;  // those made before the host last waited for their stream
  Launch last_launch{};
};

[[gnu::visibility("default")]] State& state();
// Starts over with two GPUs, of compute capability 8.0 and 8.6.
[[gnu::visibility("default")]] void reset();
[[gnu::visibility("default")]] Context new_context(CUdevice device);

}  // namespace kernelgen::stub
