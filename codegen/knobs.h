#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

// What `kernelgen tune` may decide in place of the defaults.
namespace kernelgen {

// Which kernels serve a call, where several could.
enum class Route : std::uint8_t { kPlanned, kDecode, kExtend, kPrefill, kMixed, kFused, kMultiKernel };

// What tuning may decide in a planner's place. Each affects speed alone, and 0 leaves it to the planner.
struct PlanChoices {
  Route route = Route::kPlanned;
  int quarter_waves = 0;  // the most blocks of a launch that splits keys among its blocks
  int slices_per_sm = 0;  // of the indexer's selection
  int scan_warps = 0;     // tiles of 16 value channels in a block of KDA's join

  // `wave` is the blocks that the GPU holds at once.
  std::int64_t blocks_or(std::int64_t planned, std::int64_t wave) const {
    return quarter_waves == 0 ? planned : (wave * quarter_waves + 3) / 4;
  }
};

// Calls that share their tuned choices. Each size is rounded up to a power of four.
struct SizeBucket {
  std::int64_t tokens;
  std::int64_t sequences;
  std::int64_t longest_query;
  std::int64_t longest_keys;  // 0 for an operator without keys

  static SizeBucket of(std::int64_t tokens, std::int64_t sequences, std::int64_t longest_query,
                       std::int64_t longest_keys);

  std::string text() const;
  auto operator<=>(const SizeBucket&) const = default;
};

struct Candidate {
  std::string name;                         // stored on disk, so it must keep its meaning between releases
  std::function<void(PlanChoices&)> apply;  // empty for a kernel's config
};

// One decision that tuning can make.
struct Knob {
  std::string name;
  std::vector<Candidate> candidates;  // the default first
  std::string kernel;                 // that it replaces for every shape; empty for a choice of the planner
  std::string route;                  // the candidate of the knob "route" that brings it into play, if it needs one

  bool replaces_kernel() const { return !kernel.empty(); }
};

// The names of candidates, by the name of their knob. A knob that is left out has its default.
using Choices = std::map<std::string, std::string>;

// Such as "route=extend waves=2".
std::string text_of(const Choices& choices);

// Knobs of a planner. Each starts with the candidate "planned".
Knob route_knob(std::vector<std::pair<std::string, Route>> routes);
Knob waves_knob(const std::vector<int>& quarter_waves);
Knob count_knob(const char* name, int PlanChoices::* field, const std::vector<int>& counts, const char* route = "");

}  // namespace kernelgen
