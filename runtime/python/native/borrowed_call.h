#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "runtime/python/native/binding.h"
#include "runtime/python/native/dlpack.h"
#include "runtime/python/native/pooled_call.h"

namespace kernelgen::python {

// A Python call's keyword arguments as a kernelgen_call. It borrows from the dict, which must outlive it.
//
// A tensor is an object whose type has DLPack's C exchange API, a kernelgen.Tensor, or a pair of a DLPack capsule and
// the name of its true dtype, or None.
class BorrowedCall {
 public:
  explicit BorrowedCall(const Signature& signature) : signature_(signature) {}
  BorrowedCall(const BorrowedCall&) = delete;
  BorrowedCall& operator=(const BorrowedCall&) = delete;

  // False if Python must first export a tensor, or refuse one; as it does one that needs `gradients`, if they are on.
  bool borrow(const nb::dict& arguments, bool gradients);

  kernelgen_call& call() { return call_; }
  // That of the first tensor that has one, or null.
  const dlpack::Exchange* exchange() const { return exchange_; }
  const std::optional<kernelgen_tensor>& workspace() const { return workspace_; }
  const PooledCall& pooled() const { return pooled_; }
  // Tells their library which tensors the call wrote, and gives them by name.
  const nb::dict& report_writes() const;

 private:
  bool borrow_option(const char* name, nb::handle value);
  bool borrow_tensor(const char* name, nb::handle value, bool written, kernelgen_tensor& tensor);

  const Signature& signature_;
  bool gradients_ = false;
  const dlpack::Exchange* exchange_ = nullptr;
  std::array<kernelgen_tensor, kMaxTensors> tensors_;
  std::array<kernelgen_argument, kMaxTensors> arguments_;
  kernelgen_call call_{.struct_size = sizeof(kernelgen_call), .arguments = arguments_.data()};
  std::optional<kernelgen_tensor> workspace_;
  PooledCall pooled_;
  nb::dict written_;
  nb::handle write_hook_;
  nb::list hooked_;
};

// The tensor of a DLPack capsule, which stays unconsumed and so keeps it alive.
kernelgen_tensor tensor_in_capsule(const char* name, nb::handle capsule, bool written);

}  // namespace kernelgen::python
