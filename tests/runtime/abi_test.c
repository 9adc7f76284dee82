/* What programs built against an earlier release rely on, on 64-bit Linux. Compiling this is the test.
 * A struct with struct_size may gain fields past its present size. Nothing else may change under the same soname. */
#include "exports.h"

#define HOLDS(condition) _Static_assert(condition, #condition)
#define SIZE(type, bytes) HOLDS(sizeof(type) == (bytes))
#define HAS_TYPE(value, type) __builtin_types_compatible_p(__typeof__(value), type)
#define FIELD(owner, offset, type, name) HOLDS(offsetof(owner, name) == (offset) && HAS_TYPE(((owner*)0)->name, type))

SIZE(kernelgen_status, 4);
HOLDS(KERNELGEN_OK == 0);
HOLDS(KERNELGEN_BAD_INPUT == 1);
HOLDS(KERNELGEN_UNAVAILABLE == 2);
HOLDS(KERNELGEN_NOT_CACHED == 3);
HOLDS(KERNELGEN_COMPILE_FAILED == 4);
HOLDS(KERNELGEN_DEVICE_FAILED == 5);
HOLDS(KERNELGEN_IO_FAILED == 6);
HOLDS(KERNELGEN_INTERNAL == 7);
HOLDS(KERNELGEN_OUT_OF_MEMORY == 8);
HOLDS(KERNELGEN_DEVICE_HOST == 1);
HOLDS(KERNELGEN_DEVICE_CUDA == 2);
HOLDS(KERNELGEN_TYPE_INT == 0);
HOLDS(KERNELGEN_TYPE_UINT == 1);
HOLDS(KERNELGEN_TYPE_FLOAT == 2);
HOLDS(KERNELGEN_TYPE_BFLOAT == 4);
HOLDS(KERNELGEN_TYPE_BOOL == 6);
HOLDS(KERNELGEN_TYPE_FLOAT8_E4M3FN == 10);
HOLDS(KERNELGEN_LOG_PROGRESS == 0);
HOLDS(KERNELGEN_LOG_NOTICE == 1);
HOLDS(KERNELGEN_FLAG_NO_COMPILE == 1);
HOLDS(KERNELGEN_FLAG_CHECK_METADATA == 2);
HOLDS(KERNELGEN_FLAG_PORTABLE == 4);
HOLDS(KERNELGEN_PARAMETER_OUTPUT == 1);
HOLDS(KERNELGEN_PARAMETER_IN_PLACE == 2);
HOLDS(KERNELGEN_PARAMETER_OPTIONAL == 4);
HOLDS(KERNELGEN_MAX_PARAMETERS == 64);
HOLDS(KERNELGEN_WORKSPACE_ALIGNMENT == 256);
HOLDS(KERNELGEN_KV_PAGED == 0);
HOLDS(KERNELGEN_KV_RECURRENT == 1);
HOLDS(KERNELGEN_KV_ALL_GROUPS == -1);
HOLDS(KERNELGEN_KV_STEP_STATE_IN_PLACE == 1);

HOLDS(HAS_TYPE(kernelgen_log_callback, void (*)(void*, int32_t, const char*)));
HOLDS(HAS_TYPE(kernelgen_compile_callback, void (*)(void*, const char*, const char*)));
HOLDS(HAS_TYPE(kernelgen_spec_callback, void (*)(void*, const char*, const char*)));
HOLDS(HAS_TYPE(kernelgen_stop_callback, int (*)(void*)));
HOLDS(HAS_TYPE(kernelgen_report_callback, void (*)(void*, const char*)));
HOLDS(HAS_TYPE(kernelgen_kv_view_callback,
               void (*)(void*, const char*, const kernelgen_tensor*, const kernelgen_kv_view*)));

SIZE(kernelgen_device, 8);
FIELD(kernelgen_device, 0, int32_t, type);
FIELD(kernelgen_device, 4, int32_t, index);

SIZE(kernelgen_dtype, 4);
FIELD(kernelgen_dtype, 0, uint8_t, code);
FIELD(kernelgen_dtype, 1, uint8_t, bits);
FIELD(kernelgen_dtype, 2, uint16_t, lanes);

SIZE(kernelgen_tensor, 48);
FIELD(kernelgen_tensor, 0, void*, data);
FIELD(kernelgen_tensor, 8, kernelgen_device, device);
FIELD(kernelgen_tensor, 16, int32_t, ndim);
FIELD(kernelgen_tensor, 20, kernelgen_dtype, dtype);
FIELD(kernelgen_tensor, 24, const int64_t*, shape);
FIELD(kernelgen_tensor, 32, const int64_t*, strides);
FIELD(kernelgen_tensor, 40, uint64_t, byte_offset);

