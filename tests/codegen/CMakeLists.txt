kernelgen_test(codegen
  SOURCES attention_test.cpp dsa_test.cpp expression_test.cpp kda_test.cpp launch_block_test.cpp tuning_test.cpp
  USES kernelgen_codegen kernelgen_compiler kernelgen_harness kernelgen_sim_rig kernelgen_templates)
