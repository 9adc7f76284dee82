kernelgen_library(harness
  SOURCES
    attention.cpp attention_reference.cpp attention_work.cpp batch_inputs.cpp cache_bytes.cpp call_tensors.cpp
    compare.cpp device_objects.cpp dsa.cpp dsa_reference.cpp elements.cpp evaluate.cpp host_tensor.cpp kda.cpp
    kda_reference.cpp kv_ops.cpp merge.cpp mla.cpp mla_reference.cpp operators.cpp random.cpp safetensors.cpp
    selection.cpp staged_call.cpp visibility.cpp workload.cpp
    call_timing.cpp launch_cost.cpp roofline.cpp timing.cpp
  USES kernelgen_runtime
  PRIVATE_USES kernelgen_templates)

# The references' inner loops are vectorised only at this level.
set_source_files_properties(attention_reference.cpp dsa_reference.cpp kda_reference.cpp mla_reference.cpp
  PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
