set(environment PYTHONPATH=${PROJECT_SOURCE_DIR}/tools PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/pycache
  PYTHONDONTWRITEBYTECODE= XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/test-cache KERNELGEN=$<TARGET_FILE:kernelgen_cli>)

function(estimator_test name file label)
  add_test(NAME Estimate.${name} COMMAND ${KERNELGEN_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/${file} ${ARGN})
  set_tests_properties(Estimate.${name} PROPERTIES LABELS ${label} COST 1000 ENVIRONMENT "${environment}")
endfunction()

estimator_test(Parts parts_test.py kernels)
estimator_test(Kernels kernels_test.py kernels)
estimator_test(Indexer dsa_test.py kernels)
if(KERNELGEN_PYTHON_PACKAGE)
  estimator_test(Peers peers_test.py peers)
endif()
