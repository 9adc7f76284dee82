# CTest runs this once it has listed a program's tests, and starts those of the highest cost first.
# Neighbouring tests need the same kernels, and two that run at once would both compile them. So they are scattered.
function(kernelgen_order_tests)
  foreach(test IN LISTS ARGN)
    string(MD5 digest "${test}")
    string(SUBSTRING ${digest} 0 2 byte)
    math(EXPR cost "1 + 0x${byte}")
    # The longest go first, so that no core is left alone with one at the end.
    if(test MATCHES "KdaVariants.*256|MixedModel|RandomOperations|Tune.WithNoGpu")
      set(cost 1000)
    endif()
    set_tests_properties("${test}" PROPERTIES COST ${cost})
  endforeach()
endfunction()
