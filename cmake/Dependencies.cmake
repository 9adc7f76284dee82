find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
include(${CMAKE_CURRENT_LIST_DIR}/StaticLlvm.cmake)

# When the machine's CUDA toolkit is missing or does not suit, tools/setup puts NVIDIA's packages for CUDA 13 or 12
# in cuda13/ or cuda12/ here.
set(KERNELGEN_LOCAL_PACKAGES ${PROJECT_SOURCE_DIR}/.deps)

# Only the Driver API's declarations are needed to build: the driver and NVRTC are opened at run time.
find_path(KERNELGEN_CUDA_INCLUDE_DIR cudaTypedefs.h
  HINTS ${KERNELGEN_LOCAL_PACKAGES}/cuda13/nvidia/cu13 ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)
if(NOT KERNELGEN_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "cudaTypedefs.h was not found. Run tools/setup, or set CUDA_HOME to a CUDA toolkit.")
endif()
add_library(kernelgen_cuda_headers INTERFACE)
target_include_directories(kernelgen_cuda_headers SYSTEM INTERFACE ${KERNELGEN_CUDA_INCLUDE_DIR})

if(KERNELGEN_TESTS)
  find_package(benchmark REQUIRED)
  find_program(KERNELGEN_PYTHON python3 HINTS ${KERNELGEN_LOCAL_PACKAGES}/venv/bin
    DOC "Python with the packages of tools/requirements/dev.txt")
endif()
