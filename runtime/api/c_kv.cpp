#include <kernelgen/kv.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "runtime/api/c_boundary.h"
#include "runtime/kv/call_fit.h"
#include "runtime/kv/sequence_cache.h"
#include "runtime/launch/bound_call.h"

struct kernelgen_kv_pool {
  std::shared_ptr<kernelgen::kv::Pool> shared;
};

struct kernelgen_kv_cache {
  std::shared_ptr<kernelgen::kv::SequenceCache> shared;
};

namespace kernelgen {

template <>
constexpr std::size_t kFirstSize<kernelgen_kv_layer> = offsetof(kernelgen_kv_layer, window) + sizeof(std::int64_t);
template <>
constexpr std::size_t kFirstSize<kernelgen_kv_pool_options> =
    offsetof(kernelgen_kv_pool_options, budget_bytes) + sizeof(std::int64_t);
template <>
constexpr std::size_t kFirstSize<kernelgen_kv_usage> = offsetof(kernelgen_kv_usage, growths) + sizeof(std::int64_t);
template <>
constexpr std::size_t kFirstSize<kernelgen_kv_cache_options> =
    offsetof(kernelgen_kv_cache_options, rewind_margin) + sizeof(std::int64_t);
template <>
constexpr std::size_t kFirstSize<kernelgen_kv_step> = offsetof(kernelgen_kv_step, flags) + sizeof(std::uint64_t);
template <>
constexpr std::size_t kFirstSize<kernelgen_kv_prompt> = offsetof(kernelgen_kv_prompt, salt_bytes) + sizeof(std::size_t);

namespace {

kv::Layer read_layer(const kernelgen_kv_layer* given, const std::vector<kv::Layer>& earlier, std::int64_t page_size) {
  const std::string origin = formatted("layers[{}]", earlier.size());
  const kernelgen_kv_layer layer = read_versioned(given, origin);
  if (layer.kind == KERNELGEN_KV_SHARED) {
    if (layer.op != nullptr || layer.indexer != nullptr || layer.tensor_count != 0 || layer.window != 0) {
      refuse("{}: is shared, so all but its source must be left zero", origin);
    }
    return kv::shared_layer(earlier, layer.source, origin);
  }
  if (layer.source != 0) refuse("{}: has a source, but its kind is not KERNELGEN_KV_SHARED", origin);
  if (layer.op == nullptr && layer.indexer != nullptr) refuse("{}: has an indexer, but no op", origin);
  if (layer.op == nullptr) return kv::layer_of(layer, origin);
  if (layer.tensors != nullptr || layer.tensor_count != 0 || layer.kind != 0 || layer.window != 0) {
    refuse("{}: has an op, so tensors, kind and window must be left zero", origin);
  }
  kv::Layer result = kv::layer_of(layer.op->loaded->spec(), page_size, origin);
  if (layer.indexer != nullptr) kv::add_indexer(result, layer.indexer->loaded->spec(), page_size, origin);
  return result;
}

// The array's stride is the size that the struct has for the caller.
std::vector<kv::Layer> read_layers(const kernelgen_kv_pool_options& options) {
  std::vector<kv::Layer> layers;
  for (std::size_t index = 0; index < options.layer_count; ++index) {
    const std::size_t stride = checked_struct_size(options.layers, "layers");
    const std::byte* given = reinterpret_cast<const std::byte*>(options.layers) + index * stride;
    layers.push_back(read_layer(reinterpret_cast<const kernelgen_kv_layer*>(given), layers, options.page_size));
  }
  return layers;
}

kv::Pool& pool_of(kernelgen_kv_pool* pool) {
  required(pool, "pool")->shared->check_process();
  return *pool->shared;
}

kv::SequenceCache& cache_of(kernelgen_kv_cache* cache) {
  required(cache, "cache")->shared->pool().check_process();
  return *cache->shared;
}

// It can fail only if the driver has shut down, and then nothing is left to free.
template <class Handle>
void destroy(Handle* handle, void* const* streams, std::size_t count) {
  if (handle == nullptr) return;
  guarded([&] {
    std::vector<CUstream> known;
    for (void* stream : std::span(streams, streams != nullptr ? count : 0))
      known.push_back(static_cast<CUstream>(stream));
    retire(std::move(handle->shared), known);
  });
  delete handle;
}

void report_view(const char* name, const kv::View& view, kernelgen_kv_view_callback each, void* user_data) {
  required(each, "each")(user_data, name, view.get(), reinterpret_cast<const kernelgen_kv_view*>(&view.origin()));
}

void list_views(std::span<const kv::View* const> views, kernelgen_kv_view_callback each, void* user_data) {
  for (const kv::View* view : views) report_view(view->origin().name.c_str(), *view, each, user_data);
}

kernelgen_kv_step read_step(const kernelgen_kv_step* step) {
  const kernelgen_kv_step given = read_versioned(step, "step");
  if (given.extension_count != 0) required(given.extensions, "step.extensions");
  return given;
}

// Gives the pool that the call works on, or null. A mix of devices is left for the launch to refuse.
kv::Pool* checked_pool(const Spec& spec, const kernelgen_call& call, const kernelgen_kv_view* const* views) {
  std::array<kv::PooledArgument, kMaxTensors> pooled;  // NOLINT(*-member-init): `count` of them are set
  std::size_t count = 0;
  const kernelgen_device device = device_of(call);
  for (std::size_t index = 0; index < call.argument_count && count < pooled.size(); ++index) {
    const char* const name = required(call.arguments[index].name, "an argument's name");
    if (views[index] == nullptr) continue;
    const int position = find_tensor(spec.signature, name);
    if (position < 0) refuse_unknown_tensor(spec.signature, name);
    pooled[count++] = {position, reinterpret_cast<const kv::Origin*>(views[index])};
  }
  if (count == 0) return nullptr;
  kv::Pool* const pool = pooled[0].origin->pool;
  pool->check_process();
  kv::check_fit(spec, call, {pooled.data(), count});
  return device.type == pool->tensor_device().type && device.index == pool->tensor_device().index ? pool : nullptr;
}

// The place for a result is checked first, so that a call that is refused has done nothing.
template <class Result, class Work>
kernelgen_status guarded_result(Result* place, std::string_view name, Work work) {
  return guarded([&] {
    required(place, name);
    *place = work();
  });
}

}  // namespace
}  // namespace kernelgen

