#pragma once

#include "support/format.h"
#include "support/kernel_source.h"

namespace kernelgen {

inline KernelSource small_kernel(int factor = 3) {
  return {.name = "scale",
          .text = formatted("#include \"math/times.cuh\"\n"
                            "extern \"C\" __global__ void scale(int* x) {{ *x = times(*x, {}); }}\n",
                            factor),
          .headers = {{"math/times.cuh", "#include \"math/int.cuh\"\nInt times(Int a, Int b) { return a * b; }\n"},
                      {"math/int.cuh", "using Int = int;\n"}}};
}

}  // namespace kernelgen
