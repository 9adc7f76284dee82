kernelgen_library(codegen
  SOURCES
    attention/argument.cpp attention/batch.cpp attention/invariant_plan.cpp attention/kernels.cpp attention/plan.cpp
    attention/tiling.cpp
    dsa/index.cpp mla/kernels.cpp mla/mla.cpp
    expression/emit.cpp expression/ir.cpp expression/simplify.cpp expression/tile_test.cpp
    hopper/layout.cpp hopper/prefill.cpp
    kda/kernels.cpp kda/plan.cpp kda/tiling.cpp
    dsa/cache_ops.cpp mla/append.cpp
    kernel_stub.cpp kv/kv_ops.cpp launch_block.cpp merge/merge.cpp operators.cpp roofline.cpp tensor_map.cpp
    plan_choices.cpp tuning.cpp tuning_knobs.cpp
  USES kernelgen_specs
  PRIVATE_USES kernelgen_llvm kernelgen_templates)
