// Matrices spread over the registers of a warp, in the layouts of mma.sync.
#pragma once

#include "primitives/numbers.cuh"
#include "primitives/shared_tile.cuh"

namespace kg {

// The four lanes of a quad hold a row between them.
inline constexpr int kQuadSize = 4;

// An fp32 matrix. A thread holds kRowSlots x kColumnSlots of its values.
template <int kRowCount, int kColumnCount>
struct Accumulator {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kRowSlots = kRows / 8;
  static constexpr int kColumnSlots = kColumns / 4;
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);

  float fragments[kRows / 16][kColumns / 8][4];

  static int row_of(int row_slot) { return row_slot * 8 + lane_index() / kQuadSize; }
  // Slots 2n and 2n + 1 are neighbouring columns.
  static int column_of(int column_slot) { return lane_index() % kQuadSize * 2 + column_step(column_slot); }
  static constexpr int column_step(int column_slot) { return column_slot / 2 * 8 + column_slot % 2; }

  float& at(int row_slot, int column_slot) {
    return fragments[row_slot / 2][column_slot / 2][row_slot % 2 * 2 + column_slot % 2];
  }

  // Calls visit(value, column_slot).
  template <class Visit>
  void for_each_in_row(int row_slot, Visit visit) {
#pragma unroll
    for (int column_slot = 0; column_slot < kColumnSlots; ++column_slot) visit(at(row_slot, column_slot), column_slot);
  }

  // Calls visit(value, row_slot, column_slot).
  template <class Visit>
  void for_each(Visit visit) {
#pragma unroll
    for (int row_slot = 0; row_slot < kRowSlots; ++row_slot) {
      for_each_in_row(row_slot, [&](float& value, int column_slot) { visit(value, row_slot, column_slot); });
    }
  }

  // Replaces each value with change(value, describe_row(row_slot), column). With kRolled, a row's code has one copy of
  // `change`: registers cannot be indexed, so the row rotates past it.
  template <bool kRolled, class DescribeRow, class Change>
  void transform(DescribeRow describe_row, Change change) {
    const int first_column = column_of(0);
#pragma unroll
    for (int row_slot = 0; row_slot < kRowSlots; ++row_slot) {
      const auto row = describe_row(row_slot);
      if constexpr (kRolled) {
#pragma unroll 1
        for (int turn = 0; turn < kColumnSlots; ++turn) {
          const float changed = change(at(row_slot, 0), row, first_column + column_step(turn));
          for_each_in_row(row_slot, [&](float& value, int slot) {
            value = slot + 1 < kColumnSlots ? at(row_slot, slot + 1) : changed;
          });
        }
      } else {
        for_each_in_row(row_slot,
                        [&](float& value, int slot) { value = change(value, row, first_column + column_step(slot)); });
      }
    }
  }

  void scale_row(int row_slot, float factor) {
    for_each_in_row(row_slot, [&](float& value, int) { value *= factor; });
  }
};

// A 16-bit matrix as the left operand of a product.
template <class Element, int kRows, int kColumns>
struct LeftOperand {
  u32 fragments[kRows / 16][kColumns / 16][4];
};

// Two accumulator fragments side by side are one operand fragment, so rounding moves nothing between lanes.
template <class Element, int kRows, int kColumns>
LeftOperand<Element, kRows, kColumns> rounded_to(Accumulator<kRows, kColumns>& matrix) {
  LeftOperand<Element, kRows, kColumns> operand;
#pragma unroll
  for (int row_slot = 0; row_slot < matrix.kRowSlots; ++row_slot) {
#pragma unroll
    for (int pair = 0; pair < matrix.kColumnSlots / 2; ++pair) {
      operand.fragments[row_slot / 2][pair / 2][pair % 2 * 2 + row_slot % 2] =
          Element::pack(matrix.at(row_slot, 2 * pair), matrix.at(row_slot, 2 * pair + 1));
    }
  }
  return operand;
}

// Rounds a matrix into a shared tile. `first_row` is a multiple of 8, and `first_column` starts a panel.
template <class Element, class Tile, class Matrix>
void store_rounded(Tile tile, int first_row, int first_column, Matrix& matrix) {
  const auto cursor = tile.cursor(first_row + matrix.row_of(0), first_column / kChunkColumns);
  const u32 in_chunk = 2 * matrix.column_of(0);
#pragma unroll
  for (int row_slot = 0; row_slot < matrix.kRowSlots; ++row_slot) {
#pragma unroll
    for (int pair = 0; pair < matrix.kColumnSlots / 2; ++pair) {
      store_shared(cursor.step(8 * row_slot, pair) + in_chunk,
                   Element::pack(matrix.at(row_slot, 2 * pair), matrix.at(row_slot, 2 * pair + 1)));
    }
  }
}

}  // namespace kg
