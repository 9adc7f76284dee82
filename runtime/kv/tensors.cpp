#include "runtime/kv/tensors.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "runtime/api/dlpack_dtype.h"
#include "specs/shape_check.h"
#include "support/in_range.h"

namespace kernelgen::kv {
namespace {

constexpr std::int64_t kMostPageBytes = std::int64_t{1} << 40;

TensorFormat checked(TensorFormat format, const std::string& where) {
  std::int64_t bytes = bytes_of(format.dtype);
  for (const std::int64_t size : format.sizes) {
    in_range(formatted("{}: a size of {}", where, format.name), size, 1, kMaxCount);
    if (size > kMostPageBytes / bytes) {
      refuse("{}: a page of {} has more than {} bytes", where, format.name, kMostPageBytes);
    }
    bytes *= size;
  }
  return format;
}

TensorFormat format_of(const kernelgen_kv_format& given, const std::string& where) {
  if (given.name == nullptr || given.shape == nullptr) refuse("{}: a tensor's name or shape is null", where);
  in_range(formatted("{}: the ndim of {}", where, given.name), given.ndim, 1, kMaxRank - 1);
  const std::optional<DType> dtype = dtype_from_dlpack(given.dtype);
  if (!dtype) {
    refuse("{}: the dtype of {} is DLPack's code {} with {} bits and {} lanes, which no operator takes", where,
           given.name, given.dtype.code, given.dtype.bits, given.dtype.lanes);
  }
  return checked({given.name, *dtype, {given.shape, given.shape + given.ndim}}, where);
}

void add_tensor(Layer& layer, const TensorFormat& format, const std::string& where) {
  if (std::ranges::count(layer.tensors, format.name, &TensorFormat::name) != 0) {
    refuse("{}: has two tensors named {}", where, format.name);
  }
  layer.tensors.push_back(format);
}

}  // namespace

std::string group_name(const Retention& retention) {
  if (retention.recurrent) return "the recurrent layers";
  return retention.window == 0 ? "the full layers" : formatted("the layers with a window of {}", retention.window);
}

std::int64_t TensorFormat::bytes() const {
  std::int64_t total = bytes_of(dtype);
  for (const std::int64_t size : sizes) total *= size;
  return total;
}

Layer layer_of(const Spec& spec, std::int64_t page_size, const std::string& where) {
  const Caches& caches = spec.caches;
  if (caches.page_size && *caches.page_size != page_size) {
    refuse("{}: the operator's page_size is {}, but the pool's is {}", where, *caches.page_size, page_size);
  }
  if (caches.tensors.empty()) refuse("{}: the operator has neither a paged cache nor a recurrent state", where);
  Layer layer{
      .retention = caches.retention, .checkpoint_tokens = caches.checkpoint_tokens, .looks_ahead = caches.looks_ahead};
  for (const std::string_view name : caches.tensors) {
    const TensorSignature& tensor = spec.signature.at(find_tensor(spec.signature, name));
    TensorFormat format{std::string(name), tensor.dtype, {}, caches.convention};
    for (const Extent& extent : std::span(tensor.extents).subspan(1)) format.sizes.push_back(extent.fixed_size.value());
    layer.tensors.push_back(checked(format, where));
  }
  return layer;
}

Layer layer_of(const kernelgen_kv_layer& described, const std::string& where) {
  in_range(where + ".kind", described.kind, KERNELGEN_KV_PAGED, KERNELGEN_KV_SHARED);
  Layer layer{{described.kind == KERNELGEN_KV_RECURRENT, in_range(where + ".window", described.window, 0, kMaxCount)}};
  if (layer.retention.recurrent && described.window != 0) refuse("{}: a recurrent layer has no window", where);
  if (described.tensors == nullptr || described.tensor_count == 0) refuse("{}: has neither op nor tensors", where);
  for (const kernelgen_kv_format& given : std::span(described.tensors, described.tensor_count)) {
    add_tensor(layer, format_of(given, where), where);
  }
  return layer;
}

Layer shared_layer(const std::vector<Layer>& earlier, std::int64_t source, const std::string& where) {
  if (source < 0 || source >= std::ssize(earlier)) {
    refuse("{}: reads the cache of layer {}, which is not an earlier one", where, source);
  }
  const Layer& owner = earlier[source];
  if (owner.retention.recurrent) refuse("{}: reads layer {}, but a recurrent state cannot be shared", where, source);
  return {.retention = owner.retention, .source = owner.source.value_or(static_cast<int>(source))};
}

void add_indexer(Layer& layer, const Spec& indexer, std::int64_t page_size, const std::string& where) {
  if (!std::holds_alternative<DsaIndexSpec>(indexer.op)) refuse("{}: the indexer must be a dsa_index", where);
  if (layer.retention != Retention{}) {
    refuse("{}: an indexer reads every token, so it cannot be among {}", where, group_name(layer.retention));
  }
  add_tensor(layer, layer_of(indexer, page_size, where + ".indexer").tensors.front(), where);
}

View::View(kernelgen_device device, std::uint64_t address, DType dtype, std::vector<std::int64_t> sizes,
           std::int64_t entry_bytes, Origin origin)
    : sizes_(std::move(sizes)),
      strides_(sizes_.size(), 1),
      tensor_{.data = reinterpret_cast<void*>(address),  // NOLINT(*-no-int-to-ptr)
              .device = device,
              .ndim = static_cast<std::int32_t>(sizes_.size()),
              .dtype = dlpack_dtype(dtype),
              .shape = sizes_.data(),
              .strides = strides_.data()},
      origin_(std::move(origin)) {
  for (std::size_t dimension = sizes_.size() - 1; dimension > 1; --dimension) {
    strides_[dimension - 1] = strides_[dimension] * sizes_[dimension];
  }
  strides_[0] = entry_bytes / bytes_of(dtype);
}

std::vector<const View*> listed(const NamedViews& views) {
  std::vector<const View*> list;
  for (const auto& [name, view] : views) list.push_back(&view);
  return list;
}

const kernelgen_tensor* find_view(std::span<const View* const> views, int layer, std::string_view name) {
  for (const View* view : views) {
    if (view->origin().name == name) return view->get();
  }
  std::vector<std::string_view> names;
  for (const View* view : views) names.push_back(view->origin().name);
  refuse("layer {} has no tensor \"{}\"; it has {}", layer, name, joined(names));
}

}  // namespace kernelgen::kv
