kernelgen_test(compiler
  SOURCES bundle_test.cpp cache_faults_test.cpp kernel_cache_test.cpp layer_test.cpp nvrtc_test.cpp USES kernelgen_compiler)
kernelgen_test(cache_upkeep
  SOURCES cache_injection_test.cpp cache_processes_test.cpp cache_pruning_test.cpp USES kernelgen_compiler)
target_compile_definitions(compiler_tests PRIVATE KERNELGEN_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