SIZE(kernelgen_options, 88);
FIELD(kernelgen_options, 0, size_t, struct_size);
FIELD(kernelgen_options, 8, const char*, cache_dir);
FIELD(kernelgen_options, 16, const char*, arch);
FIELD(kernelgen_options, 24, int32_t, sm_count);
FIELD(kernelgen_options, 28, uint32_t, flags);
FIELD(kernelgen_options, 32, kernelgen_log_callback, log);
FIELD(kernelgen_options, 40, void*, log_user_data);
FIELD(kernelgen_options, 48, const char*, cache_path);
FIELD(kernelgen_options, 56, const void*, bundle);
FIELD(kernelgen_options, 64, size_t, bundle_bytes);
FIELD(kernelgen_options, 72, kernelgen_compile_callback, on_compile);
FIELD(kernelgen_options, 80, void*, on_compile_user_data);

SIZE(kernelgen_counters, 32);
FIELD(kernelgen_counters, 0, size_t, struct_size);
FIELD(kernelgen_counters, 8, uint64_t, hits);
FIELD(kernelgen_counters, 16, uint64_t, misses);
FIELD(kernelgen_counters, 24, uint64_t, compiles);

SIZE(kernelgen_limits, 32);
FIELD(kernelgen_limits, 0, size_t, struct_size);
FIELD(kernelgen_limits, 8, int64_t, max_tokens);
FIELD(kernelgen_limits, 16, int64_t, max_sequences);
FIELD(kernelgen_limits, 24, int64_t, max_kv_len);

SIZE(kernelgen_argument, 16);
FIELD(kernelgen_argument, 0, const char*, name);
FIELD(kernelgen_argument, 8, const kernelgen_tensor*, tensor);

SIZE(kernelgen_call, 72);
FIELD(kernelgen_call, 0, size_t, struct_size);
FIELD(kernelgen_call, 8, const kernelgen_argument*, arguments);
FIELD(kernelgen_call, 16, size_t, argument_count);
FIELD(kernelgen_call, 24, void*, stream);
FIELD(kernelgen_call, 32, void*, workspace);
FIELD(kernelgen_call, 40, size_t, workspace_bytes);
FIELD(kernelgen_call, 48, int64_t, max_q_len);
FIELD(kernelgen_call, 56, int64_t, max_kv_len);
FIELD(kernelgen_call, 64, uint64_t, zero_padding);

SIZE(kernelgen_model_options, 32);
FIELD(kernelgen_model_options, 0, size_t, struct_size);
FIELD(kernelgen_model_options, 8, int32_t, tensor_parallel);
FIELD(kernelgen_model_options, 12, int32_t, page_size);
FIELD(kernelgen_model_options, 16, const char*, dtype);
FIELD(kernelgen_model_options, 24, const char*, kv_dtype);

SIZE(kernelgen_extent, 16);
FIELD(kernelgen_extent, 0, const char*, label);
FIELD(kernelgen_extent, 8, int64_t, size);

SIZE(kernelgen_parameter, 32);
FIELD(kernelgen_parameter, 0, const char*, name);
FIELD(kernelgen_parameter, 8, kernelgen_dtype, dtype);
FIELD(kernelgen_parameter, 12, uint32_t, flags);
FIELD(kernelgen_parameter, 16, const kernelgen_extent*, extents);
FIELD(kernelgen_parameter, 24, size_t, extent_count);

SIZE(kernelgen_launch_hooks, 32);
FIELD(kernelgen_launch_hooks, 0, size_t, struct_size);
FIELD(kernelgen_launch_hooks, 8, void* (*)(void*, size_t), allocate_workspace);
FIELD(kernelgen_launch_hooks, 16, kernelgen_stop_callback, should_stop);
FIELD(kernelgen_launch_hooks, 24, void*, user_data);

SIZE(kernelgen_warm_input, 24);
FIELD(kernelgen_warm_input, 0, const char*, name);
FIELD(kernelgen_warm_input, 8, const char*, json);
FIELD(kernelgen_warm_input, 16, size_t, length);

SIZE(kernelgen_gpu, 268);
FIELD(kernelgen_gpu, 256, int32_t, capability);
FIELD(kernelgen_gpu, 260, int32_t, sm_count);
FIELD(kernelgen_gpu, 264, int32_t, driver_version);

SIZE(kernelgen_warm_options, 88);
FIELD(kernelgen_warm_options, 0, size_t, struct_size);
FIELD(kernelgen_warm_options, 8, const kernelgen_warm_input*, inputs);
FIELD(kernelgen_warm_options, 16, size_t, input_count);
FIELD(kernelgen_warm_options, 24, const kernelgen_model_options*, model);
FIELD(kernelgen_warm_options, 32, const char*, emit_specs);
FIELD(kernelgen_warm_options, 40, const char*, shard);
FIELD(kernelgen_warm_options, 48, int32_t, jobs);
FIELD(kernelgen_warm_options, 52, int32_t, dry_run);
FIELD(kernelgen_warm_options, 56, kernelgen_stop_callback, should_stop);
FIELD(kernelgen_warm_options, 64, void*, user_data);
FIELD(kernelgen_warm_options, 72, const kernelgen_gpu*, gpu);
FIELD(kernelgen_warm_options, 80, int32_t, private_cache);

