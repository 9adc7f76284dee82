#include "runtime/engine.h"

#include <algorithm>
#include <utility>

#include "runtime/loaded_operator.h"
#include "runtime/sim/simulator.h"
#include "support/environment.h"
#include "support/error.h"

namespace kernelgen {
namespace {

constexpr int kMostSms = 4096;

EngineOptions with_environment(EngineOptions options) {
  if (environment_flag("KERNELGEN_NO_COMPILE")) options.cache.may_compile = false;
  if (environment_flag("KERNELGEN_CHECK")) options.check_metadata = true;
  return options;
}

const Target& portable_form_of(const Target& target) {
  return *std::ranges::find_if(
      all_targets(), [&](const Target& other) { return other.capability == target.capability && !other.specific; });
}

Device simulated_device(const EngineOptions& options) {
  if (options.sm_count < 0 || options.sm_count > kMostSms) {
    refuse("sm_count is {}, but must be from 1 to {}, or 0 for the target's usual card", options.sm_count, kMostSms);
  }
  const Target& target = options.target != nullptr ? *options.target : default_target();
  return {&sim::driver(),
          sim::device_ordinal(target, options.sm_count != 0 ? options.sm_count : target.usual_sm_count)};
}

}  // namespace

Engine::Engine(EngineOptions options)
    : options_(with_environment(std::move(options))), kernels_(options_.cache), simulator_(simulated_device(options_)) {
  if (options_.portable && options_.target != nullptr && options_.target->specific) {
    refuse("arch is {}, but KERNELGEN_FLAG_PORTABLE asks for {}", options_.target->name,
           portable_form_of(*options_.target).name);
  }
}

std::shared_ptr<LoadedOperator> Engine::load(Spec spec) {
  const std::lock_guard lock(mutex_);
  std::erase_if(operators_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<LoadedOperator>& known = operators_[spec.canonical];
  std::shared_ptr<LoadedOperator> op = known.lock();
  if (!op) known = op = std::make_shared<LoadedOperator>(shared_from_this(), std::move(spec));
  return op;
}

Device Engine::device_for(kernelgen_device device) const {
  if (device.type == KERNELGEN_DEVICE_CUDA) {
    return {options_.gpu_driver != nullptr ? options_.gpu_driver : &cuda_driver(), device.index};
  }
  if (device.type == KERNELGEN_DEVICE_HOST) return simulator_;
  refuse("the device type is {}, but must be 1 (host memory, for the simulator) or 2 (CUDA)", device.type);
}

const Target& Engine::target_for(const DeviceProperties& gpu) const {
  if (options_.target == nullptr) {
    const Target& best = target_for_device(gpu.capability);
    return options_.portable ? portable_form_of(best) : best;
  }
  if (!options_.target->runs_on(gpu.capability)) {
    refuse("kernels for {} cannot run on {}, whose compute capability is {}.{}", options_.target->name, gpu.name,
           gpu.capability / 10, gpu.capability % 10);
  }
  return *options_.target;
}

}  // namespace kernelgen
