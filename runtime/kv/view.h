#pragma once

#include <kernelgen/kernelgen.h>

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/kv/layer.h"
#include "specs/dtype.h"

namespace kernelgen::kv {

class Pool;
class StepTensors;

// What a tensor of a pool or of a step is.
struct Origin {
  static constexpr int kAny = -1;
  enum class Role : std::uint8_t {
    kMemory,   // a layer's cache or state
    kOffsets,  // the step's cu_seqlens
    kPages,    // its slots, or its block table
    kStates,   // its state slots
    kOther,
  };

  Pool* pool = nullptr;
  const StepTensors* step = nullptr;
  std::string name;
  Role role = Role::kOther;
  int group = kAny;
  int layer = kAny;
  Convention convention;
};

// A kernelgen_tensor with its sizes and strides. Each entry of its first dimension is dense.
class View {
 public:
  View(kernelgen_device device, std::uint64_t address, DType dtype, std::vector<std::int64_t> sizes,
       std::int64_t entry_bytes, Origin origin = {});
  View(View&&) = default;  // a moved vector keeps its elements where they are

  const kernelgen_tensor* get() const { return &tensor_; }
  const Origin& origin() const { return origin_; }
  void resize(std::int64_t entries) { sizes_[0] = entries; }

 private:
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> strides_;
  kernelgen_tensor tensor_;
  Origin origin_;
};

}  // namespace kernelgen::kv