SIZE(kernelgen_kv_format, 24);
FIELD(kernelgen_kv_format, 0, const char*, name);
FIELD(kernelgen_kv_format, 8, kernelgen_dtype, dtype);
FIELD(kernelgen_kv_format, 12, int32_t, ndim);
FIELD(kernelgen_kv_format, 16, const int64_t*, shape);

SIZE(kernelgen_kv_layer, 64);
FIELD(kernelgen_kv_layer, 0, size_t, struct_size);
FIELD(kernelgen_kv_layer, 8, const kernelgen_operator*, op);
FIELD(kernelgen_kv_layer, 16, const kernelgen_kv_format*, tensors);
FIELD(kernelgen_kv_layer, 24, size_t, tensor_count);
FIELD(kernelgen_kv_layer, 32, int32_t, kind);
FIELD(kernelgen_kv_layer, 40, int64_t, window);
FIELD(kernelgen_kv_layer, 48, const kernelgen_operator*, indexer);
FIELD(kernelgen_kv_layer, 56, int64_t, source);

SIZE(kernelgen_kv_pool_options, 48);
FIELD(kernelgen_kv_pool_options, 0, size_t, struct_size);
FIELD(kernelgen_kv_pool_options, 8, kernelgen_device, device);
FIELD(kernelgen_kv_pool_options, 16, const kernelgen_kv_layer*, layers);
FIELD(kernelgen_kv_pool_options, 24, size_t, layer_count);
FIELD(kernelgen_kv_pool_options, 32, int64_t, page_size);
FIELD(kernelgen_kv_pool_options, 40, int64_t, budget_bytes);

SIZE(kernelgen_kv_usage, 88);
FIELD(kernelgen_kv_usage, 0, size_t, struct_size);
FIELD(kernelgen_kv_usage, 8, int64_t, used_pages);
FIELD(kernelgen_kv_usage, 16, int64_t, shared_pages);
FIELD(kernelgen_kv_usage, 24, int64_t, mapped_pages);
FIELD(kernelgen_kv_usage, 32, int64_t, used_bytes);
FIELD(kernelgen_kv_usage, 40, int64_t, mapped_bytes);
FIELD(kernelgen_kv_usage, 48, int64_t, growths);
FIELD(kernelgen_kv_usage, 56, int64_t, free_pages);
FIELD(kernelgen_kv_usage, 64, int64_t, evictable_pages);
FIELD(kernelgen_kv_usage, 72, int64_t, queried_tokens);
FIELD(kernelgen_kv_usage, 80, int64_t, hit_tokens);

SIZE(kernelgen_kv_cache_options, 64);
FIELD(kernelgen_kv_cache_options, 0, size_t, struct_size);
FIELD(kernelgen_kv_cache_options, 8, int64_t, max_sequences);
FIELD(kernelgen_kv_cache_options, 16, int64_t, max_length);
FIELD(kernelgen_kv_cache_options, 24, int64_t, max_step_tokens);
FIELD(kernelgen_kv_cache_options, 32, int64_t, max_step_sequences);
FIELD(kernelgen_kv_cache_options, 40, int64_t, rewind_margin);
FIELD(kernelgen_kv_cache_options, 48, int64_t, max_draft_tokens);
FIELD(kernelgen_kv_cache_options, 56, uint64_t, flags);

SIZE(kernelgen_kv_prompt, 40);
FIELD(kernelgen_kv_prompt, 0, size_t, struct_size);
FIELD(kernelgen_kv_prompt, 8, const int32_t*, token_ids);
FIELD(kernelgen_kv_prompt, 16, size_t, token_count);
FIELD(kernelgen_kv_prompt, 24, const void*, salt);
FIELD(kernelgen_kv_prompt, 32, size_t, salt_bytes);

SIZE(kernelgen_kv_extension, 16);
FIELD(kernelgen_kv_extension, 0, int64_t, sequence);
FIELD(kernelgen_kv_extension, 8, int64_t, new_tokens);

SIZE(kernelgen_kv_step, 64);
FIELD(kernelgen_kv_step, 0, size_t, struct_size);
FIELD(kernelgen_kv_step, 8, const kernelgen_kv_extension*, extensions);
FIELD(kernelgen_kv_step, 16, size_t, extension_count);
FIELD(kernelgen_kv_step, 24, void*, stream);
FIELD(kernelgen_kv_step, 32, int64_t, padded_tokens);
FIELD(kernelgen_kv_step, 40, int64_t, padded_sequences);
FIELD(kernelgen_kv_step, 48, uint64_t, flags);
FIELD(kernelgen_kv_step, 56, const int32_t*, parents);

SIZE(kernelgen_kv_kept, 24);
FIELD(kernelgen_kv_kept, 0, int64_t, sequence);
FIELD(kernelgen_kv_kept, 8, int64_t, count);
FIELD(kernelgen_kv_kept, 16, const int32_t*, tokens);
