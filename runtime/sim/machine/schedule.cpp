#include "runtime/sim/machine/schedule.h"

#include <charconv>
#include <utility>

#include "runtime/sim/fault.h"
#include "support/environment.h"

namespace kernelgen::sim {

Schedule::Schedule(U64 blocks) : blocks_(blocks) {
  const std::optional<std::string> text = environment_value("KERNELGEN_SIM_SEED");
  if (!text) return;
  U64 seed = 0;
  const char* const end = text->data() + text->size();
  if (std::from_chars(text->data(), end, seed) != std::from_chars_result{end, std::errc()}) {
    fault(CUDA_ERROR_INVALID_VALUE, "KERNELGEN_SIM_SEED is \"{}\", but must be a whole number from 0 to 2^64 - 1",
          *text);
  }
  random_.emplace(seed);
}

// Fisher and Yates's shuffle, a step at a time, since a grid may be too large to list.
std::optional<U64> Schedule::next_block() {
  if (started_ == blocks_) return std::nullopt;
  const U64 place = started_++;
  if (!random_) return place;
  const auto block_at = [&](U64 index) -> U64& { return displaced_.try_emplace(index, index).first->second; };
  const U64 block = std::exchange(block_at(place + (*random_)() % (blocks_ - place)), U64{block_at(place)});
  displaced_.erase(place);
  return block;
}

void Schedule::shuffle_warps(std::span<int> warps) {
  if (!random_) return;
  for (std::size_t left = warps.size(); left > 1; --left) std::swap(warps[left - 1], warps[(*random_)() % left]);
}

}  // namespace kernelgen::sim
