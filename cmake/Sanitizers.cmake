# AddressSanitizer and UndefinedBehaviorSanitizer, with GCC or with Clang, which builds this in half the time.

# Clang 21 and later leave vptr out of `undefined`.
set(KERNELGEN_SANITIZERS -fsanitize=address,undefined,vptr)
add_compile_options(${KERNELGEN_SANITIZERS} -fno-sanitize-recover=all -g1 -fno-omit-frame-pointer)
# With line tables, a section for each function makes Clang half as slow again.
add_compile_options(-fno-function-sections -fno-data-sections)
add_compile_definitions(_GLIBCXX_ASSERTIONS KERNELGEN_SANITIZED)
add_link_options(${KERNELGEN_SANITIZERS})

# Optimising instrumented code takes longer than the tests take to run. Only GCC's -Og costs nothing.
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_compile_options(-O0)
  # A shared runtime, as GCC's is, so that libkernelgen.so links with no undefined symbol.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-${CMAKE_SYSTEM_PROCESSOR}.so
    OUTPUT_VARIABLE sanitizer_runtime OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  cmake_path(GET sanitizer_runtime PARENT_PATH sanitizer_folder)
  add_link_options(-shared-libsan LINKER:-rpath,${sanitizer_folder})
else()
  add_compile_options(-Og)
endif()
