#include "tools/benchmarks/stub_call.h"

#include <cstdlib>
#include <stdexcept>

namespace kernelgen::benchmarks {
namespace {

using std::int64_t;

constexpr std::array kNames = {"q", "cu_seqlens_q", "k_cache", "v_cache", "block_table", "seq_lens", "out", "lse"};
constexpr int kBlockTable = 4;
constexpr int kWorkspace = kNames.size();
constexpr int64_t kHeads = 32;
constexpr int64_t kKvHeads = 8;
constexpr int64_t kHeadDim = 128;
constexpr int64_t kPageSize = 16;
constexpr int64_t kPages = 16384;

void* address(std::uintptr_t position) {
  return reinterpret_cast<void*>((position + 1) << 36);  // NOLINT(*-no-int-to-ptr)
}

Tensor tensor(int position, kernelgen_dtype dtype, std::initializer_list<int64_t> shape,
              std::initializer_list<int64_t> strides) {
  return {address(position), cuda_device(), dtype, shape, strides};
}

Tensor heads(int position, int64_t tokens) {
  return tensor(position, kBf16, {tokens, kHeads, kHeadDim}, {kHeads * kHeadDim, kHeadDim, 1});
}

Tensor cache(int position) {
  return tensor(position, kBf16, {kPages, kPageSize, kKvHeads, kHeadDim},
                {kPageSize * kKvHeads * kHeadDim, kKvHeads * kHeadDim, kHeadDim, 1});
}

Tensor block_table(int64_t sequences, int64_t width) {
  return tensor(kBlockTable, kInt32, {sequences, width}, {width, 1});
}

Operator prepared_operator() {
  Operator op = stub_context().load_file(KERNELGEN_MODELS "llama3-8b.json");
  op.prepare(cuda_device());
  return op;
}

}  // namespace

Context stub_context() {
  ::setenv("KERNELGEN_DRIVER", KERNELGEN_STUB_DRIVER, 1);
  return Context();
}

StubCall::Sizes StubCall::sizes_of(std::string_view batch) {
  if (batch == "prefill") return {2048, 1};
  if (batch == "decode") return {32, 32};
  if (batch == "mixed") return {2048, 32};
  throw std::invalid_argument("the batch must be prefill, decode or mixed");
}

StubCall::StubCall(std::string_view batch) : StubCall(sizes_of(batch)) {}

StubCall::StubCall(Sizes sizes)
    : sizes_(sizes),
      operator_(prepared_operator()),
      tensors_{heads(0, sizes.tokens),
               tensor(1, kInt32, {sizes.sequences + 1}, {1}),
               cache(2),
               cache(3),
               block_table(sizes.sequences, table_width_),
               tensor(5, kInt32, {sizes.sequences}, {1}),
               heads(6, sizes.tokens),
               tensor(7, kFp32, {sizes.tokens, kHeads}, {kHeads, 1})} {
  for (std::size_t i = 0; i < kNames.size(); ++i) arguments_[i] = {kNames[i], tensors_[i]};
  call_ = {.struct_size = sizeof call_,
           .arguments = arguments_.data(),
           .argument_count = arguments_.size(),
           .workspace = address(kWorkspace),
           .workspace_bytes = operator_.workspace_size(cuda_device(), {sizes.tokens, sizes.sequences, 1 << 30}),
           .max_q_len = sizes.tokens - sizes.sequences + 1,
           .max_kv_len = 4000};
}

void StubCall::change_shape(int columns) {
  tensors_[kBlockTable] = block_table(sizes_.sequences, table_width_ += columns);
}

}  // namespace kernelgen::benchmarks
