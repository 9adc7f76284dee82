# Runs any operator on the device under test. The runtime's tests use it too.
kernelgen_library(test_rig SOURCES editable_call.cpp garbage.cpp placements.cpp rig.cpp USES kernelgen_reference GTest::gmock)

# It reads no file of the source tree, so it can be carried to a machine with a GPU.
kernelgen_test(kernel
  SOURCES
    attention_fp8_test.cpp
    attention_invariance_test.cpp attention_memory_test.cpp attention_shapes_test.cpp attention_values_test.cpp
    attention_variants_test.cpp attention_work_test.cpp dsa_cache_test.cpp dsa_index_test.cpp hopper_test.cpp kda_memory_test.cpp
    kda_beta_test.cpp kda_slots_test.cpp kda_values_test.cpp
    kv_ops_test.cpp merge_test.cpp metadata_faults_test.cpp mla_test.cpp
    ordering_test.cpp small_weights_test.cpp split_kv_test.cpp tensor_core_test.cpp truncation_test.cpp zero_padding_test.cpp
  USES kernelgen_test_rig
  LABEL kernels)

foreach(suite Hopper DependencyWait Paths)
  add_test(NAME Sass.${suite} COMMAND ${KERNELGEN_PYTHON} -B ${CMAKE_CURRENT_SOURCE_DIR}/sass_test.py ${suite})
  set_tests_properties(Sass.${suite} PROPERTIES LABELS kernels COST 1000 TIMEOUT 1200
    ENVIRONMENT "XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/test-cache;KERNELGEN=$<TARGET_FILE:kernelgen_cli>")
endforeach()