using namespace kernelgen;
using kernelgen::kv::Holder;

kernelgen_status kernelgen_kv_pool_create(kernelgen_context* context, const kernelgen_kv_pool_options* options,
                                          kernelgen_kv_pool** pool) {
  return guarded([&] {
    *required(pool, "pool") = nullptr;
    const kernelgen_kv_pool_options given = read_versioned(options, "options");
    *pool = new kernelgen_kv_pool{std::make_shared<kv::Pool>(required(context, "context")->engine, given.device,
                                                             read_layers(given), given.page_size, given.budget_bytes)};
  });
}

void kernelgen_kv_pool_destroy(kernelgen_kv_pool* pool) { destroy(pool, nullptr, 0); }

void kernelgen_kv_pool_destroy_on(kernelgen_kv_pool* pool, void* stream) { destroy(pool, &stream, 1); }

void kernelgen_kv_pool_destroy_on_streams(kernelgen_kv_pool* pool, void* const* streams, size_t count) {
  destroy(pool, streams, count);
}

kernelgen_status kernelgen_kv_pool_tensor(kernelgen_kv_pool* pool, int32_t layer, const char* name,
                                          const kernelgen_tensor** tensor) {
  return guarded_result(tensor, "tensor", [&] {
    return kv::find_view(listed(pool_of(pool).tensors(layer)), layer, required(name, "name"));
  });
}

kernelgen_status kernelgen_kv_pool_group(kernelgen_kv_pool* pool, int32_t layer, int32_t* group) {
  return guarded_result(group, "group", [&] { return pool_of(pool).group_of(layer); });
}

kernelgen_status kernelgen_kv_pool_allocate(kernelgen_kv_pool* pool, int32_t group, int32_t* pages, size_t count,
                                            void* stream) {
  return guarded([&] {
    const std::span places = array_of(pages, count, "pages");
    std::ranges::copy(pool_of(pool).allocate(group, std::ssize(places), static_cast<CUstream>(stream)), places.begin());
  });
}

kernelgen_status kernelgen_kv_pool_share(kernelgen_kv_pool* pool, int32_t group, const int32_t* pages, size_t count) {
  return guarded([&] { pool_of(pool).share(group, array_of(pages, count, "pages"), Holder::kCaller); });
}

