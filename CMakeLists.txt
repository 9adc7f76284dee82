cmake_minimum_required(VERSION 3.25)
project(kernelgen VERSION 0.1.0 LANGUAGES C CXX)

option(KERNELGEN_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(KERNELGEN_WERROR "Treat warnings as errors" OFF)
option(KERNELGEN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(support)
add_subdirectory(specs)
add_subdirectory(templates)
add_subdirectory(codegen)
add_subdirectory(compiler)
add_subdirectory(runtime)
add_subdirectory(tools)

if(KERNELGEN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
