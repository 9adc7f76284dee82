# Fails if BINARY needs more than the C and C++ runtimes, or exports a symbol of a library that it embeds.

execute_process(COMMAND ${READELF} --wide --dynamic --dyn-syms ${BINARY}
  OUTPUT_VARIABLE dump COMMAND_ERROR_IS_FATAL ANY)

string(REGEX MATCHALL "Shared library: .[^]\n]*." needed "${dump}")
if(NOT needed MATCHES "libc\\.so")
  message(FATAL_ERROR "cannot read what ${BINARY} needs from:\n${dump}")
endif()
list(FILTER needed EXCLUDE REGEX "\\[(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+))\\.so")
if(needed)
  message(FATAL_ERROR "${BINARY} needs more than the C and C++ runtimes: ${needed}")
endif()

# zstd refers weakly to tracing hooks that nobody need define.
string(REPLACE "UND ZSTD_trace_" "" dump "${dump}")
string(REGEX MATCHALL " (_Z[A-Z]*(4llvm|3fmt)|LLVM|llvm_|ZSTD_)[^\n]*" leaked "${dump}")
if(leaked)
  message(FATAL_ERROR "${BINARY} has dynamic symbols that could clash with a host process's: ${leaked}")
endif()
