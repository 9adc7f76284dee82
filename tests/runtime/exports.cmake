# Fails unless LIBRARY exports exactly the functions that the C headers in the folder HEADERS declare.

file(GLOB paths ${HEADERS}/*.h)
foreach(path ${paths})
  file(READ ${path} text)
  string(APPEND header "${text}")
endforeach()
string(REGEX MATCHALL "kernelgen_[a-z_]+\\(" declared "${header}")
list(TRANSFORM declared REPLACE "\\(" "")
list(SORT declared)

execute_process(COMMAND ${NM} --dynamic --defined-only --format=just-symbols ${LIBRARY}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${symbols}")
list(SORT exported)

if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "the headers declare\n  ${declared}\nbut the library exports\n  ${exported}")
endif()
