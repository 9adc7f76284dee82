#pragma once

#include <array>
#include <string>
#include <string_view>

#include "support/format.h"

// The specs that several tests share, since each new one costs a set of compiles.
namespace kernelgen {

inline std::string attention_spec(std::string_view fields) { return formatted(R"({{"op": "attention", {}}})", fields); }

// A quarter of Llama 3 8B's heads.
inline std::string paged_attention(int head_dim = 64) {
  return attention_spec(formatted(R"("num_heads": 8, "num_kv_heads": 2, "head_dim": {}, "page_size": 16)", head_dim));
}

inline std::string fp8_attention() {
  return attention_spec(
      R"("num_heads": 8, "num_kv_heads": 2, "head_dim": 128, "page_size": 16, "kv_dtype": "fp8_e4m3")");
}

inline std::string windowed_attention() {
  return attention_spec(
      R"("num_heads": 8, "num_kv_heads": 2, "head_dim": 128, "page_size": 16, "sliding_window": 256)");
}

inline std::string packed_attention() { return attention_spec(R"("num_heads": 8, "num_kv_heads": 2, "head_dim": 64)"); }

inline std::string bidirectional_attention() {
  return attention_spec(R"("dtype": "fp16", "num_heads": 3, "head_dim": 64, "causal": false)");
}

// These two have their models' head size and group size, but fewer heads.
inline std::string gemma2_attention() {
  return attention_spec(
      R"("num_heads": 2, "num_kv_heads": 1, "head_dim": 256, "page_size": 16, "softcap": 50, "sliding_window": 4096)");
}

inline std::string gpt_oss_attention() {
  return attention_spec(
      R"("num_heads": 8, "num_kv_heads": 1, "head_dim": 64, "page_size": 16, "sinks": true, "sliding_window": 128)");
}

inline std::string alibi_attention() { return attention_spec(R"("num_heads": 3, "head_dim": 128, "alibi": true)"); }

inline std::string document_attention() {
  return attention_spec(R"("num_heads": 2, "num_kv_heads": 1, "head_dim": 128, "inputs": {"doc": "int32"},
                           "mask": "doc[q_pos] == doc[kv_pos]")");
}

// Its softcap is far smaller than its logits.
inline std::string csr_tree_attention() {
  return attention_spec(R"("num_heads": 8, "num_kv_heads": 2, "head_dim": 64, "page_size": 16, "page_table": "csr",
                           "kv_dtype": "fp8_e4m3", "tree_mask": true, "sinks": true, "softcap": 0.25)");
}

// With four query heads to a KV head, these take the planner's four routes.
inline constexpr std::string_view kDecodeBatch = "kv=700+kv=1+kv=65";
inline constexpr std::string_view kExtendBatch = "q=9,kv=700+q=3,kv=40";
inline constexpr std::string_view kPrefillBatch = "q=150,kv=170";
inline constexpr std::string_view kMixedBatch = "kv=300+q=150,kv=170+q=20,kv=90,pad=3";
inline constexpr std::array kEveryRoute = {kDecodeBatch, kExtendBatch, kPrefillBatch, kMixedBatch};

}  // namespace kernelgen
