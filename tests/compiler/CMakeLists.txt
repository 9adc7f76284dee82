kernelgen_test(compiler
  SOURCES bundle_test.cpp cache_faults_test.cpp kernel_cache_test.cpp layer_test.cpp nvrtc_test.cpp USES kernelgen_compiler)
kernelgen_test(cache_upkeep
  SOURCES cache_injection_test.cpp cache_processes_test.cpp cache_pruning_test.cpp cache_sharing_test.cpp fork_test.cpp
  USES kernelgen_compiler)

add_library(stub_nvrtc MODULE stub_nvrtc.c)
target_link_options(stub_nvrtc PRIVATE LINKER:-soname,libnvrtc.so.13)
add_dependencies(compiler_tests stub_nvrtc)
target_compile_definitions(compiler_tests PRIVATE KERNELGEN_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures"
  KERNELGEN_STUB_NVRTC="$<TARGET_FILE:stub_nvrtc>")
