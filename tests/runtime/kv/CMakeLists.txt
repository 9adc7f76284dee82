kernelgen_library(test_kv_fixture SOURCES fixture.cpp USES kernelgen_test_rig)

kernelgen_test(kv SOURCES cache_test.cpp pool_test.cpp random_operations_test.cpp USES kernelgen_test_kv_fixture)
kernelgen_test(kv_model SOURCES mixed_model_test.cpp USES kernelgen_test_kv_fixture LABEL kernels)

# The example sees only the public headers. It runs on the simulator, and its CUDA half is compiled but not linked.
add_library(kv_example_objects OBJECT ${PROJECT_SOURCE_DIR}/examples/kv_cache.cpp)
add_library(kv_example_cuda OBJECT ${PROJECT_SOURCE_DIR}/examples/gpu_cuda.cpp)
foreach(objects kv_example_objects kv_example_cuda)
  set_target_properties(${objects} PROPERTIES CXX_STANDARD 17)
  target_compile_options(${objects} PRIVATE -Wpedantic)
  target_include_directories(${objects} PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
endforeach()
target_link_libraries(kv_example_cuda PRIVATE kernelgen_cuda_headers)

add_executable(kv_example simulated_gpu.cpp)
target_link_libraries(kv_example PRIVATE kv_example_objects kernelgen_test_rig)
add_test(NAME KvCache.Example COMMAND kv_example)
set_tests_properties(KvCache.Example PROPERTIES
  LABELS kernels ENVIRONMENT XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/test-cache
  PASS_REGULAR_EXPRESSION "^24 tokens: 2 2\n32 tokens: 1.5 3\n3 pages, 1 shared\n$")
