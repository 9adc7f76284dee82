kernelgen_library(support OWN_FLAGS
  SOURCES environment.cpp files.cpp fork.cpp format.cpp hash.cpp permissions.cpp shared_library.cpp target.cpp
  USES Threads::Threads kernelgen_fmt_headers
  PRIVATE_USES kernelgen_llvm ${CMAKE_DL_LIBS})
target_compile_definitions(kernelgen_support PRIVATE FMT_HEADER_ONLY=1)
