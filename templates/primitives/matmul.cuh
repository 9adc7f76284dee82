// A warp's matrix products on the tensor cores.
#pragma once

#include "primitives/register_tile.cuh"

namespace kg {

// Each lane gives the address of one row of four 8 x 8 matrices.
inline void load_matrices(u32 (&to)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address));
}

inline void load_matrices_transposed(u32 (&to)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address));
}

inline void mma(Bf16, float (&sum)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

inline void mma(Fp16, float (&sum)[4], const u32 (&left)[4], u32 right_low, u32 right_high) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// Adds a 16 x 16 x 16 product to the block of `sum` at (row_block, column_block).
template <class Element, class Sum>
void multiply_block(Sum& sum, int row_block, int column_block, const u32 (&left)[4], const u32 (&right)[4]) {
  mma(Element{}, sum.fragments[row_block][2 * column_block], left, right[0], right[1]);
  mma(Element{}, sum.fragments[row_block][2 * column_block + 1], left, right[2], right[3]);
}

// sum += left[left_row...] x right[right_row...]^T. Both first rows are multiples of 16.
template <class Element, class Sum, class LeftTile, class RightTile>
void accumulate_transposed(Sum& sum, LeftTile left, int left_row, RightTile right, int right_row) {
  static_assert(LeftTile::kColumns == RightTile::kColumns);
  const int lane = lane_index();
  const auto left_cursor = left.cursor(left_row + lane % 16, lane / 16);
  const auto right_cursor = right.cursor(right_row + lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
  for (int depth = 0; depth < LeftTile::kColumns / 16; ++depth) {
    u32 left_blocks[Sum::kRows / 16][4];
#pragma unroll
    for (int row = 0; row < Sum::kRows / 16; ++row) {
      load_matrices(left_blocks[row], left_cursor.step(16 * row, 2 * depth));
    }
#pragma unroll
    for (int column = 0; column < Sum::kColumns / 16; ++column) {
      u32 right_block[4];
      load_matrices(right_block, right_cursor.step(16 * column, 2 * depth));
#pragma unroll
      for (int row = 0; row < Sum::kRows / 16; ++row) {
        multiply_block<Element>(sum, row, column, left_blocks[row], right_block);
      }
    }
  }
}

// sum += left x right[right_row..., right_column...]. The row is a multiple of 16, and the column starts a panel.
template <class Sum, class Element, int kRows, int kDepth, class RightTile>
void accumulate(Sum& sum, const LeftOperand<Element, kRows, kDepth>& left, RightTile right, int right_row,
                int right_column) {
  static_assert(Sum::kRows == kRows);
  const auto cursor = right.cursor(right_row + lane_index() % 16, right_column / kChunkColumns + lane_index() / 16);
#pragma unroll
  for (int depth = 0; depth < kDepth / 16; ++depth) {
#pragma unroll
    for (int column = 0; column < Sum::kColumns / 16; ++column) {
      u32 right_block[4];
      load_matrices_transposed(right_block, cursor.step(16 * depth, 2 * column));
#pragma unroll
      for (int row = 0; row < kRows / 16; ++row) {
        multiply_block<Element>(sum, row, column, left.fragments[row][depth], right_block);
      }
    }
  }
}

}  // namespace kg
