#pragma once

#include <cuda.h>

#include <functional>
#include <string_view>

namespace kernelgen::sim {

// A kernel, a copy or a memset, holding all that it needs to run again.
using Work = std::function<void()>;

// Runs the work now or, if the stream is capturing, adds it to the graph.
void submit(CUstream stream, const Work& work);

// For calls that may synchronise the device: a fault that invalidates the captures which forbid them.
void forbid_during_capture(std::string_view action);

}  // namespace kernelgen::sim
