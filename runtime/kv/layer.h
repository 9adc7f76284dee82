#pragma once

#include <kernelgen/kv.h>

#include <cstdint>
#include <string>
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

struct TensorFormat {
  std::string name;
  DType dtype;
  std::vector<std::int64_t> sizes;  // of one page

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
