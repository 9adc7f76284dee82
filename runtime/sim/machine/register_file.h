#pragma once

#include <vector>

#include "runtime/sim/program/instruction.h"

namespace kernelgen::sim {

// A warp's registers, each a row of all lanes. Bits above a register's type are unspecified; a predicate is bit 0.
class RegisterFile {
 public:
  explicit RegisterFile(U32 rows) : rows_(rows) {}

  // `Word` is U64 for a wide operand, else U32.
  template <class Word = U32>
  Lanes<Word>& row(Operand operand) {
    return *reinterpret_cast<Lanes<Word>*>(&rows_[operand.row]);
  }

  template <class Word>
  void write(Operand operand, const Lanes<Word>& values, Mask lanes) {
    if (lanes == kAllLanes) {
      row<Word>(operand) = values;
    } else {
      blend(row<Word>(operand), values, lanes);
    }
  }

  Lanes<U64> read_any(Operand operand) {
    if (operand.wide) return row<U64>(operand);
    Lanes<U64> values;
    const Lanes<U32>& narrow = row(operand);
    for (int lane = 0; lane < kWarpSize; ++lane) values[lane] = narrow[lane];
    return values;
  }

  U64 read_lane(Operand operand, int lane) { return operand.wide ? row<U64>(operand)[lane] : row(operand)[lane]; }

  void write_any(Operand operand, const Lanes<U64>& values, Mask lanes) {
    if (operand.wide) return write(operand, values, lanes);
    Lanes<U32> narrow;
    for (int lane = 0; lane < kWarpSize; ++lane) narrow[lane] = static_cast<U32>(values[lane]);
    write(operand, narrow, lanes);
  }

  void fill(Operand operand, U64 value, Mask lanes = kAllLanes);

  // The lanes in which a predicate holds.
  Mask truth(Operand predicate) {
    const Lanes<U32>& values = row(predicate);
    Mask mask = 0;
    for (int lane = 0; lane < kWarpSize; ++lane) mask |= (0 - (values[lane] & 1)) & kLaneBits[lane];
    return predicate.negated ? ~mask : mask;
  }

  std::span<const std::byte> bytes() const { return std::as_bytes(std::span(rows_)); }

 private:
  struct alignas(64) Row {
    Lanes<U32> words;
  };

  static void blend(Lanes<U32>& destination, const Lanes<U32>& values, Mask lanes);
  static void blend(Lanes<U64>& destination, const Lanes<U64>& values, Mask lanes);

  std::vector<Row> rows_;
};

}  // namespace kernelgen::sim
