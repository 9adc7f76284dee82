#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/sim/lanes.h"

namespace kernelgen::sim {

// What `.file` and `.loc` say about where instructions came from.
class SourceMap {
 public:
  static constexpr int kUnknown = -1;

  struct Position {
    U64 file;
    U64 line;
    U64 column;
    bool operator<(const Position& other) const {
      return std::array{file, line, column} < std::array{other.file, other.line, other.column};
    }
  };

  void add_file(U64 number, std::string_view path) { files_[number] = path; }
  // Returns the new location's number.
  int add_location(Position position, std::optional<Position> inlined_at);
  // "tile.cuh:12, inlined at prefill.cuh:80"
  std::string describe(int location) const;

 private:
  struct Location {
    Position position;
    int caller;
  };

  std::map<U64, std::string> files_;
  std::vector<Location> locations_;
  // `inlined_at` gives only a position. The rest of the chain is that of the latest `.loc` there.
  std::map<Position, int> latest_;
};

}  // namespace kernelgen::sim
