set(environment
  PYTHONPATH=${PROJECT_BINARY_DIR}/python XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/test-cache OMP_NUM_THREADS=1
  TORCHINDUCTOR_CACHE_DIR=${PROJECT_BINARY_DIR}/test-cache/inductor TORCHINDUCTOR_FORCE_DISABLE_CACHES=1
  PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/pycache PYTHONDONTWRITEBYTECODE=
  KERNELGEN_STUB_DRIVER=$<TARGET_FILE:stub_libcuda>)

# A test for each file: importing PyTorch takes longer than most cases do.
file(GLOB files CONFIGURE_DEPENDS *_test.py)
foreach(file IN LISTS files)
  cmake_path(GET file STEM name)
  string(REGEX REPLACE "_test$" "" name ${name})
  add_test(NAME Python.${name} COMMAND ${KERNELGEN_PYTHON} -m pytest --quiet ${file})
  set_tests_properties(Python.${name} PROPERTIES COST 1500 LABELS python SKIP_RETURN_CODE 77 ENVIRONMENT "${environment}")
endforeach()
