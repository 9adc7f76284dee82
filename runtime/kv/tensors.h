// The tensors of a KV pool: those that a layer needs, and the views that the pool and its steps give out.
#pragma once

#include <kernelgen/kv.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "specs/spec.h"

namespace kernelgen::kv {

class Pool;
class StepTensors;

// Layers that keep the same tokens can use the same page numbers, and so form a group. This names it in messages.
std::string group_name(const Retention& retention);

struct TensorFormat {
  std::string name;
  DType dtype;
  std::vector<std::int64_t> sizes;  // of one page
  Convention convention;

  std::int64_t bytes() const;
};

// The caches of one layer of the model.
struct Layer {
  Retention retention;
  std::vector<TensorFormat> tensors;
  std::int64_t checkpoint_tokens = 0;
  bool looks_ahead = false;
  std::optional<int> source;  // an earlier layer, whose caches it reads in place of its own
};

// `where` starts every error message.
Layer layer_of(const Spec& spec, std::int64_t page_size, const std::string& where);
Layer layer_of(const kernelgen_kv_layer& described, const std::string& where);
Layer shared_layer(const std::vector<Layer>& earlier, std::int64_t source, const std::string& where);
void add_indexer(Layer& layer, const Spec& indexer, std::int64_t page_size, const std::string& where);

// What a tensor of a pool or of a step is.
struct Origin {
  static constexpr int kAny = -1;
  enum class Role : std::uint8_t {
    kMemory,   // a layer's cache or state
    kOffsets,  // the step's cu_seqlens
    kPages,    // its slot_mapping, or its block table
    kStates,   // its state_indices, or its draft_indices
    kOther,
  };

  Pool* pool = nullptr;
  const StepTensors* step = nullptr;
  std::string name;
  Role role = Role::kOther;
  int group = kAny;
  int layer = kAny;
  Convention convention;
};

// A kernelgen_tensor with its sizes and strides. Each entry of its first dimension is dense.
class View {
 public:
  View(kernelgen_device device, std::uint64_t address, DType dtype, std::vector<std::int64_t> sizes,
       std::int64_t entry_bytes, Origin origin = {});
  View(View&&) = default;  // a moved vector keeps its elements where they are

  const kernelgen_tensor* get() const { return &tensor_; }
  const Origin& origin() const { return origin_; }
  void resize(std::int64_t entries) { sizes_[0] = entries; }

 private:
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> strides_;
  kernelgen_tensor tensor_;
  Origin origin_;
};

using NamedViews = std::map<std::string, View, std::less<>>;

std::vector<const View*> listed(const NamedViews& views);

// Refuses a name that is not among `views`, and lists theirs.
const kernelgen_tensor* find_view(std::span<const View* const> views, int layer, std::string_view name);

}  // namespace kernelgen::kv
