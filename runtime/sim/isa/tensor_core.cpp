#include "runtime/sim/isa/tensor_core.h"

#include <algorithm>
#include <cmath>

#include "runtime/sim/program/instruction.h"
#include "runtime/sim/ptx/float_format.h"

namespace kernelgen::sim {
namespace {

using Precision = TensorCore::Precision;

// A row of the tile.
using Floats = float __attribute__((vector_size(32), aligned(4)));
using Ints = S32 __attribute__((vector_size(32), aligned(4)));
using Words = U32 __attribute__((vector_size(32), aligned(4)));
using Shorts = S16 __attribute__((vector_size(32), aligned(2)));

constexpr int kMantissaBits = 23;
constexpr int kFloatBias = 127;
// A sum of two coded exponents is below this if a factor is zero.
constexpr int kLeastProduct = 3 * Factors::kBias / 2;
// Biased exponents between which no product, scale or sum leaves the normal floats.
constexpr int kLeastOrdinary = 27;
constexpr int kMostOrdinary = 247;
// As many as the host's registers hold.
constexpr int kRowsAtOnce = 4;

struct Group {
  Precision precision;
  std::span<const Factors> a;
  const Factors* b;

  // Calls visit(product, sum of its coded exponents) for one element of the tile.
  template <class Visitor>
  void for_each_product(int row, int column, Visitor visit) const {
    for (std::size_t part = 0; part < a.size(); ++part) {
      for (int step = 0; step < 2 * kLanesPerRow; ++step) {
        const int left = row * kLanesPerRow + step / 2;
        const int right = step / 2 * kTileRows + column;
        visit(double{a[part].values[step % 2][left]} * b[part].values[step % 2][right],
              a[part].exponents[2 * left + step % 2] + b[part].exponents[2 * right + step % 2]);
      }
    }
  }
};

// One element, whatever its operands.
[[gnu::noinline]] float add_any(const Group& group, int row, int column, float start) {
  const auto [aligned_bits, result_bits, least_exponent] = group.precision;
  double plain = start;
  int exponent = least_exponent;
  group.for_each_product(row, column, [&](double product, int coded) {
    plain += product;
    exponent = std::max(exponent, coded - 2 * Factors::kBias);
  });
  if (!std::isfinite(plain)) return canonical(static_cast<float>(plain));
  if (start != 0) exponent = std::max({exponent, std::ilogb(start), 1 - kFloatBias});

  const double scale = std::ldexp(1.0, aligned_bits - exponent);
  auto sum = static_cast<S64>(start * scale);
  group.for_each_product(row, column, [&](double product, int) { sum += static_cast<S64>(product * scale); });
  const double exact = static_cast<double>(sum) / scale;
  if (std::fabs(exact) >= 0x1p128) return std::copysign(std::numeric_limits<float>::infinity(), sum < 0 ? -1.0F : 1.0F);
  const auto bits = static_cast<U32>(kSingle.encode(exact, Rounding::kTowardZero));
  const auto result = std::bit_cast<float>(bits & ~static_cast<U32>(low_bits(kMantissaBits - result_bits)));
  // Unlike IEEE arithmetic, an H100 gives +0 for a negative sum that underflows.
  return result == 0 ? 0.0F : result;
}

// The same for whole rows, in floats and 32-bit integers, which hold all but extreme operands exactly.
class OrdinaryRows {
 public:
  OrdinaryRows(const Group& group, int first_row, const Floats* starts) : group_(group), first_row_(first_row) {
    align(starts);
    add_products();
  }

