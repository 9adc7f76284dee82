kernelgen_test(support SOURCES support_test.cpp USES kernelgen_support)

# The sanitizers bring shared libraries of their own.
if(NOT KERNELGEN_SANITIZE)
  foreach(product kernelgen kernelgen_cli)
    if(TARGET ${product})
      add_test(NAME SelfContained.${product} COMMAND ${CMAKE_COMMAND} -DREADELF=${CMAKE_READELF}
        -DBINARY=$<TARGET_FILE:${product}> -P ${CMAKE_CURRENT_SOURCE_DIR}/self_contained.cmake)
    endif()
  endforeach()
endif()
