# Precompiled headers, which take a third off a fresh build. A compiler cache does better without them, so a launcher
# turns them off. They hide a source's missing standard includes, which a build with ccache still shows.
if(CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
endif()

function(kernelgen_precompile target header)
  target_precompile_headers(${target} PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/precompiled/${header}.h)
endfunction()

# kernelgen_share_precompiled(HEADER [LIBRARY...]) compiles precompiled/HEADER.h with this folder's flags, for the
# targets that are made after it, here and below.
function(kernelgen_share_precompiled header)
  if(CMAKE_DISABLE_PRECOMPILE_HEADERS)
    return()
  endif()
  file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
  add_library(kernelgen_precompiled_${header} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/precompiled.cpp)
  target_link_libraries(kernelgen_precompiled_${header} PRIVATE ${ARGN})
  kernelgen_precompile(kernelgen_precompiled_${header} ${header})
  set(KERNELGEN_PRECOMPILED kernelgen_precompiled_${header} PARENT_SCOPE)
endfunction()

# The target must keep its folder's flags. A source with flags of its own needs SKIP_PRECOMPILE_HEADERS.
function(kernelgen_reuse_precompiled target)
  if(KERNELGEN_PRECOMPILED)
    target_precompile_headers(${target} REUSE_FROM ${KERNELGEN_PRECOMPILED})
    # Programs would otherwise get -fPIE, and refuse a header that was compiled for libraries.
    target_compile_options(${target} PRIVATE -fPIC)
  endif()
endfunction()
