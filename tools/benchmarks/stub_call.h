#pragma once

#include <array>
#include <cstdint>
#include <kernelgen/kernelgen.hpp>
#include <string_view>

namespace kernelgen::benchmarks {

// Its cuda_device() is the stub driver's.
Context stub_context();

// A call of the paged Llama 3 8B spec on the stub driver, with all eight tensors, strides and hints. Its addresses are
// made up, since nothing reads them.
class StubCall {
 public:
  // "prefill", "decode" or "mixed", which launch one, two and four kernels.
  explicit StubCall(std::string_view batch);
  StubCall(const StubCall&) = delete;
  StubCall& operator=(const StubCall&) = delete;

  kernelgen_status launch() const { return kernelgen_launch(operator_.get(), &call_); }

  // Widens the block table, which gives a shape that has not been seen.
  void change_shape(int columns = 1);

 private:
  struct Sizes {
    std::int64_t tokens;
    std::int64_t sequences;
  };

  explicit StubCall(Sizes sizes);
  static Sizes sizes_of(std::string_view batch);

  Sizes sizes_;
  std::int64_t table_width_ = 256;
  Operator operator_;
  std::array<Tensor, 8> tensors_;
  std::array<kernelgen_argument, 8> arguments_{};
  kernelgen_call call_{};
};

}  // namespace kernelgen::benchmarks
