#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "specs/expression/expression.h"
#include "specs/kv_format.h"
#include "specs/metadata.h"
#include "specs/signature.h"

namespace kernelgen {

// Prefill, decode and any mix of them, over packed keys and values or a paged cache.
struct AttentionSpec : CacheFormat {
  static constexpr std::string_view kOp = "attention";
  static constexpr int kMostTreeTokens = 64;  // the bits of a row of tree_mask

  int num_heads;
  float scale;
  bool causal;
  std::optional<int> sliding_window;
  bool csr_table;
  std::optional<float> softcap;
  bool alibi;
  bool sinks;
  bool tree_mask;
  bool batch_invariant;
  std::optional<expression::Expression> mask;   // a bool
  std::optional<expression::Expression> score;  // a float
  // Sorted by name; null if there are none. Shared, because signatures point at the names and outlive a copied spec.
  std::shared_ptr<const std::vector<expression::Input>> declared_inputs;

  static FieldTable field_table();
  static AttentionSpec read(const SpecFields& fields);

  // The query heads that share a KV head.
  int group_size() const { return num_heads / num_kv_heads; }
  std::span<const expression::Input> inputs() const {
    return declared_inputs ? *declared_inputs : std::span<const expression::Input>();
  }
  std::string_view keys_name() const { return page_size ? "k_cache" : "k"; }
  std::string_view values_name() const { return page_size ? "v_cache" : "v"; }

  Signature signature() const;
  void check_metadata(const HostMetadata& metadata) const;
  Caches caches() const;
};

}  // namespace kernelgen
