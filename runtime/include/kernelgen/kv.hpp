// The KV pool and the sequence cache in C++17: handles and exceptions over kv.h, which states the contracts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "kernelgen/kernelgen.hpp"
#include "kernelgen/kv.h"

namespace kernelgen {
inline namespace v1 {

// The layer whose cache `op` reads.
inline kernelgen_kv_layer kv_layer(const Operator& op) {
  kernelgen_kv_layer layer{};
  layer.op = op.get();
  return layer;
}

// A layer of DeepSeek Sparse Attention: both caches, under one block table.
inline kernelgen_kv_layer kv_layer(const Operator& op, const Operator& indexer) {
  kernelgen_kv_layer layer = kv_layer(op);
  layer.indexer = indexer.get();
  return layer;
}

// A layer that reads the cache of an earlier one.
inline kernelgen_kv_layer kv_shared_layer(std::int64_t source) {
  kernelgen_kv_layer layer{};
  layer.kind = KERNELGEN_KV_SHARED;
  layer.source = source;
  return layer;
}

class KvPool {
 public:
  using Pages = std::vector<std::int32_t>;

  // Fills in each layer's struct_size.
  KvPool(const Context& context, kernelgen_device device, std::vector<kernelgen_kv_layer> layers,
         std::int64_t page_size, std::int64_t budget_bytes)
      : handle_(nullptr, kernelgen_kv_pool_destroy) {
    for (kernelgen_kv_layer& layer : layers) layer.struct_size = sizeof layer;
    const kernelgen_kv_pool_options raw{sizeof raw, device, layers.data(), layers.size(), page_size, budget_bytes};
    kernelgen_kv_pool* pool = nullptr;
    detail::check(kernelgen_kv_pool_create(context.get(), &raw, &pool));
    handle_.reset(pool);
  }

  const kernelgen_tensor* tensor(std::int32_t layer, const char* name) const {
    const kernelgen_tensor* found = nullptr;
    detail::check(kernelgen_kv_pool_tensor(get(), layer, name, &found));
    return found;
  }
  kernelgen_argument argument(std::int32_t layer, const char* name) const { return {name, tensor(layer, name)}; }

  std::int32_t group(std::int32_t layer) const {
    std::int32_t found = 0;
    detail::check(kernelgen_kv_pool_group(get(), layer, &found));
    return found;
  }

  Pages allocate(std::int32_t group, std::size_t count, void* stream) const {
    Pages pages(count);
    detail::check(kernelgen_kv_pool_allocate(get(), group, pages.data(), count, stream));
    return pages;
  }
  void share(std::int32_t group, const Pages& pages) const {
    detail::check(kernelgen_kv_pool_share(get(), group, pages.data(), pages.size()));
  }
  void release(std::int32_t group, const Pages& pages) const {
    detail::check(kernelgen_kv_pool_release(get(), group, pages.data(), pages.size()));
  }
  void copy(std::int32_t group, const Pages& from, const Pages& to, void* stream) const {
    if (from.size() != to.size()) throw Exception(KERNELGEN_BAD_INPUT, "`from` and `to` must have as many pages");
    detail::check(kernelgen_kv_pool_copy(get(), group, from.data(), to.data(), from.size(), stream));
  }
  void use_stream(void* stream) const { detail::check(kernelgen_kv_pool_use_stream(get(), stream)); }
  void trim(void* stream) const { detail::check(kernelgen_kv_pool_trim(get(), stream)); }
  void evict() const { detail::check(kernelgen_kv_pool_evict(get())); }

  kernelgen_kv_usage usage(std::int32_t group = KERNELGEN_KV_ALL_GROUPS) const {
    kernelgen_kv_usage found{};
    found.struct_size = sizeof found;
    detail::check(kernelgen_kv_pool_usage(get(), group, &found));
    return found;
  }

  // In place of the destructor, while `stream` may be capturing.
  void destroy_on(void* stream) { kernelgen_kv_pool_destroy_on(handle_.release(), stream); }
  void destroy_on_streams(const std::vector<void*>& streams) {
    kernelgen_kv_pool_destroy_on_streams(handle_.release(), streams.data(), streams.size());
  }

  kernelgen_kv_pool* get() const { return handle_.get(); }

 private:
  std::unique_ptr<kernelgen_kv_pool, void (*)(kernelgen_kv_pool*)> handle_;
};

struct KvStepOptions {
  void* stream = nullptr;
  std::int64_t padded_tokens = 0;
  std::int64_t padded_sequences = 0;
  std::uint64_t flags = 0;
  const std::int32_t* parents = nullptr;
};

class KvCache {
 public:
  // Fills in options.struct_size.
  KvCache(const KvPool& pool, kernelgen_kv_cache_options options) : handle_(nullptr, kernelgen_kv_cache_destroy) {
    options.struct_size = sizeof options;
    kernelgen_kv_cache* cache = nullptr;
    detail::check(kernelgen_kv_cache_create(pool.get(), &options, &cache));
    handle_.reset(cache);
  }

  std::int64_t add() const {
    std::int64_t sequence = 0;
    detail::check(kernelgen_kv_cache_add(get(), &sequence));
    return sequence;
  }
  std::int64_t add(const std::vector<std::int32_t>& token_ids, std::string_view salt = {}) const {
    const kernelgen_kv_prompt prompt{sizeof prompt, token_ids.data(), token_ids.size(), salt.data(), salt.size()};
    std::int64_t sequence = 0;
    detail::check(kernelgen_kv_cache_add_prompt(get(), &prompt, &sequence));
    return sequence;
  }
  void set_tokens(std::int64_t sequence, const std::vector<std::int32_t>& token_ids, std::int64_t start = 0) const {
    detail::check(kernelgen_kv_cache_set_tokens(get(), sequence, start, token_ids.data(), token_ids.size()));
  }
  std::int64_t fork(std::int64_t parent) const {
    std::int64_t child = 0;
    detail::check(kernelgen_kv_cache_fork(get(), parent, &child));
    return child;
  }
  std::int64_t length(std::int64_t sequence) const {
    std::int64_t tokens = 0;
    detail::check(kernelgen_kv_cache_length(get(), sequence, &tokens));
    return tokens;
  }
  void rewind(std::int64_t sequence, std::int64_t length) const {
    detail::check(kernelgen_kv_cache_rewind(get(), sequence, length));
  }
  void remove(std::int64_t sequence) const { detail::check(kernelgen_kv_cache_remove(get(), sequence)); }
  void clear() const { detail::check(kernelgen_kv_cache_clear(get())); }

  std::size_t saved_size(std::int64_t sequence) const {
    std::size_t bytes = 0;
    detail::check(kernelgen_kv_cache_saved_size(get(), sequence, &bytes));
    return bytes;
  }
  void save(std::int64_t sequence, void* to, std::size_t capacity, void* stream = nullptr) const {
    detail::check(kernelgen_kv_cache_save(get(), sequence, to, capacity, stream));
  }
  std::int64_t restore(const void* saved, std::size_t bytes, void* stream = nullptr) const {
    std::int64_t sequence = 0;
    detail::check(kernelgen_kv_cache_restore(get(), saved, bytes, stream, &sequence));
    return sequence;
  }

  bool fits(const std::vector<kernelgen_kv_extension>& extensions, const KvStepOptions& options = {}) const {
    const kernelgen_kv_step step = step_of(extensions, options);
    int found = 0;
    detail::check(kernelgen_kv_cache_fits(get(), &step, &found));
    return found != 0;
  }
  void begin(const std::vector<kernelgen_kv_extension>& extensions, const KvStepOptions& options = {}) const {
    const kernelgen_kv_step step = step_of(extensions, options);
    detail::check(kernelgen_kv_cache_begin(get(), &step));
  }
  void commit() const { detail::check(kernelgen_kv_cache_commit(get())); }
  void commit(const std::vector<kernelgen_kv_kept>& kept, void* stream) const {
    detail::check(kernelgen_kv_cache_commit_kept(get(), kept.data(), kept.size(), stream));
  }
  void abandon() const { detail::check(kernelgen_kv_cache_abandon(get())); }

  const kernelgen_tensor* tensor(std::int32_t layer, const char* name) const {
    const kernelgen_tensor* found = nullptr;
    detail::check(kernelgen_kv_cache_tensor(get(), layer, name, &found));
    return found;
  }
  // Lets a call read {{"q", q}, cache.argument(layer, "k_cache"), ...}.
  kernelgen_argument argument(std::int32_t layer, const char* name) const { return {name, tensor(layer, name)}; }
  // Adds to `others` all of the layer's tensors that `op` takes.
  std::vector<kernelgen_argument> arguments(std::int32_t layer, const Operator& op,
                                            std::vector<kernelgen_argument> others = {}) const {
    const auto add_to = [](void* list, const char* name, const kernelgen_tensor* tensor, const kernelgen_kv_view*) {
      static_cast<std::vector<kernelgen_argument>*>(list)->push_back({name, tensor});
    };
    detail::check(kernelgen_kv_cache_arguments(get(), layer, op.get(), add_to, &others));
    return others;
  }

  // In place of the destructor, while `stream` may be capturing.
  void destroy_on(void* stream) { kernelgen_kv_cache_destroy_on(handle_.release(), stream); }
  void destroy_on_streams(const std::vector<void*>& streams) {
    kernelgen_kv_cache_destroy_on_streams(handle_.release(), streams.data(), streams.size());
  }

  kernelgen_kv_cache* get() const { return handle_.get(); }

 private:
  static kernelgen_kv_step step_of(const std::vector<kernelgen_kv_extension>& extensions,
                                   const KvStepOptions& options) {
    return {sizeof(kernelgen_kv_step), extensions.data(),        extensions.size(), options.stream,
            options.padded_tokens,     options.padded_sequences, options.flags,     options.parents};
  }

  std::unique_ptr<kernelgen_kv_cache, void (*)(kernelgen_kv_cache*)> handle_;
};

}  // namespace v1
}  // namespace kernelgen
