#include "runtime/sim/machine/register_file.h"

namespace kernelgen::sim {

void RegisterFile::fill(Operand operand, U64 value, Mask lanes) {
  Lanes<U64> values;
  values.fill(value);
  write_any(operand, values, lanes);
}

void RegisterFile::blend(Lanes<U32>& destination, const Lanes<U32>& values, Mask lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const U32 chosen = (lanes & kLaneBits[lane]) != 0 ? ~U32{0} : 0;
    destination[lane] = (values[lane] & chosen) | (destination[lane] & ~chosen);
  }
}

void RegisterFile::blend(Lanes<U64>& destination, const Lanes<U64>& values, Mask lanes) {
  for (const int lane : Members(lanes)) destination[lane] = values[lane];
}

}  // namespace kernelgen::sim
