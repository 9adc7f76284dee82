#pragma once

#include <kernelgen/kernelgen.h>

#include <cstdint>
#include <vector>

#include "specs/dtype.h"

namespace kernelgen::kv {

// A kernelgen_tensor with its sizes and strides. Each entry of its first dimension is dense.
class View {
 public:
  View(kernelgen_device device, std::uint64_t address, DType dtype, std::vector<std::int64_t> sizes,
       std::int64_t entry_bytes);
  View(View&&) = default;  // a moved vector keeps its elements where they are

  const kernelgen_tensor* get() const { return &tensor_; }
  void resize(std::int64_t entries) { sizes_[0] = entries; }

 private:
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> strides_;
  kernelgen_tensor tensor_;
};

}  // namespace kernelgen::kv
