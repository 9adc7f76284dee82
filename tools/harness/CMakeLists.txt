kernelgen_library(harness
  SOURCES
    attention.cpp batch_inputs.cpp call_tensors.cpp compare.cpp device_objects.cpp elements.cpp host_tensor.cpp
    kda.cpp kda_reference.cpp kv_ops.cpp operators.cpp random.cpp safetensors.cpp
    staged_call.cpp timing.cpp workload.cpp
  USES kernelgen_runtime)

# The references' inner loops are vectorised only at this level.
set_source_files_properties(attention.cpp kda_reference.cpp PROPERTIES COMPILE_OPTIONS -O3)
