kernelgen_library(sim OWN_FLAGS
  SOURCES
    driver/address_space.cpp
    driver/devices.cpp
    driver/entry_points.cpp
    driver/modules.cpp
    driver/streams.cpp
    driver/tensor_maps.cpp
    driver/virtual_memory.cpp
    driver/work.cpp
    interruption.cpp
    isa/async_copy.cpp
    isa/atomic.cpp
    isa/bits.cpp
    isa/bulk_copy.cpp
    isa/cluster.cpp
    isa/collective.cpp
    isa/comparison.cpp
    isa/control.cpp
    isa/conversion.cpp
    isa/decoder.cpp
    isa/decoder_operands.cpp
    isa/floating.cpp
    isa/half.cpp
    isa/integer.cpp
    isa/load_store.cpp
    isa/matrix.cpp
    isa/matrix_descriptor.cpp
    isa/mbarrier.cpp
    isa/memory_operands.cpp
    isa/move.cpp
    isa/tensor_core.cpp
    isa/warpgroup.cpp
    machine/access.cpp
    machine/async_copies.cpp
    machine/async_reads.cpp
    machine/barriers.cpp
    machine/block.cpp
    machine/bulk_copy.cpp
    machine/clock.cpp
    machine/global_memory.cpp
    machine/global_races.cpp
    machine/handovers.cpp
    machine/mbarrier.cpp
    machine/mbarriers.cpp
    machine/ordering.cpp
    machine/register_file.cpp
    machine/schedule.cpp
    machine/shared_races.cpp
    machine/shared_races_async.cpp
    machine/traffic.cpp
    machine/warp.cpp
    machine/warp_rendezvous.cpp
    machine/warpgroups.cpp
    machine/wgmma_queue.cpp
    program/control_flow.cpp
    program/program.cpp
    program/register_allocation.cpp
    program/special_registers.cpp
    program/symbols.cpp
    program/wgmma_registers.cpp
    ptx/declarations.cpp
    ptx/float_format.cpp
    ptx/lexer.cpp
    ptx/parser.cpp
    ptx/source_map.cpp
    ptx/type.cpp
  USES kernelgen_support kernelgen_cuda_headers)

# Unoptimised, the simulator is too slow to use. Without contraction, every host rounds alike.
target_compile_options(kernelgen_sim PRIVATE -O2 -ftree-vectorize -ffp-contract=off -fno-math-errno -fno-trapping-math
  -fno-strict-aliasing)
if(KERNELGEN_SANITIZE)
  # Instrumented loops do not vectorise anyway, and take far longer to compile at -O2.
  target_compile_options(kernelgen_sim PRIVATE -O1 -fno-tree-vectorize)
endif()
