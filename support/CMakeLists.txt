kernelgen_library(support OWN_FLAGS
  SOURCES environment.cpp files.cpp format.cpp hash.cpp shared_library.cpp target.cpp
  USES Threads::Threads
  PRIVATE_USES fmt::fmt-header-only kernelgen_llvm ${CMAKE_DL_LIBS})