  bool any_extreme() const {
    const auto quarters = std::bit_cast<std::array<U64, 4>>(extreme_[0] | extreme_[1] | extreme_[2] | extreme_[3]);
    return ((quarters[0] | quarters[1] | quarters[2] | quarters[3]) & 0x8000'0000'8000'0000) != 0;
  }

  void write(Floats* results) const {
    const U32 kept_bits = ~static_cast<U32>(low_bits(kMantissaBits - group_.precision.result_bits));
#pragma GCC unroll 4
    for (int row = 0; row < kRowsAtOnce; ++row) {
      const Words sign = sums_[row] & 0x8000'0000;
      const Words size = reinterpret_cast<Ints>(sums_[row]) < 0 ? -sums_[row] : sums_[row];
      // With the first bit that does not fit cleared, rounding to nearest truncates.
      const Floats truncated = __builtin_convertvector(reinterpret_cast<Ints>(size & ~(size >> 24)), Floats);
      const Words unit = (2U * kFloatBias << kMantissaBits) - reinterpret_cast<Words>(scales_[row]);
      results[row] = reinterpret_cast<Floats>(reinterpret_cast<Words>(truncated) & kept_bits) *
                     reinterpret_cast<Floats>(unit | sign);
    }
  }

  bool is_extreme(int row, int column) const { return extreme_[row][column] >> 31 != 0; }

 private:
  void align(const Floats* starts) {
    Shorts greatest[kRowsAtOnce] = {};
    for (std::size_t part = 0; part < group_.a.size(); ++part) {
      const U32* left = reinterpret_cast<const U32*>(&group_.a[part].exponents) + first_lane();
#pragma GCC unroll 4
      for (int lane = 0; lane < kLanesPerRow; ++lane) {
        const Shorts right = reinterpret_cast<const Shorts*>(&group_.b[part].exponents)[lane];
#pragma GCC unroll 4
        for (int row = 0; row < kRowsAtOnce; ++row) {
          const Shorts coded = reinterpret_cast<Shorts>(Words{} + left[row * kLanesPerRow + lane]) + right;
          greatest[row] = coded > greatest[row] ? coded : greatest[row];
        }
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRowsAtOnce; ++row) {
      const Ints high = reinterpret_cast<Ints>(greatest[row]) >> 16;
      const Ints low = reinterpret_cast<Ints>(greatest[row]) & 0xffff;
      const Ints coded = high > low ? high : low;
      const Ints start = reinterpret_cast<Ints>(starts[row]) & 0x7fff'ffff;
      const Ints of_products = coded - (2 * Factors::kBias - kFloatBias);
      const Ints of_start = start >> kMantissaBits;
      const Ints exponent = of_products > of_start ? of_products : of_start;
      const Ints any_term = (kLeastProduct - coded) | -start;
      extreme_[row] = reinterpret_cast<Words>((any_term & (exponent - kLeastOrdinary)) | (kMostOrdinary - exponent));
      const Ints least = Ints{} + kLeastOrdinary;
      const Ints scale = 2 * kFloatBias + group_.precision.aligned_bits - (exponent > least ? exponent : least);
      scales_[row] = reinterpret_cast<Floats>(reinterpret_cast<Words>(scale) << kMantissaBits);
      sums_[row] = reinterpret_cast<Words>(__builtin_convertvector(starts[row] * scales_[row], Ints));
    }
  }

  void add_products() {
    for (std::size_t part = 0; part < group_.a.size(); ++part) {
#pragma GCC unroll 2
      for (std::size_t half = 0; half < 2; ++half) {
        const float* left = &group_.a[part].values[half][first_lane()];
#pragma GCC unroll 4
        for (int lane = 0; lane < kLanesPerRow; ++lane) {
          const Floats right = reinterpret_cast<const Floats*>(&group_.b[part].values[half])[lane];
#pragma GCC unroll 4
          for (int row = 0; row < kRowsAtOnce; ++row) {
            const Floats aligned = left[row * kLanesPerRow + lane] * right * scales_[row];
            sums_[row] += reinterpret_cast<Words>(__builtin_convertvector(aligned, Ints));
          }
        }
      }
      // Eight products add less than 2^30, so a sum within 2^30 cannot overflow with the next eight.
#pragma GCC unroll 4
      for (int row = 0; row < kRowsAtOnce; ++row) extreme_[row] |= sums_[row] + (1U << 30);
    }
  }

  int first_lane() const { return first_row_ * kLanesPerRow; }

  const Group& group_;
  int first_row_;
  Floats scales_[kRowsAtOnce];  // turn a term into units of the last bit that is kept
  Words sums_[kRowsAtOnce];
  Words extreme_[kRowsAtOnce];  // the top bit marks an element that needs add_any()
};

void add_group(const Group& group, Tile& sums) {
  for (int first = 0; first < kTileRows; first += kRowsAtOnce) {
    Floats* const rows = reinterpret_cast<Floats*>(&sums) + first;
    const OrdinaryRows ordinary(group, first, rows);
    const Floats starts[] = {rows[0], rows[1], rows[2], rows[3]};
    ordinary.write(rows);
    if (!ordinary.any_extreme()) continue;
#pragma GCC unroll 4
    for (int row = 0; row < kRowsAtOnce; ++row) {
      for (int column = 0; column < kTileRows; ++column) {
        if (ordinary.is_extreme(row, column))
          rows[row][column] = add_any(group, first + row, column, starts[row][column]);
      }
    }
  }
}

#ifdef __x86_64__
[[gnu::target("avx2"), gnu::flatten]] void add_group_with_avx2(const Group& group, Tile& sums) {
  add_group(group, sums);
}
#endif

Precision precision_of(int capability, int element_bits) {
  if (element_bits == 8 && capability < 100) return {13, 13, -132};
  return capability < 90 ? Precision{24, 23, -132} : Precision{25, 23, -133};
}

}  // namespace

TensorCore::TensorCore(int capability, int element_bits)
    : precision_(precision_of(capability, element_bits)), fuses_steps_(capability >= 90), avx2_(use_avx2()) {}

void TensorCore::accumulate(Tile& sums, std::span<const Factors> a, const Factors* b) const {
#ifdef __x86_64__
  if (avx2_) return add_group_with_avx2({precision_, a, b}, sums);
#endif
  add_group({precision_, a, b}, sums);
}

}  // namespace kernelgen::sim
