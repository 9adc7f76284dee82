#pragma once

#include <compare>
#include <cstdint>
#include <string>

namespace kernelgen {

// Which kernels serve a call, where several could.
enum class Route : std::uint8_t { kPlanned, kDecode, kExtend, kPrefill, kMixed, kFused, kSpread };

// What tuning may decide in a planner's place. Each affects speed alone, and 0 leaves it to the planner.
struct PlanChoices {
  Route route = Route::kPlanned;
  int quarter_waves = 0;  // the most blocks of a launch that shares out key tiles
  int slices_per_sm = 0;  // of the indexer's selection
  int scan_warps = 0;     // of KDA's spread plan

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

}  // namespace kernelgen
