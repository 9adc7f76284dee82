// What an engine has of its own: a device, a stream, memory and graphs. gpu_cuda.cpp provides them with CUDA.
#pragma once

#include <kernelgen/kernelgen.h>

#include <cstddef>
#include <functional>

namespace gpu {

kernelgen_device device();
void* stream();

// Aligned to 256 bytes, and kept until the program ends.
void* allocate(std::size_t bytes);

// In either direction. It follows the stream's work, and has finished when it returns.
void copy(void* to, const void* from, std::size_t bytes);

// Records what `enqueue` puts on the stream, and returns a function that replays it.
std::function<void()> capture(const std::function<void()>& enqueue);

}  // namespace gpu
