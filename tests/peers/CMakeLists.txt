# Other projects' kernels, which work on real cards, run in the simulator. tools/test installs their packages.
if(NOT KERNELGEN_PYTHON_PACKAGE)
  return()
endif()

add_library(peer_simulator MODULE simulator.cpp)
target_link_libraries(peer_simulator PRIVATE kernelgen_sim_rig)
kernelgen_reuse_precompiled(peer_simulator)
add_library(cute_runtime MODULE cute_runtime.cpp)

set(environment
  KERNELGEN_PEERS=${PROJECT_SOURCE_DIR}/.deps/peers KERNELGEN_PEER_SIMULATOR=$<TARGET_FILE:peer_simulator>
  CUTE_DSL_LIBS=$<TARGET_FILE:cute_runtime> OMP_NUM_THREADS=1
  PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/pycache PYTHONDONTWRITEBYTECODE=)
foreach(name fla flash_attention)
  add_test(NAME Peers.${name} COMMAND ${KERNELGEN_PYTHON} -m pytest --quiet --disable-warnings
    ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
  set_tests_properties(Peers.${name} PROPERTIES COST 1500 LABELS peers ENVIRONMENT "${environment}")
endforeach()
