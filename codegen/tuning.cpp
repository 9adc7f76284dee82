#include "codegen/tuning.h"

#include <algorithm>
#include <utility>

#include "codegen/attention/kernels.h"
#include "codegen/planner.h"
#include "specs/shape_check.h"
#include "support/error.h"

namespace kernelgen {
namespace {

void write_choices(ByteWriter& writer, const Choices& choices) {
  writer.put(static_cast<std::uint32_t>(choices.size()));
  for (const auto& [knob, candidate] : choices) {
    writer.put_string(knob);
    writer.put_string(candidate);
  }
}

Choices read_choices(ByteReader& reader) {
  Choices choices;
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left) {
    const std::string knob(reader.get_string());
    choices[knob] = reader.get_string();
  }
  return choices;
}

TunedSettings with_choices(TunedSettings settings, const Choices& choices, const std::vector<Knob>& knobs) {
  for (const auto& [knob_name, name] : choices) {
    const auto knob = std::ranges::find(knobs, knob_name, &Knob::name);
    if (knob == knobs.end()) refuse("this release cannot tune \"{}\" there", knob_name);
    const auto candidate = std::ranges::find(knob->candidates, name, &Candidate::name);
    if (candidate == knob->candidates.end()) refuse("this release has no candidate {}={}", knob_name, name);
    candidate->apply(settings);
  }
  return settings;
}

}  // namespace

std::string text_of(const Choices& choices) {
  std::vector<std::string> words;
  for (const auto& [knob, candidate] : choices) words.push_back(formatted("{}={}", knob, candidate));
  return joined(words, " ");
}

void Tuning::write(ByteWriter& writer) const {
  write_choices(writer, every_size);
  writer.put(static_cast<std::uint32_t>(buckets.size()));
  for (const auto& [sizes, bucket] : buckets) {
    writer.put(sizes);
    write_choices(writer, bucket.choices);
    writer.put(static_cast<std::uint32_t>(bucket.kernels.size()));
    for (const std::string& kernel : bucket.kernels) writer.put_string(kernel);
  }
}

Tuning Tuning::read(ByteReader& reader) {
  Tuning tuning{read_choices(reader)};
  for (auto left = reader.get<std::uint32_t>(); left > 0; --left) {
    Bucket& bucket = tuning.buckets[reader.get<SizeBucket>()];
    bucket.choices = read_choices(reader);
    for (auto names = reader.get<std::uint32_t>(); names > 0; --names) bucket.kernels.emplace(reader.get_string());
  }
  return tuning;
}

TunedSpec::TunedSpec(Spec spec, const Target& target, Tuning tuning)
    : spec_(std::move(spec)), target_(target), tuning_(std::move(tuning)) {
  if (const auto* attention = std::get_if<AttentionSpec>(&spec_.op)) {
    settings_.tilings = std::make_shared<const AttentionTilings>(choose_tilings(*attention, target));
  }
  if (tuning_.empty()) return;
  std::vector<Knob> knobs = knobs_of(spec_, target);
  settings_ = with_choices(settings_, tuning_.every_size, knobs);
  // A kernel for each bucket would open the set.
  std::erase_if(knobs, [](const Knob& knob) { return knob.replaces_kernel(); });
  for (const auto& [sizes, bucket] : tuning_.buckets) {
    plans_[sizes] = with_choices(settings_, bucket.choices, knobs).plan;
  }
}

std::vector<GeneratedKernel> TunedSpec::kernels() const {
  if (!settings_.tilings) return kernel_set(spec_, target_);
  return kernels_with(std::get<AttentionSpec>(spec_.op), *settings_.tilings);
}

LaunchBlock TunedSpec::plan(int sm_count, const CallShape& shape) const {
  const CallView call(spec_.signature, shape);
  check_shape(call);
  return plan_checked(spec_, machine_for(sm_count, call), call);
}

Machine TunedSpec::machine_for(int sm_count, const CallView& call) const {
  const auto tuned = plans_.empty() ? plans_.end() : plans_.find(size_bucket(spec_, call));
  return machine_with(sm_count, tuned != plans_.end() ? tuned->second : settings_.plan);
}

std::uint64_t TunedSpec::workspace_bound(int sm_count, const CallLimits& limits) const {
  const auto bound_with = [&](const PlanChoices& choices) {
    return kernelgen::workspace_bound(spec_, machine_with(sm_count, choices), limits);
  };
  std::uint64_t bytes = bound_with(settings_.plan);
  for (const auto& [sizes, choices] : plans_) bytes = std::max(bytes, bound_with(choices));
  return bytes;
}

Machine TunedSpec::machine_with(int sm_count, const PlanChoices& choices) const {
  return {target_, sm_count, settings_.tilings.get(), choices};
}

}  // namespace kernelgen
