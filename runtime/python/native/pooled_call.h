#pragma once

#include <array>
#include <cstddef>

#include "runtime/kv/call_fit.h"
#include "runtime/python/native/binding.h"

namespace kernelgen::python {

// Those of a call's tensors that belong to a KV pool or to a step. A call without any pays only for the count.
class PooledCall {
 public:
  void add(int position, const View& view) { arguments_[count_++] = {position, view.origin}; }

  // Refuses a call that does not fit them, and orders its stream after the pool's earlier work.
  void before_launch(const Spec& spec, const kernelgen_call& call) const {
    if (count_ == 0) return;
    kv::check_fit(spec, call, {arguments_.data(), count_});
    use_stream(call);
  }
  // Another thread may have moved the pool to its own stream meanwhile.
  void after_launch(const kernelgen_call& call) const {
    if (count_ != 0) use_stream(call);
  }

 private:
  void use_stream(const kernelgen_call& call) const;

  std::array<kv::PooledArgument, kMaxTensors> arguments_;
  std::size_t count_ = 0;
};

}  // namespace kernelgen::python
