# libfuzzer_main.cpp is here only to be compiled and linted; tools/fuzz builds the fuzzers.
kernelgen_test(fuzz
  SOURCES entry_targets.cpp fuzz_test.cpp input_targets.cpp libfuzzer_main.cpp record_targets.cpp warm_targets.cpp
  USES kernelgen_commands)
target_compile_definitions(fuzz_tests PRIVATE
  KERNELGEN_FUZZ_TARGET=bundle_target KERNELGEN_MODELS="${PROJECT_SOURCE_DIR}/specs/models/"
  KERNELGEN_TESTS="${PROJECT_SOURCE_DIR}/tests")
