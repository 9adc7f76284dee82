#pragma once

#include <vector>

#include "specs/spec.h"
#include "tools/reference/compare.h"
#include "tools/reference/inputs.h"
#include "tools/reference/operators.h"

namespace kernelgen::harness {

// All that the tools and the tests know of an operator beyond its spec. operators.h tells what each part promises.
template <class Op>
struct OperatorReference {
  void (*add_inputs)(const Op& spec, RandomInputs& inputs);
  std::vector<ExpectedTensor> (*expected)(const Op& spec, const TensorSet& inputs);  // with the tolerances
  UsefulWork (*useful_work)(const Op& spec, const Workload& workload);
  DefaultShapes default_shapes;
};

// Each is defined in the file of this folder that has the stem of the spec's header.
OperatorReference<AttentionSpec> reference_for(const AttentionSpec& spec);
OperatorReference<DsaAppendSpec> reference_for(const DsaAppendSpec& spec);
OperatorReference<DsaGatherSpec> reference_for(const DsaGatherSpec& spec);
OperatorReference<DsaIndexSpec> reference_for(const DsaIndexSpec& spec);
OperatorReference<DsaSlotsSpec> reference_for(const DsaSlotsSpec& spec);
OperatorReference<KdaSpec> reference_for(const KdaSpec& spec);
OperatorReference<KvAppendSpec> reference_for(const KvAppendSpec& spec);
OperatorReference<KvCopyPagesSpec> reference_for(const KvCopyPagesSpec& spec);
OperatorReference<KvGatherSpec> reference_for(const KvGatherSpec& spec);
OperatorReference<KvPackSpec> reference_for(const KvPackSpec& spec);
OperatorReference<MergeSpec> reference_for(const MergeSpec& spec);
OperatorReference<MlaSpec> reference_for(const MlaSpec& spec);
OperatorReference<MlaAppendSpec> reference_for(const MlaAppendSpec& spec);

// For operators that take a list of tokens and no sequences.
inline DefaultShapes token_shapes() {
  return {.run = "q=100+pad=3", .simulated_bench = {"q=256"}, .timed_bench = {"q=32", "q=8192"}};
}

}  // namespace kernelgen::harness
