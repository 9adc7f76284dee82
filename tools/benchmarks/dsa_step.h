#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <kernelgen/kv.hpp>
#include <string>
#include <vector>

namespace kernelgen::benchmarks {

// Decode steps of DeepSeek V3.2 through the sequence cache, for a driver that runs nothing: the addresses of
// activations are made up. It is all in this header, since tests and benchmarks link the library in different forms.
class DsaStep {
 public:
  static constexpr int kLayers = 61;
  static constexpr std::int64_t kPageSize = 64;
  static constexpr std::int64_t kMostSequences = 32;

  struct Call {
    const Operator* op;
    std::vector<kernelgen_argument> arguments;
  };

  // `models` is the folder of ready specs, with its last slash.
  DsaStep(const Context& context, const std::string& models)
      : mla_append_(context.load_file(models + "deepseek-v3.2-mla-append.json")),
        dsa_append_(context.load_file(models + "deepseek-v3.2-index-append.json")),
        index_(context.load_file(models + "deepseek-v3.2-index.json")),
        mla_(context.load_file(models + "deepseek-v3.2-mla.json")),
        cache_(KvPool(context, cuda_device(), std::vector(kLayers, kv_layer(mla_, index_)), kPageSize, kBudgetBytes),
               {.max_sequences = kMostSequences, .max_length = kMaxLength, .max_step_tokens = kPromptTokens}) {
    for (const Operator* op : {&mla_append_, &dsa_append_, &index_, &mla_}) prepare(*op);
    while (std::ssize(batch_) < kMostSequences) batch_.push_back({prefilled_sequence(), 1});
  }
  DsaStep(const DsaStep&) = delete;
  DsaStep& operator=(const DsaStep&) = delete;

  // Opens a step with one new token for each of the first sequences, and lists its calls.
  void begin(std::int64_t sequences) {
    cache_.begin({batch_.begin(), batch_.begin() + sequences});
    activations_.clear();
    calls_.clear();
    for (int layer = 0; layer < kLayers; ++layer) add_calls(layer, sequences);
  }
  void commit() const { cache_.commit(); }

  const std::vector<Call>& calls() const { return calls_; }
  void launch(const Call& call) const { call.op->launch(call.arguments.data(), call.arguments.size(), options_); }
  void launch_layers() const {
    for (const Call& call : calls_) launch(call);
  }

 private:
  static constexpr std::int64_t kPromptTokens = 8192;
  static constexpr std::int64_t kMaxLength = 163'840;
  static constexpr std::int64_t kBudgetBytes = std::int64_t{64} << 30;

  static void* address(std::uintptr_t number) {
    return reinterpret_cast<void*>((std::uintptr_t{1} << 42) + (number << 30));  // NOLINT(*-no-int-to-ptr)
  }

  void prepare(const Operator& op) {
    op.prepare(cuda_device());
    const Limits limits{kMostSequences, kMostSequences, kMaxLength};
    options_.workspace_bytes = std::max(options_.workspace_bytes, op.workspace_size(cuda_device(), limits));
  }

  std::int64_t prefilled_sequence() const {
    const std::int64_t sequence = cache_.add();
    cache_.begin({{sequence, kPromptTokens}});
    cache_.commit();
    return sequence;
  }

  kernelgen_argument activation(const char* name, kernelgen_dtype dtype, std::initializer_list<std::int64_t> shape) {
    return {name, activations_.emplace_back(address(activations_.size() + 1), cuda_device(), dtype, shape)};
  }

  void add_calls(int layer, std::int64_t tokens) {
    const auto cached = [&](const char* name) { return cache_.argument(layer, name); };
    const kernelgen_argument indices = activation("indices", kInt32, {tokens, 2048});
    calls_.push_back(
        {&mla_append_, {activation("kv", kBf16, {tokens, 576}), cached("slot_mapping"), cached("kv_cache")}});
    calls_.push_back(
        {&dsa_append_, {activation("k", kBf16, {tokens, 128}), cached("slot_mapping"), cached("index_cache")}});
    calls_.push_back(
        {&index_,
         {activation("q", kBf16, {tokens, 64, 128}), activation("weights", kFp32, {tokens, 64}), cached("index_cache"),
          cached("cu_seqlens_q"), cached("block_table"), cached("seq_lens"), indices}});
    calls_.push_back(
        {&mla_,
         {activation("q", kBf16, {tokens, 128, 576}), cached("kv_cache"), cached("cu_seqlens_q"), cached("block_table"),
          cached("seq_lens"), indices, activation("out", kBf16, {tokens, 128, 512})}});
  }

  Operator mla_append_;
  Operator dsa_append_;
  Operator index_;
  Operator mla_;
  KvCache cache_;
  LaunchOptions options_{.workspace = address(0)};
  std::vector<kernelgen_kv_extension> batch_;
  std::deque<Tensor> activations_;
  std::vector<Call> calls_;
};

}  // namespace kernelgen::benchmarks
