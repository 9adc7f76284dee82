kernelgen_library(test_kv_fixture SOURCES fixture.cpp USES kernelgen_test_rig)

kernelgen_test(kv
  SOURCES cache_test.cpp drafts_test.cpp memory_test.cpp offload_test.cpp pool_test.cpp prefix_test.cpp
          random_operations_test.cpp streams_test.cpp transfer_test.cpp
  USES kernelgen_test_kv_fixture)
kernelgen_test(kv_model SOURCES dsa_model_test.cpp mixed_model_test.cpp USES kernelgen_test_kv_fixture LABEL kernels)

# The examples see only the public headers. They run on the simulator, and their CUDA half is compiled but not linked.
function(example_objects name source)
  add_library(${name} OBJECT ${PROJECT_SOURCE_DIR}/examples/${source})
  set_target_properties(${name} PROPERTIES CXX_STANDARD 17)
  target_compile_options(${name} PRIVATE -Wpedantic)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
endfunction()

example_objects(kv_example_cuda gpu_cuda.cpp)
target_link_libraries(kv_example_cuda PRIVATE kernelgen_cuda_headers)
kernelgen_library(test_simulated_gpu SOURCES simulated_gpu.cpp USES kernelgen_test_rig)

function(simulated_example test program source output)
  example_objects(${program}_objects ${source})
  add_executable(${program} $<TARGET_OBJECTS:${program}_objects>)
  target_link_libraries(${program} PRIVATE kernelgen_test_simulated_gpu)
  add_test(NAME ${test} COMMAND ${program})
  set_tests_properties(${test} PROPERTIES
    LABELS kernels ENVIRONMENT XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/test-cache PASS_REGULAR_EXPRESSION "^${output}$")
endfunction()

simulated_example(KvCache.Example kv_example kv_cache.cpp "24 tokens: 2 2\n32 tokens: 1.5 3\n3 pages, 1 shared\n")
simulated_example(Dsa.Example dsa_example dsa_decode.cpp [[
7 tokens: 0 1 2 3 4 5 6 -1, mean 4
8 tokens: 0 1 2 3 4 5 6 7, mean 5
9 tokens: 0 1 2 4 5 6 7 8, mean 6
10 tokens: 0 1 2 4 5 6 7 8, mean 6
]])
