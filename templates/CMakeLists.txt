file(GLOB_RECURSE templates CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cuh)
list(JOIN templates "," template_list)

add_custom_command(
  OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp -DTEMPLATES=${template_list}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS embed.cmake ${templates}
  VERBATIM)

kernelgen_library(templates SOURCES ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)

# The host includes the few templates that describe layouts, and they include each other as NVRTC sees them.
target_include_directories(kernelgen_templates PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
