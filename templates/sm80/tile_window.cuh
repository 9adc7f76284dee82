// Sixteen rows of a swizzled tile, which one warp reads and writes as fragments of 16 x 16 values.
#pragma once

#include "sm80/padded_tile.cuh"

namespace kg {

// Each function takes the fragment at `column`, a multiple of 16. The window may start at any row.
template <class Tile>
struct TileWindow {
  Tile tile;
  int first_row;
  int first_column = 0;

  // For a column whose low bits are in `vec`, which varies by lane.
  u32 at(int row, int vec, int column = 0) const {
    return tile.cursor(first_row + row, vec).step(0, static_cast<u32>(first_column + column) / kVecColumns);
  }

  void load_left(Fragment& fragment, int column) const { ldmatrix(fragment, rows_first(column)); }
  void load_left_transposed(Fragment& fragment, int column) const {
    ldmatrix_transposed(fragment, columns_first(column));
  }
  void load_right(Fragment& fragment, int column) const { ldmatrix_transposed(fragment, rows_first(column)); }
  void load_right_transposed(Fragment& fragment, int column) const { ldmatrix(fragment, columns_first(column)); }

#if __CUDA_ARCH__ >= 900
#define KG_STMATRIX(qualifiers, row)                                                                  \
  asm volatile("stmatrix.sync.aligned.m8n8.x4." qualifiers ".b16 [%0], {%1, %2, %3, %4};" ::"r"(row), \
               "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])                 \
               : "memory")

  void store_left(const Fragment& fragment, int column) const { KG_STMATRIX("shared", rows_first(column)); }
  void store_left_transposed(const Fragment& fragment, int column) const {
    KG_STMATRIX("trans.shared", columns_first(column));
  }
#else
  void store_left(const Fragment& fragment, int column) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const u32 row = at(lane() / kQuadSize, 0, column + index / 2 * kVecColumns) + index % 2 * 8 * kPanelBytes;
      store_shared(row + lane() % kQuadSize * 4, fragment[index]);
    }
  }
  void store_left_transposed(const Fragment& fragment, int column) const {
    store_left({transposed_in_warp(fragment[0]), transposed_in_warp(fragment[2]), transposed_in_warp(fragment[1]),
                transposed_in_warp(fragment[3])},
               column);
  }
#endif

 private:
  // Unlike lane_index(), this lets the compiler keep a lane's address across a loop over columns.
  static u32 lane() { return threadIdx.x % kWarpSize; }

  // Windows that start eight rows apart differ by a constant, which goes into the instruction.
  u32 near(u32 row, u32 vec, int column) const {
    return TileWindow{tile, first_row % 8, first_column}.at(row, vec, column) + first_row / 8 * kSwizzleBytes;
  }

  // The order in which ldmatrix takes the fragment's four 8 x 8 matrices.
  u32 rows_first(int column) const { return near(lane() % 16, lane() / 16, column); }
  u32 columns_first(int column) const { return near(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2, column); }
};

}  // namespace kg
