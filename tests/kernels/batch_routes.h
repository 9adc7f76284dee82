#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tests/kernels/attention_specs.h"
#include "tests/kernels/kda_routes.h"

// Every plan of every operator that takes a batch of sequences. Each audits the batch in another kernel.
namespace kernelgen {

struct BatchRoute {
  std::string name;
  std::string spec;
  std::string_view workload;  // ends in padding rows
  RigOptions options = {};
  harness::LengthHints hints = {};

  bool is_kda() const { return name.starts_with("Kda"); }
  std::string offsets() const { return is_kda() ? "cu_seqlens" : "cu_seqlens_q"; }
};

// An eighth of DeepSeek's heads.
inline std::string mla_shard(std::string_view fields = "", int heads = 16) {
  return formatted(R"({{"op": "mla", "num_heads": {}, "scale": 0.135234, "page_size": 64{}}})", heads, fields);
}

// Cheap to compile and to simulate, with tokens that are only 4-byte aligned.
inline std::string small_mla(std::string_view fields = "") {
  return formatted(R"({{"op": "mla", "num_heads": 5, "scale": 0.1, "page_size": 12, "dtype": "fp16",
                        "kv_lora_rank": 128, "rope_dim": 16, "kv_dtype": "fp8_block"{}}})",
                   fields);
}
inline std::string small_sparse_mla() { return small_mla(R"(, "topk": 70)"); }

inline constexpr std::string_view kSmallIndexer =
    R"({"op": "dsa_index", "num_heads": 3, "topk": 20, "page_size": 5, "dtype": "fp16", "workspace_mib": 1})";
inline constexpr std::string_view kDsaSlots = R"({"op": "dsa_slots", "page_size": 12, "page_stride": 36})";

inline std::vector<BatchRoute> batch_routes() {
  constexpr std::string_view kDecodes = "kv=70+kv=1+q=0,kv=5+kv=65,pad=1";
  constexpr std::string_view kPrompt = "q=150,kv=170,pad=3";
  constexpr std::string_view kDrafts = "q=4,kv=40+q=0,kv=5+q=2,kv=90,pad=9";
  const std::string invariant =
      attention_spec(R"("num_heads": 8, "num_kv_heads": 2, "head_dim": 64, "page_size": 16, "batch_invariant": true)");
  const auto kda = [](std::string name, const KdaRoute& route) {
    return BatchRoute{std::move(name), kda_spec(kKimiLayer), kKdaBatch, route.options(), route.hints};
  };
  return {
      {"Decode", paged_attention(), kDecodes},
      {"Mixed", paged_attention(), kMixedBatch},
      {"HopperPrefill", paged_attention(), kPrompt},
      {"PortablePrefill", paged_attention(), kPrompt, {.target = "sm_80"}},
      {"Packed", packed_attention(), "q=70+q=0+q=33,pad=2"},
      {"Window", windowed_attention(), "kv=700+q=3,kv=40,pad=1"},
      {"CsrTree", csr_tree_attention(), kDrafts},
      {"InvariantDecode", invariant, kDecodes},
      {"InvariantPrefill", invariant, kPrompt},
      {"MlaSplit", small_mla(), kDrafts},
      {"MlaHopperPrefill", mla_shard(), "q=21,kv=70,pad=2", {.sm_count = 4}},
      {"MlaPortablePrefill", small_mla(), "q=40,kv=70,pad=2", {.sm_count = 4}},
      {"MlaSparse", small_sparse_mla(), kDrafts},
      {"DsaIndex", std::string(kSmallIndexer), kDrafts},
      {"DsaSlots", std::string(kDsaSlots), kDrafts},
      kda("KdaDecode", kDecodeRoute),
      kda("KdaFused", kFusedRoute),
      kda("KdaSpread", kMultiKernelRoute),
      {"KdaDrafts", kda_spec(kKimiLayer, kSpeculative), "q=4+q=0+q=2+q=3,pad=9"},
  };
}

class OnEveryBatchRoute : public testing::TestWithParam<BatchRoute> {
 protected:
  const BatchRoute& route = GetParam();
  const Rig rig{route.spec, route.options};
  const harness::TensorSet valid = rig.random_inputs(route.workload);
};

inline std::string name_of_route(const testing::TestParamInfo<BatchRoute>& route) { return route.param.name; }

}  // namespace kernelgen
