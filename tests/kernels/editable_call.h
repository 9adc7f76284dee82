#pragma once

#include <kernelgen/kernelgen.h>

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "specs/spec.h"

namespace kernelgen {

// A kernelgen_call that owns its descriptions of the tensors, so that a test can change any of them.
class EditableCall {
 public:
  struct View {
    kernelgen_tensor tensor;
    std::array<std::int64_t, kMaxRank> sizes;
    std::array<std::int64_t, kMaxRank> strides;
  };

  explicit EditableCall(const kernelgen_call& original);
  // With aligned addresses that point at nothing, and a vast workspace.
  EditableCall(const Spec& spec, const CallShape& shape, kernelgen_device device);
  EditableCall(const EditableCall&) = delete;
  EditableCall& operator=(const EditableCall&) = delete;

  View& operator[](const std::string& name) { return views_.at(name); }
  void leave_out(std::string_view name);

  kernelgen_call call{};
  std::vector<kernelgen_argument> arguments;

 private:
  void add(std::string_view name, const kernelgen_tensor& tensor);

  std::map<std::string, View> views_;
};

}  // namespace kernelgen
