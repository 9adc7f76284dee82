#include "tests/kernels/editable_call.h"

#include <span>

namespace kernelgen {

EditableCall::EditableCall(const kernelgen_call& original) : call(original) {
  for (const auto& [name, tensor] : std::span(original.arguments, original.argument_count)) add(name, *tensor);
}

EditableCall::EditableCall(const Spec& spec, const CallShape& shape, kernelgen_device device) {
  const auto made_up_address = [](std::uintptr_t number) { return reinterpret_cast<void*>((number + 1) << 40); };
  call = {.struct_size = sizeof call, .workspace = made_up_address(kMaxTensors), .workspace_bytes = 1UL << 40};
  for (std::size_t position = 0; position < spec.signature.size(); ++position) {
    const TensorLayout& layout = shape.tensors[position];
    const DTypeInfo& type = info_of(layout.dtype);
    const kernelgen_dtype dtype{type.dlpack_code, static_cast<std::uint8_t>(8 * type.bytes), 1};
    add(spec.signature[position].name,
        {made_up_address(position), device, layout.rank, dtype, layout.sizes.data(), layout.strides.data()});
  }
}

void EditableCall::leave_out(std::string_view name) {
  for (kernelgen_argument& argument : arguments) {
    if (argument.name == name) argument.tensor = nullptr;
  }
}

void EditableCall::add(std::string_view name, const kernelgen_tensor& tensor) {
  auto& [own_name, view] = *views_.emplace(name, View{tensor}).first;
  std::int64_t dense_stride = 1;
  for (int dimension = tensor.ndim - 1; dimension >= 0; --dimension) {
    view.sizes[dimension] = tensor.shape[dimension];
    view.strides[dimension] = tensor.strides != nullptr ? tensor.strides[dimension] : dense_stride;
    dense_stride *= tensor.shape[dimension];
  }
  view.tensor.shape = view.sizes.data();
  view.tensor.strides = view.strides.data();
  arguments.push_back({own_name.c_str(), &view.tensor});
  call.arguments = arguments.data();
  call.argument_count = arguments.size();
}

}  // namespace kernelgen
