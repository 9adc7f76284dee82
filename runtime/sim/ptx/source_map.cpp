#include "runtime/sim/ptx/source_map.h"

#include "support/format.h"

namespace kernelgen::sim {

int SourceMap::add_location(Position position, std::optional<Position> inlined_at) {
  int caller = kUnknown;
  if (inlined_at) {
    const auto known = latest_.find(*inlined_at);
    caller = known != latest_.end() ? known->second : add_location(*inlined_at, std::nullopt);
  }
  locations_.push_back({position, caller});
  return latest_[position] = static_cast<int>(locations_.size()) - 1;
}

std::string SourceMap::describe(int location) const {
  std::vector<std::string> chain;
  for (; location != kUnknown; location = locations_[location].caller) {
    const Position& position = locations_[location].position;
    const auto file = files_.find(position.file);
    chain.push_back(formatted("{}:{}", file != files_.end() ? file->second : "?", position.line));
  }
  return joined(chain, ", inlined at ");
}

}  // namespace kernelgen::sim
