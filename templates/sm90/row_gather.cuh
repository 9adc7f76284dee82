// One warp fills a whole tile from scattered rows with cp.async. A lone warp hides no latency, so each pass of 32 rows
// is straight code in which a copy waits only for the shuffle of its address.
#pragma once

#include "sm80/cp_async.cuh"

namespace kg {

// The tile is a SharedTile or a QuantisedTile. Its bytes beyond kWidthBytes in each row become zeros.
template <class Tile, int kWidthBytes>
class RowGather {
  static constexpr int kRowBytes = Tile::kBytes / Tile::kRows;
  // One instruction copies kSpanBytes of each of kCopyRows rows, with kRowLanes lanes to a row.
  static constexpr int kSpanBytes = smaller(kRowBytes & -kRowBytes, kCacheLineBytes);
  static constexpr int kRowLanes = kSpanBytes / kVecBytes;
  static constexpr int kCopyRows = kWarpSize / kRowLanes;
  static_assert(Tile::kRows % kCopyRows == 0);

 public:
  // The row of each pass whose address this lane gives: one of those that it helps to copy.
  static u32 own_row(u32 lane) { return lane % kRowLanes * kCopyRows + lane / kRowLanes; }
  static constexpr u32 lane_of(u32 row) { return row % kCopyRows * kRowLanes + row / kCopyRows; }

  RowGather(Tile tile, u32 lane) : cursor_(tile.cursor(lane / kRowLanes, lane % kRowLanes)), lane_(lane) {}

  // Copies the pass that starts at `first_row`. Passes go in order. Rows that do not exist become zeros.
  template <int kCopyBytes = kVecBytes>
  void copy_pass(int first_row, u64 own_address, bool own_exists) {
    const u32 existing = lanes_where(own_exists) >> lane_ / kRowLanes * kRowLanes;
    const u32 own_byte = lane_ % kRowLanes * kVecBytes;
#pragma unroll
    for (int turn = 0; turn < kRowLanes; ++turn) {
      if (turn * kCopyRows == Tile::kRows % kWarpSize && turn != 0 && first_row + kWarpSize > Tile::kRows) break;
      const u64 source = __shfl_sync(kAllLanes, own_address, turn, kRowLanes) + own_byte;
#pragma unroll
      for (int span = 0; span < kRowBytes; span += kSpanBytes) {
#pragma unroll
        for (int part = 0; part < kVecBytes; part += kCopyBytes) {
          const bool is_within = span + kSpanBytes <= kWidthBytes || span + part + own_byte < kWidthBytes;
          cp_async<kCopyBytes, kWidthBytes>(cursor_.step(turn * kCopyRows, span / kVecBytes) + part,
                                            source + (span + part), (existing >> turn & 1) != 0 && is_within);
        }
      }
    }
    cursor_.address = cursor_.step(kWarpSize, 0);
  }

 private:
  typename Tile::Cursor cursor_;
  u32 lane_;
};

}  // namespace kg
