// The KV pool, the sequence cache and their tensors.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>

#include "runtime/python/native/binding.h"

namespace kernelgen::python {
namespace {

using Pages = KvPool::Pages;
using Integer = std::int64_t;
using NamedFormat = std::tuple<std::string, std::string, std::vector<Integer>>;
// Either operators, which are the reader and perhaps its indexer; or formats, `recurrent` and `window`; or a source.
using Layer =
    std::tuple<std::vector<const BoundOperator*>, std::vector<NamedFormat>, bool, Integer, std::optional<Integer>>;
using Tokens = std::vector<std::int32_t>;
using Counts = std::vector<std::pair<Integer, Integer>>;  // by sequence
using Branches = std::vector<std::pair<Integer, Tokens>>;

struct Pool {
  std::shared_ptr<KvPool> handle;
  kernelgen_device device;
};

struct Cache {
  Pool pool;
  std::shared_ptr<KvCache> handle;
};

nb::object package_function(const char* name) { return nb::module_::import_("kernelgen._kv_pool").attr(name); }

// This runs inside the garbage collector, with an exception on its way or with the interpreter half gone.
std::vector<void*> streams_that_may_capture(int ordinal) {
  std::vector<void*> streams;
  const nb::error_scope kept;
  try {
    for (const nb::handle stream : package_function("streams_that_may_capture")(ordinal)) {
      streams.push_back(stream_from(nb::cast<std::uintptr_t>(stream)));
    }
  } catch (const std::exception&) {  // NOLINT(*-empty-catch): nothing captures while Python ends
  }
  return streams;
}

// The handle that Python's objects share, views included. Only they hold it, so it always goes under the GIL.
template <class Object>
std::shared_ptr<Object> shared(Object object, kernelgen_device device) {
  return {new Object(std::move(object)), [device, owner = getpid()](Object* last) {
            const std::unique_ptr<Object> owned(last);
            const bool may_capture = device.type == KERNELGEN_DEVICE_CUDA && getpid() == owner;
            const auto streams = may_capture ? streams_that_may_capture(device.index) : std::vector<void*>();
            const GilReleased released;
            owned->destroy_on_streams(streams);
          }};
}

// The pool has reclaimed its own idle memory before it fails, but only Python can reach the rest of the process's.
template <class Work>
auto making_room(kernelgen_device device, Work work) {
  refuse_in_signal_handler();
  try {
    return without_gil(work);
  } catch (const Exception& error) {
    if (error.status() != KERNELGEN_OUT_OF_MEMORY || kernelgen_kv_device_was_full() == 0) throw;
    package_function("free_idle_memory")(device.type, device.index);
  }
  return without_gil(work);
}

Pool create_pool(const Context& context, DeviceId id, const std::vector<Layer>& given, Integer page_size,
                 Integer budget_bytes) {
  std::vector<kernelgen_kv_layer> layers;
  std::vector<std::vector<kernelgen_kv_format>> formats;
  for (const auto& [operators, named, recurrent, window, source] : given) {
    if (source) {
      layers.push_back(kv_shared_layer(*source));
      continue;
    }
    std::vector<kernelgen_kv_format>& own = formats.emplace_back();
    for (const auto& [name, dtype, shape] : named) {
      const std::string origin = "layers[" + std::to_string(layers.size()) + "]: " + name;
      own.push_back(
          {name.c_str(), dtype_named(dtype.c_str(), origin), static_cast<std::int32_t>(shape.size()), shape.data()});
    }
    layers.push_back({.op = operators.empty() ? nullptr : operators[0]->handle.get(),
                      .tensors = own.data(),
                      .tensor_count = own.size(),
                      .kind = recurrent ? KERNELGEN_KV_RECURRENT : KERNELGEN_KV_PAGED,
                      .window = window,
                      .indexer = operators.size() < 2 ? nullptr : operators[1]->handle.get()});
  }
  const kernelgen_device device = device_from(id);
  const auto create = [&] { return KvPool(context, device, layers, page_size, budget_bytes); };
  return {shared(making_room(device, create), device), device};
}

Cache create_cache(const Pool& pool, Integer sequences, Integer length, Integer step_tokens, Integer step_sequences,
                   Integer rewind_margin, Integer draft_tokens, bool write_indices) {
  const std::uint64_t flags = write_indices ? KERNELGEN_KV_CACHE_WRITE_INDICES : 0;
  const kernelgen_kv_cache_options options{
      0, sequences, length, step_tokens, step_sequences, rewind_margin, draft_tokens, flags};
  return {pool, shared(making_room(pool.device, [&] { return KvCache(*pool.handle, options); }), pool.device)};
}

Integer add(const Cache& cache, const Tokens& token_ids, const nb::bytes& salt) {
  const std::string_view bytes(salt.c_str(), salt.size());
  return without_gil([&] { return cache.handle->add(token_ids, bytes); });
}

struct Step {
  std::vector<kernelgen_kv_extension> extensions;
  KvStepOptions options;
};

// `parents` has an entry for every token, or none.
Step step_of(const Counts& batch, const Tokens& parents, bool drafts, bool state_in_place) {
  Step step;
  step.extensions.reserve(batch.size());
  for (const auto& [sequence, new_tokens] : batch) step.extensions.push_back({sequence, new_tokens});
  if (drafts) step.options.flags |= KERNELGEN_KV_STEP_DRAFTS;
  if (state_in_place) step.options.flags |= KERNELGEN_KV_STEP_STATE_IN_PLACE;
  if (!parents.empty()) step.options.parents = parents.data();
  return step;
}

bool fits(const Cache& cache, const Counts& batch, const Tokens& parents, bool drafts, bool state_in_place) {
  const Step step = step_of(batch, parents, drafts, state_in_place);
  return without_gil([&] { return cache.handle->fits(step.extensions, step.options); });
}

void begin(const Cache& cache, const Counts& batch, const Tokens& parents, bool drafts, bool state_in_place,
           std::uintptr_t stream, Integer padded_tokens, Integer padded_sequences) {
  Step step = step_of(batch, parents, drafts, state_in_place);
  step.options.stream = stream_from(stream);
  step.options.padded_tokens = padded_tokens;
  step.options.padded_sequences = padded_sequences;
  making_room(cache.pool.device, [&] { cache.handle->begin(step.extensions, step.options); });
}

void commit(const Cache& cache, const Counts& counts, const Branches& branches, std::uintptr_t stream) {
  std::vector<kernelgen_kv_kept> kept;
  for (const auto& [sequence, count] : counts) kept.push_back({sequence, count, nullptr});
  for (const auto& [sequence, tokens] : branches) kept.push_back({sequence, std::ssize(tokens), tokens.data()});
  without_gil([&] { cache.handle->commit(kept, stream_from(stream)); });
}

// The memory of a contiguous bytes-like object, which cannot move while this lives.
struct HostBytes : Py_buffer {
  HostBytes(nb::handle object, int flags) : Py_buffer{} {
    if (PyObject_GetBuffer(object.ptr(), this, flags) != 0) throw nb::python_error();
  }
  ~HostBytes() { PyBuffer_Release(this); }
  HostBytes(const HostBytes&) = delete;
  HostBytes& operator=(const HostBytes&) = delete;
};

void save(const Cache& cache, Integer sequence, nb::handle out, std::uintptr_t stream) {
  const HostBytes to(out, PyBUF_WRITABLE);
  making_room(cache.pool.device, [&] { cache.handle->save(sequence, to.buf, to.len, stream_from(stream)); });
}

Integer restore(const Cache& cache, nb::handle saved, std::uintptr_t stream) {
  const HostBytes from(saved, PyBUF_SIMPLE);
  return making_room(cache.pool.device, [&] { return cache.handle->restore(from.buf, from.len, stream_from(stream)); });
}

// Binds a method of the handle of a Pool or a Cache.
template <class Owner, class Handle, class Result, class... Arguments>
auto method(Result (Handle::*member)(Arguments...) const) {
  return [member](const Owner& owner, Arguments... arguments) {
    return without_gil([&] { return (*owner.handle.*member)(arguments...); });
  };
}

// The library refuses a count above the pool's capacity, so no more room is needed for the result.
Pages allocate(const Pool& pool, int group, std::size_t count, std::size_t capacity, std::uintptr_t stream) {
  Pages pages(std::min(count, capacity));
  making_room(pool.device, [&] {
    check(kernelgen_kv_pool_allocate(pool.handle->get(), group, pages.data(), count, stream_from(stream)));
  });
  return pages;
}

void copy(const Pool& pool, int group, const Pages& from, const Pages& to, std::uintptr_t stream) {
  if (from.size() != to.size()) refuse("there are ", from.size(), " source pages, but ", to.size(), " destinations");
  without_gil([&] { pool.handle->copy(group, from, to, stream_from(stream)); });
}

void use_stream(const KvPool& pool, std::uintptr_t stream) {
  without_gil([&] { pool.use_stream(stream_from(stream)); });
}

nb::tuple usage(const Pool& pool, int group) {
  const kernelgen_kv_usage found = without_gil([&] { return pool.handle->usage(group); });
  return nb::make_tuple(found.used_pages, found.shared_pages, found.mapped_pages, found.used_bytes, found.mapped_bytes,
                        found.growths, found.free_pages, found.evictable_pages, found.queried_tokens, found.hit_tokens);
}

// Those of the cache's step, or with no cache those of the pool.
auto views_of(const Pool& pool, const std::shared_ptr<KvCache>& cache, int layer) {
  std::vector<std::pair<std::string, View>> views;
  const auto keep = [](void* kept, const char* name, const kernelgen_tensor* tensor, const kernelgen_kv_view* origin) {
    static_cast<decltype(views)*>(kept)->emplace_back(name, View{tensor, origin});
  };
  check(cache ? kernelgen_kv_cache_views(cache->get(), layer, keep, &views)
              : kernelgen_kv_pool_views(pool.handle->get(), layer, keep, &views));
  for (auto& [name, view] : views) view = {view.tensor, view.origin, pool.handle, cache};
  return views;
}

// An object with __dlpack__, of the view's present sizes.
nb::ndarray<nb::array_api> exported(const View& view) {
  if (!view.cache) check(kernelgen_kv_pool_note_export(view.pool->get()));
  const kernelgen_tensor& tensor = *view.tensor;
  const std::vector<std::size_t> shape(tensor.shape, tensor.shape + tensor.ndim);
  return {tensor.data,        shape.size(),       shape.data(),
          nb::find(view),     tensor.strides,     {tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes},
          tensor.device.type, tensor.device.index};
}

}  // namespace

void bind_kv(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def("shape", [](const View& view) { return shape_of(*view.tensor); })
      .def("dtype", [](const View& view) { return kernelgen_dtype_name(view.tensor->dtype); })
      .def("use_stream", [](const View& view, std::uintptr_t stream) { use_stream(*view.pool, stream); })
      .def("exported", &exported);

  nb::class_<Pool>(module, "Pool")
      .def(nb::new_(&create_pool))
      .def("views", [](const Pool& pool, int layer) { return views_of(pool, nullptr, layer); })
      .def("group", method<Pool>(&KvPool::group))
      .def("allocate", &allocate)
      .def("share", method<Pool>(&KvPool::share))
      .def("release", method<Pool>(&KvPool::release))
      .def("copy", &copy)
      .def("use_stream", [](const Pool& pool, std::uintptr_t stream) { use_stream(*pool.handle, stream); })
      .def("trim", [](const Pool& pool,
                      std::uintptr_t stream) { without_gil([&] { pool.handle->trim(stream_from(stream)); }); })
      .def("evict", method<Pool>(&KvPool::evict))
      .def("usage", &usage);

  nb::class_<Cache>(module, "Cache")
      .def(nb::new_(&create_cache))
      .def("views", [](const Cache& cache, int layer) { return views_of(cache.pool, cache.handle, layer); })
      .def("add", &add)
      .def("set_tokens", method<Cache>(&KvCache::set_tokens))
      .def("length", method<Cache>(&KvCache::length))
      .def("fork", method<Cache>(&KvCache::fork))
      .def("rewind", method<Cache>(&KvCache::rewind))
      .def("remove", method<Cache>(&KvCache::remove))
      .def("clear", method<Cache>(&KvCache::clear))
      .def("saved_size", method<Cache>(&KvCache::saved_size))
      .def("save", &save)
      .def("restore", &restore)
      .def("fits", &fits)
      .def("begin", &begin)
      .def("commit", &commit)
      .def("abandon", method<Cache>(&KvCache::abandon));
}

}  // namespace kernelgen::python
