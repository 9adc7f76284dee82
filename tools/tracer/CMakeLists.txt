kernelgen_library(tracing
  SOURCES arithmetic.cpp block.cpp code.cpp launch.cpp memory.cpp timing.cpp
  USES kernelgen_support)

add_executable(sass_tracer main.cpp)
target_link_libraries(sass_tracer PRIVATE kernelgen_tracing kernelgen_json_headers)

# Reading JSON takes little time to run, but much to optimise.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -Og)
