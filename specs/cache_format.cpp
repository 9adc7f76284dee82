#include "specs/cache_format.h"

#include "specs/paging.h"
#include "specs/spec_fields.h"

namespace kernelgen {
namespace {

constexpr IntegerRange kHeadSizes{8, 512, 8};

}  // namespace

CacheFormat CacheFormat::read(SpecFields& fields, std::optional<int> kv_heads_fallback) {
  CacheFormat format{};
  format.dtype = fields.dtype("dtype", {DType::kBf16, DType::kFp16}, DType::kBf16);
  format.num_kv_heads = fields.integer("num_kv_heads", {1, kMostHeads}, kv_heads_fallback);
  format.head_dim = fields.integer("head_dim", kHeadSizes);
  format.v_head_dim = fields.integer("v_head_dim", kHeadSizes, format.head_dim);
  if (!kv_heads_fallback || fields.has("page_size")) format.page_size = fields.integer("page_size", kPageSizes);
  format.kv_dtype = fields.dtype("kv_dtype", {format.dtype, DType::kFp8E4m3}, format.dtype);
  if (format.is_fp8() && !format.page_size) {
    fields.refuse_spec(R"("kv_dtype" is "fp8_e4m3", which needs a paged cache, but "page_size" is missing)");
  }
  return format;
}

void CacheFormat::add_rows(Signature& tensors, TensorRole role, const Extent& rows) const {
  const Extent heads = Extent::fixed("num_kv_heads", num_kv_heads);
  tensors.push_back({"k", role, dtype, {rows, heads, Extent::fixed("head_dim", head_dim)}, kVectorAlignment});
  tensors.push_back({"v", role, dtype, {rows, heads, Extent::fixed("v_head_dim", v_head_dim)}, kVectorAlignment});
}

void CacheFormat::add_caches(Signature& tensors, TensorRole role) const {
  const Extent pages = Extent::free("P");
  const Extent slots = Extent::fixed("page_size", page_size.value_or(0));
  const Extent heads = Extent::fixed("num_kv_heads", num_kv_heads);
  // Kernels move eight values at a time.
  const int alignment = 8 * bytes_of(kv_dtype);
  tensors.push_back({"k_cache", role, kv_dtype, {pages, slots, heads, Extent::fixed("head_dim", head_dim)}, alignment});
  tensors.push_back(
      {"v_cache", role, kv_dtype, {pages, slots, heads, Extent::fixed("v_head_dim", v_head_dim)}, alignment});
}

void CacheFormat::add_scales(Signature& tensors) const {
  if (!is_fp8()) return;
  Extent heads = Extent::fixed("num_kv_heads", num_kv_heads);
  heads.may_be_one = true;
  tensors.push_back({"k_scale", TensorRole::kInput, DType::kFp32, {heads}});
  tensors.push_back({"v_scale", TensorRole::kInput, DType::kFp32, {heads}});
}

}  // namespace kernelgen
