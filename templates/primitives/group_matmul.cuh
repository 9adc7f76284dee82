// A warpgroup's asynchronous matrix products on sm_90a. Each warp holds 16 of the 64 rows, as it would for mma.sync.
#pragma once

#include "primitives/register_tile.cuh"
#include "primitives/warpgroup.cuh"
#include "primitives/wgmma.cuh"

namespace kg {

// How wgmma finds an operand in a SharedTile, whose panels have the hardware's 128-byte swizzle.
template <class Tile>
class Descriptor {
  static constexpr u32 kPanelStride = Tile::kRows * kPanelBytes;

 public:
  // `first_row` is a multiple of 8.
  explicit Descriptor(Tile tile, int first_row = 0, int first_panel = 0)
      : bits_(kLayoutBits + (tile.address + first_row * kPanelBytes + first_panel * kPanelStride) / kChunkBytes) {}

  // A step of depth is 32 bytes of each row, or 16 rows.
  u64 along_rows(int step) const { return at(step / 4 * kPanelStride + step % 4 * 32); }
  u64 down_columns(int step, int panel) const { return at(panel * kPanelStride + step * 16 * kPanelBytes); }

 private:
  // The swizzle, the stride between groups of eight rows, and that between panels.
  static constexpr u64 kLayoutBits =
      u64{1} << 62 | u64{kSwizzleBytes / kChunkBytes} << 32 | kPanelStride / kChunkBytes << 16;

  u64 at(u32 offset) const { return bits_ + offset / kChunkBytes; }

  u64 bits_;
};

// Starts product = left[left_row...] x right^T over the first kDepth columns, as one group for await_products.
template <class Element, int kDepth, class Product, class LeftTile, class RightTile>
void start_transposed_product(Product& product, LeftTile left, int left_row, RightTile right) {
  static_assert(Product::kRows == 16 && Product::kColumns == RightTile::kRows && kDepth % 16 == 0);
  const Descriptor rows(left, left_row);
  const Descriptor columns(right);
  begin_products();
  wgmma<Element, false>(product.fragments[0], rows.along_rows(0), columns.along_rows(0));
#pragma unroll
  for (int step = 1; step < kDepth / 16; ++step) {
    wgmma<Element, true>(product.fragments[0], rows.along_rows(step), columns.along_rows(step));
  }
  commit_products();
}

// An instruction's operands must fit the registers that a thread starts with, so wider sums go in pieces.
template <int kFirst, class Element, class Sum, class Tile>
void add_columns(Sum& sum, const u32 (&left)[4], Descriptor<Tile> right, int step) {
  constexpr int kWidth = smaller(Sum::kColumns - kFirst, 128);
  wgmma<Element>(reinterpret_cast<float(&)[kWidth / 8][4]>(sum.fragments[0][kFirst / 8]), left,
                 right.down_columns(step, kFirst / kPanelColumns));
  if constexpr (kFirst + kWidth < Sum::kColumns) add_columns<kFirst + kWidth, Element>(sum, left, right, step);
}

// Starts sum += left x right[:, the panels from `first_panel` on], as one group for await_products.
template <class Sum, class Element, int kDepth, class RightTile>
void start_accumulating(Sum& sum, LeftOperand<Element, 16, kDepth>& left, RightTile right, int first_panel = 0) {
  static_assert(Sum::kRows == 16 && Sum::kColumns % kPanelColumns == 0 && kDepth == RightTile::kRows);
  const Descriptor columns(right, 0, first_panel);
  pin(sum);
  pin_operand(left.fragments[0]);
  begin_products();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    add_columns<0, Element>(sum, left.fragments[0][step], columns, step);
  }
  commit_products();
}

}  // namespace kg