kernelgen_status kernelgen_kv_pool_release(kernelgen_kv_pool* pool, int32_t group, const int32_t* pages, size_t count) {
  return guarded([&] { pool_of(pool).release(group, array_of(pages, count, "pages"), Holder::kCaller); });
}

kernelgen_status kernelgen_kv_pool_copy(kernelgen_kv_pool* pool, int32_t group, const int32_t* from, const int32_t* to,
                                        size_t count, void* stream) {
  return guarded([&] {
    pool_of(pool).copy(group, array_of(from, count, "from"), array_of(to, count, "to"), static_cast<CUstream>(stream));
  });
}

kernelgen_status kernelgen_kv_pool_use_stream(kernelgen_kv_pool* pool, void* stream) {
  return guarded([&] { pool_of(pool).use_stream(static_cast<CUstream>(stream)); });
}

kernelgen_status kernelgen_kv_pool_note_export(kernelgen_kv_pool* pool) {
  return guarded([&] { required(pool, "pool")->shared->note_view(); });
}

kernelgen_status kernelgen_kv_pool_trim(kernelgen_kv_pool* pool, void* stream) {
  return guarded([&] { pool_of(pool).trim(static_cast<CUstream>(stream)); });
}

kernelgen_status kernelgen_kv_pool_evict(kernelgen_kv_pool* pool) {
  return guarded([&] { pool_of(pool).evict_all(); });
}

kernelgen_status kernelgen_kv_pool_usage(kernelgen_kv_pool* pool, int32_t group, kernelgen_kv_usage* usage) {
  return guarded([&] { write_versioned(usage, pool_of(pool).usage(group), "usage"); });
}

kernelgen_status kernelgen_kv_cache_create(kernelgen_kv_pool* pool, const kernelgen_kv_cache_options* options,
                                           kernelgen_kv_cache** cache) {
  return guarded([&] {
    *required(cache, "cache") = nullptr;
    *cache = new kernelgen_kv_cache{kv::SequenceCache::create(pool_of(pool), read_versioned(options, "options"))};
  });
}

void kernelgen_kv_cache_destroy(kernelgen_kv_cache* cache) { destroy(cache, nullptr, 0); }

void kernelgen_kv_cache_destroy_on(kernelgen_kv_cache* cache, void* stream) { destroy(cache, &stream, 1); }

void kernelgen_kv_cache_destroy_on_streams(kernelgen_kv_cache* cache, void* const* streams, size_t count) {
  destroy(cache, streams, count);
}

kernelgen_status kernelgen_kv_cache_add(kernelgen_kv_cache* cache, int64_t* sequence) {
  return guarded_result(sequence, "sequence", [&] { return cache_of(cache).add({}, {}); });
}

kernelgen_status kernelgen_kv_cache_add_prompt(kernelgen_kv_cache* cache, const kernelgen_kv_prompt* prompt,
                                               int64_t* sequence) {
  return guarded_result(sequence, "sequence", [&] {
    const kernelgen_kv_prompt given = read_versioned(prompt, "prompt");
    const std::span salt = array_of(static_cast<const char*>(given.salt), given.salt_bytes, "prompt.salt");
    return cache_of(cache).add(array_of(given.token_ids, given.token_count, "prompt.token_ids"),
                               {salt.data(), salt.size()});
  });
}

kernelgen_status kernelgen_kv_cache_set_tokens(kernelgen_kv_cache* cache, int64_t sequence, int64_t start,
                                               const int32_t* token_ids, size_t count) {
  return guarded([&] { cache_of(cache).set_tokens(sequence, start, array_of(token_ids, count, "token_ids")); });
}

kernelgen_status kernelgen_kv_cache_length(kernelgen_kv_cache* cache, int64_t sequence, int64_t* length) {
  return guarded_result(length, "length", [&] { return cache_of(cache).length(sequence); });
}

kernelgen_status kernelgen_kv_cache_fork(kernelgen_kv_cache* cache, int64_t parent, int64_t* child) {
  return guarded_result(child, "child", [&] { return cache_of(cache).fork(parent); });
}

kernelgen_status kernelgen_kv_cache_rewind(kernelgen_kv_cache* cache, int64_t sequence, int64_t length) {
  return guarded([&] { cache_of(cache).rewind(sequence, length); });
}

kernelgen_status kernelgen_kv_cache_remove(kernelgen_kv_cache* cache, int64_t sequence) {
  return guarded([&] { cache_of(cache).remove(sequence); });
}

