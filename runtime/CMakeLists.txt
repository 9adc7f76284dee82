add_subdirectory(sim)

kernelgen_library(runtime
  SOURCES
    address_rules.cpp fault_log.cpp overlap.cpp
    bound_call.cpp c_api.cpp call_guards.cpp call_pattern.cpp device.cpp device_program.cpp driver/driver.cpp
    engine.cpp kernel_argument.cpp kernel_loader.cpp launch_cache.cpp launch_table.cpp loaded_operator.cpp
    c_model.cpp ready_launch.cpp stored_blocks.cpp tuning_store.cpp warm_advice.cpp
    kv/c_api.cpp kv/call_fit.cpp kv/layer.cpp kv/mapped_range.cpp kv/page_memory.cpp kv/page_references.cpp
    kv/patched_buffer.cpp kv/pool.cpp kv/retirement.cpp kv/sequence_cache.cpp kv/step_pages.cpp kv/step_tensors.cpp
    kv/stream_order.cpp kv/view.cpp
  USES kernelgen_codegen kernelgen_compiler kernelgen_sim kernelgen_cuda_headers
  PRIVATE_USES kernelgen_templates)
target_include_directories(kernelgen_runtime PUBLIC include)
set_source_files_properties(c_api.cpp PROPERTIES COMPILE_DEFINITIONS KERNELGEN_VERSION="${PROJECT_VERSION}")

# The shared library is the C API and whatever that needs from the static ones. It is never unloaded, because threads
# keep launch blocks whose destructors are in it.
# Its symbols are bound when it loads, so that no launch runs the dynamic linker.
add_library(kernelgen SHARED c_api.cpp c_model.cpp kv/c_api.cpp)
add_library(kernelgen::kernelgen ALIAS kernelgen)
target_include_directories(kernelgen PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(kernelgen PRIVATE kernelgen_runtime)
target_link_options(kernelgen PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--no-undefined LINKER:-z,nodelete
  LINKER:-z,now)
set_target_properties(kernelgen PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
