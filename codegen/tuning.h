#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "codegen/kernel_set.h"
#include "codegen/launch_block.h"
#include "codegen/tuning_knobs.h"
#include "support/bytes.h"

namespace kernelgen {

// The names of candidates, by the name of their knob. A knob that is left out has its default.
using Choices = std::map<std::string, std::string>;

// Such as "route=extend waves=2".
std::string text_of(const Choices& choices);

// How one spec departs from the defaults, on one target and GPU model.
struct Tuning {
  struct Bucket {
    Choices choices;                // of the planner
    std::set<std::string> kernels;  // that they were measured with

    bool operator==(const Bucket&) const = default;
  };

  Choices every_size;
  std::map<SizeBucket, Bucket> buckets;

  bool empty() const { return every_size.empty() && buckets.empty(); }
  void write(ByteWriter& writer) const;
  static Tuning read(ByteReader& reader);

  bool operator==(const Tuning&) const = default;
};

// A spec's kernel set and planner for one target, under a tuning. Names are looked up once, here. Immutable.
class TunedSpec {
 public:
  // Refuses a knob or a candidate that the spec lacks on this target.
  TunedSpec(Spec spec, const Target& target, Tuning tuning = {});

  const Spec& spec() const { return spec_; }
  const Target& target() const { return target_; }
  const Tuning& tuning() const { return tuning_; }

  // The untuned set, with the tuned kernels in the places of their defaults.
  std::vector<GeneratedKernel> kernels() const;
  // As plan_launch.
  LaunchBlock plan(int sm_count, const CallShape& shape) const;
  // What the planner is told for a call that has passed check_shape. It points into this object.
  Machine machine_for(int sm_count, const CallView& call) const;
  // It holds for every bucket.
  std::uint64_t workspace_bound(int sm_count, const CallLimits& limits) const;

 private:
  Machine machine_with(int sm_count, const PlanChoices& choices) const;

  Spec spec_;
  const Target& target_;
  Tuning tuning_;
  TunedSettings settings_;
  std::map<SizeBucket, PlanChoices> plans_;
};

}  // namespace kernelgen
