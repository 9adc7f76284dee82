/* Every function that the library exports. Programs have been linked against these, so a line may be added but never
 * changed or removed. exports.cmake checks the names, and abi_test.c the types. */
#include <kernelgen/kernelgen.h>
#include <kernelgen/kv.h>

kernelgen_status kernelgen_compile(kernelgen_operator*, const char*);
kernelgen_status kernelgen_context_check(const kernelgen_context*);
kernelgen_status kernelgen_context_counters(const kernelgen_context*, kernelgen_counters*);
kernelgen_status kernelgen_context_create(const kernelgen_options*, kernelgen_context**);
void kernelgen_context_destroy(kernelgen_context*);
kernelgen_status kernelgen_context_store_launch_blocks(kernelgen_context*, size_t*);
kernelgen_status kernelgen_dtype_from_name(const char*, kernelgen_dtype*);
const char* kernelgen_dtype_name(kernelgen_dtype);
kernelgen_status kernelgen_kv_cache_abandon(kernelgen_kv_cache*);
kernelgen_status kernelgen_kv_cache_add(kernelgen_kv_cache*, int64_t*);
kernelgen_status kernelgen_kv_cache_add_prompt(kernelgen_kv_cache*, const kernelgen_kv_prompt*, int64_t*);
kernelgen_status kernelgen_kv_cache_arguments(kernelgen_kv_cache*, int32_t, const kernelgen_operator*,
                                              kernelgen_kv_view_callback, void*);
kernelgen_status kernelgen_kv_cache_begin(kernelgen_kv_cache*, const kernelgen_kv_step*);
kernelgen_status kernelgen_kv_cache_clear(kernelgen_kv_cache*);
kernelgen_status kernelgen_kv_cache_commit(kernelgen_kv_cache*);
kernelgen_status kernelgen_kv_cache_commit_kept(kernelgen_kv_cache*, const kernelgen_kv_kept*, size_t, void*);
kernelgen_status kernelgen_kv_cache_create(kernelgen_kv_pool*, const kernelgen_kv_cache_options*, kernelgen_kv_cache**);
void kernelgen_kv_cache_destroy(kernelgen_kv_cache*);
void kernelgen_kv_cache_destroy_on(kernelgen_kv_cache*, void*);
void kernelgen_kv_cache_destroy_on_streams(kernelgen_kv_cache*, void* const*, size_t);
kernelgen_status kernelgen_kv_cache_fits(kernelgen_kv_cache*, const kernelgen_kv_step*, int*);
kernelgen_status kernelgen_kv_cache_fork(kernelgen_kv_cache*, int64_t, int64_t*);
kernelgen_status kernelgen_kv_cache_length(kernelgen_kv_cache*, int64_t, int64_t*);
kernelgen_status kernelgen_kv_cache_remove(kernelgen_kv_cache*, int64_t);
kernelgen_status kernelgen_kv_cache_restore(kernelgen_kv_cache*, const void*, size_t, void*, int64_t*);
kernelgen_status kernelgen_kv_cache_rewind(kernelgen_kv_cache*, int64_t, int64_t);
kernelgen_status kernelgen_kv_cache_save(kernelgen_kv_cache*, int64_t, void*, size_t, void*);
kernelgen_status kernelgen_kv_cache_saved_size(kernelgen_kv_cache*, int64_t, size_t*);
kernelgen_status kernelgen_kv_cache_set_tokens(kernelgen_kv_cache*, int64_t, int64_t, const int32_t*, size_t);
kernelgen_status kernelgen_kv_cache_tensor(kernelgen_kv_cache*, int32_t, const char*, const kernelgen_tensor**);
kernelgen_status kernelgen_kv_cache_views(kernelgen_kv_cache*, int32_t, kernelgen_kv_view_callback, void*);
int kernelgen_kv_device_was_full(void);
kernelgen_status kernelgen_kv_launch(kernelgen_operator*, const kernelgen_call*, const kernelgen_kv_view* const*,
                                     const kernelgen_launch_hooks*);
kernelgen_status kernelgen_kv_pool_allocate(kernelgen_kv_pool*, int32_t, int32_t*, size_t, void*);
kernelgen_status kernelgen_kv_pool_copy(kernelgen_kv_pool*, int32_t, const int32_t*, const int32_t*, size_t, void*);
kernelgen_status kernelgen_kv_pool_create(kernelgen_context*, const kernelgen_kv_pool_options*, kernelgen_kv_pool**);
void kernelgen_kv_pool_destroy(kernelgen_kv_pool*);
void kernelgen_kv_pool_destroy_on(kernelgen_kv_pool*, void*);
void kernelgen_kv_pool_destroy_on_streams(kernelgen_kv_pool*, void* const*, size_t);
kernelgen_status kernelgen_kv_pool_evict(kernelgen_kv_pool*);
kernelgen_status kernelgen_kv_pool_group(kernelgen_kv_pool*, int32_t, int32_t*);
kernelgen_status kernelgen_kv_pool_note_export(kernelgen_kv_pool*);
kernelgen_status kernelgen_kv_pool_release(kernelgen_kv_pool*, int32_t, const int32_t*, size_t);
kernelgen_status kernelgen_kv_pool_share(kernelgen_kv_pool*, int32_t, const int32_t*, size_t);
kernelgen_status kernelgen_kv_pool_tensor(kernelgen_kv_pool*, int32_t, const char*, const kernelgen_tensor**);
kernelgen_status kernelgen_kv_pool_trim(kernelgen_kv_pool*, void*);
kernelgen_status kernelgen_kv_pool_usage(kernelgen_kv_pool*, int32_t, kernelgen_kv_usage*);
kernelgen_status kernelgen_kv_pool_use_stream(kernelgen_kv_pool*, void*);
kernelgen_status kernelgen_kv_pool_views(kernelgen_kv_pool*, int32_t, kernelgen_kv_view_callback, void*);
const char* kernelgen_last_error(void);
kernelgen_status kernelgen_launch(kernelgen_operator*, const kernelgen_call*);
kernelgen_status kernelgen_launch_with(kernelgen_operator*, const kernelgen_call*, const kernelgen_launch_hooks*);
kernelgen_status kernelgen_model_specs(const char*, size_t, const kernelgen_model_options*, kernelgen_spec_callback,
                                       void*);
kernelgen_status kernelgen_model_specs_from_file(const char*, const kernelgen_model_options*, kernelgen_spec_callback,
                                                 void*);
void kernelgen_operator_destroy(kernelgen_operator*);
kernelgen_status kernelgen_operator_from_file(kernelgen_context*, const char*, kernelgen_operator**);
kernelgen_status kernelgen_operator_from_json(kernelgen_context*, const char*, size_t, kernelgen_operator**);
kernelgen_status kernelgen_operator_signature(const kernelgen_operator*, const kernelgen_parameter**, size_t*);
kernelgen_status kernelgen_operator_spec(const kernelgen_operator*, const char**);
kernelgen_status kernelgen_prepare(kernelgen_operator*, kernelgen_device);
kernelgen_status kernelgen_find_gpu(kernelgen_gpu*);
kernelgen_status kernelgen_set_python_packages(const char*);
const char* kernelgen_version(void);
kernelgen_status kernelgen_wait_for_stream(int32_t, void*);
kernelgen_status kernelgen_warm(const kernelgen_options*, const kernelgen_warm_options*, kernelgen_report_callback,
                                void*);
kernelgen_status kernelgen_workspace_size(kernelgen_operator*, kernelgen_device, const kernelgen_limits*, size_t*);
