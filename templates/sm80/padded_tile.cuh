// Row-major tiles of 16-bit values in shared memory. A pitch of an odd number of vectors avoids bank conflicts, and
// unlike a swizzled tile this one can be read from any row.
#pragma once

#include "sm80/mma.cuh"

namespace kg {

// The registers of a 16 x 16 fragment of 16-bit values, as an operand of mma.
using Fragment = u32[4];

// Moves an 8 x 8 matrix, held two values to a lane, into its transpose.
inline u32 transposed_in_warp(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Each function takes the 16 x 16 fragment at `column`.
template <int kPitch>
struct PaddedTile {
  static_assert(kPitch % (2 * kVecBytes) == kVecBytes);

  u32 address;

  u32 at(int row, int column) const { return address + row * kPitch + 2 * column; }
  PaddedTile from_row(int row) const { return {at(row, 0)}; }

  void load_left(Fragment& fragment, int column) const { ldmatrix(fragment, rows_first(column)); }
  void load_right(Fragment& fragment, int column) const { ldmatrix_transposed(fragment, rows_first(column)); }
  void load_right_transposed(Fragment& fragment, int column) const { ldmatrix(fragment, columns_first(column)); }

 private:
  // The order in which ldmatrix takes the fragment's four 8 x 8 matrices.
  u32 rows_first(int column) const { return at(lane_index() % 16, column + lane_index() / 16 * 8); }
  u32 columns_first(int column) const {
    const int lane = lane_index();
    return at(lane % 8 + lane / 16 * 8, column + lane / 8 % 2 * 8);
  }
};

template <class Element>
Accumulator<16, 16> to_accumulator(const Fragment& fragment) {
  Accumulator<16, 16> matrix;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    matrix.at(index % 2, index / 2 * 2) = Element::first(fragment[index]);
    matrix.at(index % 2, index / 2 * 2 + 1) = Element::second(fragment[index]);
  }
  return matrix;
}

}  // namespace kg
