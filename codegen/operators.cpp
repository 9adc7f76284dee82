// Hands each request to the overload for the spec's operator.

#include "codegen/attention/kernels.h"
#include "codegen/attention/plan.h"
#include "codegen/dsa/cache_ops.h"
#include "codegen/dsa/index.h"
#include "codegen/kda/kernels.h"
#include "codegen/kda/plan.h"
#include "codegen/kernel_set.h"
#include "codegen/kv/kv_ops.h"
#include "codegen/merge/merge.h"
#include "codegen/mla/append.h"
#include "codegen/mla/mla.h"
#include "codegen/planner.h"
#include "specs/shape_check.h"

namespace kernelgen {
namespace {

// For the operators with nothing to tune.
SizeBucket bucket_for(const auto& /*spec*/, const CallView& /*call*/) { return {}; }

}  // namespace

std::vector<GeneratedKernel> kernel_set(const Spec& spec, const Target& target) {
  return std::visit([&](const auto& op) { return kernels_for(op, target); }, spec.op);
}

LaunchBlock plan_launch(const Spec& spec, const Machine& machine, const CallShape& shape) {
  const CallView call(spec.signature, shape);
  check_shape(call);
  return plan_checked(spec, machine, call);
}

LaunchBlock plan_checked(const Spec& spec, const Machine& machine, const CallView& call) {
  return std::visit([&](const auto& op) { return plan_for(op, machine, call); }, spec.op);
}

SizeBucket size_bucket(const Spec& spec, const CallView& call) {
  return std::visit([&](const auto& op) { return bucket_for(op, call); }, spec.op);
}

std::uint64_t workspace_bound(const Spec& spec, const Machine& machine, const CallLimits& limits) {
  return std::visit([&](const auto& op) { return workspace_bound_for(op, machine, limits); }, spec.op);
}

}  // namespace kernelgen
