#pragma once

#include <optional>
#include <string_view>

#include "specs/cache_format.h"
#include "specs/metadata.h"
#include "specs/signature.h"

namespace kernelgen {

// Prefill, decode and any mix of them, over packed keys and values or a paged cache.
struct AttentionSpec : CacheFormat {
  static constexpr std::string_view kOp = "attention";

  int num_heads;
  float scale;
  bool causal;
  std::optional<int> sliding_window;

  static AttentionSpec read(SpecFields& fields);

  // The query heads that share a KV head.
  int group_size() const { return num_heads / num_kv_heads; }
  std::string_view keys_name() const { return page_size ? "k_cache" : "k"; }
  std::string_view values_name() const { return page_size ? "v_cache" : "v"; }

  Signature signature() const;
  void check_metadata(const HostMetadata& metadata) const;
};

}  // namespace kernelgen
