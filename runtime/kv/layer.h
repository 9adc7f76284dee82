#pragma once

#include <kernelgen/kv.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "specs/spec.h"

namespace kernelgen::kv {

// Layers that keep the same tokens can use the same page numbers, and so form a group.
struct Retention {
  bool recurrent = false;
  std::int64_t window = 0;

  bool operator==(const Retention&) const = default;
  std::string text() const;
};

// The spec field, if any, that changes what a cache's bytes mean but not its shape.
struct Convention {
  std::string_view field;
  int value = 0;

  bool operator==(const Convention&) const = default;
};

struct Paging {
  std::optional<std::int64_t> page_size;
  std::optional<std::int64_t> window;
};

Convention convention_of(const Spec& spec);
Paging paging_of(const Spec& spec);

struct TensorFormat {
  std::string name;
  DType dtype;
  std::vector<std::int64_t> sizes;  // of one page
  Convention convention;

  std::int64_t bytes() const;
};

struct Layer {
  Retention retention;
  std::vector<TensorFormat> tensors;
};

// `origin` starts every error message.
Layer layer_of(const Spec& spec, std::int64_t page_size, const std::string& origin);
Layer layer_of(const kernelgen_kv_layer& described, const std::string& origin);
void add_indexer(Layer& layer, const Spec& indexer, std::int64_t page_size, const std::string& origin);

}  // namespace kernelgen::kv
