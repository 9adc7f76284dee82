#pragma once

#include <optional>

#include "specs/signature.h"

namespace kernelgen {

class SpecFields;

inline constexpr int kMostHeads = 1 << 15;

// How keys and values are stored: the fields that attention and the cache operators have in common.
struct CacheFormat {
  DType dtype;  // of activations
  DType kv_dtype;
  int num_kv_heads;
  int head_dim;
  int v_head_dim;
  std::optional<int> page_size;  // none for packed keys and values

  // With no `kv_heads_fallback`, both num_kv_heads and page_size are required.
  static CacheFormat read(SpecFields& fields, std::optional<int> kv_heads_fallback);

  bool is_fp8() const { return kv_dtype == DType::kFp8E4m3; }

  // Appends k and v, of `rows` tokens.
  void add_rows(Signature& tensors, TensorRole role, const Extent& rows) const;
  // Appends k_cache and v_cache.
  void add_caches(Signature& tensors, TensorRole role) const;
  // Appends k_scale and v_scale if the cache is fp8.
  void add_scales(Signature& tensors) const;
};

}  // namespace kernelgen
