# Settings that every target of the project shares.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffunction-sections -fdata-sections)
add_link_options(LINKER:--gc-sections LINKER:--as-needed)
if(KERNELGEN_WERROR)
  add_compile_options(-Werror)
endif()
if(KERNELGEN_SANITIZE)
  include(${CMAKE_CURRENT_LIST_DIR}/Sanitizers.cmake)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/Precompiled.cmake)
kernelgen_share_precompiled(library)

# kernelgen_library(NAME [OWN_FLAGS] SOURCES ... [USES ...] [PRIVATE_USES ...]) makes the static library kernelgen_NAME.
# OWN_FLAGS says that its options or macros change the precompiled headers, so that it needs a copy of its own.
function(kernelgen_library name)
  cmake_parse_arguments(ARG OWN_FLAGS "" "SOURCES;USES;PRIVATE_USES" ${ARGN})
  add_library(kernelgen_${name} STATIC ${ARG_SOURCES})
  target_include_directories(kernelgen_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(kernelgen_${name} PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE_USES})
  if(ARG_OWN_FLAGS)
    kernelgen_precompile(kernelgen_${name} library)
  else()
    kernelgen_reuse_precompiled(kernelgen_${name})
  endif()
endfunction()