kernelgen_status kernelgen_kv_cache_clear(kernelgen_kv_cache* cache) {
  return guarded([&] { cache_of(cache).clear(); });
}

kernelgen_status kernelgen_kv_cache_saved_size(kernelgen_kv_cache* cache, int64_t sequence, size_t* bytes) {
  return guarded_result(bytes, "bytes", [&] { return cache_of(cache).saved_size(sequence); });
}

kernelgen_status kernelgen_kv_cache_save(kernelgen_kv_cache* cache, int64_t sequence, void* to, size_t capacity,
                                         void* stream) {
  return guarded([&] {
    cache_of(cache).save(sequence, array_of(static_cast<std::byte*>(to), capacity, "to"),
                         static_cast<CUstream>(stream));
  });
}

kernelgen_status kernelgen_kv_cache_restore(kernelgen_kv_cache* cache, const void* saved, size_t bytes, void* stream,
                                            int64_t* sequence) {
  return guarded_result(sequence, "sequence", [&] {
    return cache_of(cache).restore(array_of(static_cast<const std::byte*>(saved), bytes, "saved"),
                                   static_cast<CUstream>(stream));
  });
}

kernelgen_status kernelgen_kv_cache_fits(kernelgen_kv_cache* cache, const kernelgen_kv_step* step, int* fits) {
  return guarded_result(fits, "fits", [&] { return cache_of(cache).fits(read_step(step)) ? 1 : 0; });
}

kernelgen_status kernelgen_kv_cache_begin(kernelgen_kv_cache* cache, const kernelgen_kv_step* step) {
  return guarded([&] { cache_of(cache).begin(read_step(step)); });
}

kernelgen_status kernelgen_kv_cache_commit(kernelgen_kv_cache* cache) {
  return kernelgen_kv_cache_commit_kept(cache, nullptr, 0, nullptr);
}

kernelgen_status kernelgen_kv_cache_commit_kept(kernelgen_kv_cache* cache, const kernelgen_kv_kept* kept, size_t count,
                                                void* stream) {
  return guarded([&] { cache_of(cache).commit(array_of(kept, count, "kept"), static_cast<CUstream>(stream)); });
}

kernelgen_status kernelgen_kv_cache_abandon(kernelgen_kv_cache* cache) {
  return guarded([&] { cache_of(cache).abandon(); });
}

kernelgen_status kernelgen_kv_cache_tensor(kernelgen_kv_cache* cache, int32_t layer, const char* name,
                                           const kernelgen_tensor** tensor) {
  return guarded_result(tensor, "tensor",
                        [&] { return kv::find_view(cache_of(cache).views(layer), layer, required(name, "name")); });
}

kernelgen_status kernelgen_kv_pool_views(kernelgen_kv_pool* pool, int32_t layer, kernelgen_kv_view_callback each,
                                         void* user_data) {
  return guarded([&] { list_views(listed(pool_of(pool).tensors(layer)), each, user_data); });
}

kernelgen_status kernelgen_kv_cache_views(kernelgen_kv_cache* cache, int32_t layer, kernelgen_kv_view_callback each,
                                          void* user_data) {
  return guarded([&] { list_views(cache_of(cache).step_tensors().views(layer), each, user_data); });
}

kernelgen_status kernelgen_kv_cache_arguments(kernelgen_kv_cache* cache, int32_t layer, const kernelgen_operator* op,
                                              kernelgen_kv_view_callback each, void* user_data) {
  return guarded([&] {
    const Spec& spec = required(op, "op")->loaded->spec();
    for (const auto& [position, view] : kv::layer_arguments(spec, cache_of(cache).views(layer))) {
      report_view(op->parameters[position].name, *view, each, user_data);
    }
  });
}

kernelgen_status kernelgen_kv_launch(kernelgen_operator* op, const kernelgen_call* call,
                                     const kernelgen_kv_view* const* views, const kernelgen_launch_hooks* hooks) {
  return guarded([&] {
    const kernelgen_call given = read_versioned(call, "call");
    kv::Pool* const pool = checked_pool(required(op, "op")->loaded->spec(), given, required(views, "views"));
    const auto order_stream = [&, stream = static_cast<CUstream>(given.stream)] {
      if (pool != nullptr && !pool->order().is_current(pool->device(), stream)) pool->use_stream(stream);
    };
    order_stream();
    launch_with(*op->loaded, given, hooks);
    order_stream();  // another thread may have moved the pool to its own stream meanwhile
  });
}
