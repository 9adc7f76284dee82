#pragma once

#include <span>

#include "runtime/sim/lanes.h"

// How tensor cores round, after MMA-Sim (arXiv 2511.10909). A group of exact products and the accumulator are aligned
// to the greatest exponent among them, truncated and added. The sum is truncated too, so it never rounds up.
namespace kernelgen::sim {

inline constexpr int kTileRows = 8;
inline constexpr int kLanesPerRow = 4;

// An 8 x 8 tile of the accumulator, by rows.
struct alignas(64) Tile : std::array<float, std::size_t{kTileRows} * kTileRows> {};

// Eight steps along k of one operand. A holds row r in lanes 4r to 4r + 3; B holds column n in lanes n, n + 8 and so
// on.
struct alignas(64) Factors {
  // Exponents are coded so that the sum of two also tells whether a factor is zero, or is not finite.
  static constexpr S16 kBias = 1024;       // a zero's code is 0
  static constexpr S16 kNotFinite = 8192;  // is added

  std::array<Lanes<float>, 2> values;
  // Two for each lane. A subnormal has the least normal exponent of its format.
  std::array<U16, std::size_t{2} * kWarpSize> exponents;
};

class TensorCore {
 public:
  // `element_bits` is 32 for tf32.
  TensorCore(int capability, int element_bits);

  // Whether the 32 bytes along k of an instruction are one group, and not two of 16.
  bool fuses_steps() const { return fuses_steps_; }
  // Adds one group of products to the tile.
  void accumulate(Tile& sums, std::span<const Factors> a, const Factors* b) const;

  struct Precision {
    U8 aligned_bits;  // of fraction, in each term
    U8 result_bits;
    S16 least_exponent;  // that terms are aligned to
  };

 private:
  Precision precision_;
  bool fuses_steps_;
  bool avx2_;
};

}  // namespace kernelgen::sim
