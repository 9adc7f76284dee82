// One warp fills a whole tile from scattered rows with cp.async. A lone warp hides no latency, so each pass of 32 rows
// is straight code in which a copy waits only for the shuffle of its address.
#pragma once

#include "sm80/cp_async.cuh"

namespace kg {

// Where a lane's vectors of one pass come from. A warp with registers to spare works this out while it waits.
template <int kRowLanes>
struct PassSources {
  u64 addresses[kRowLanes];
  u32 existing;  // a bit for each

  PassSources(u32 lane, u64 own_address, bool own_exists) : existing(existing_rows(lane, own_exists)) {
#pragma unroll
    for (int turn = 0; turn < kRowLanes; ++turn) addresses[turn] = source_of(lane, own_address, turn);
  }

  static u32 existing_rows(u32 lane, bool own_exists) {
    return lanes_where(own_exists) >> lane / kRowLanes * kRowLanes;
  }
  static u64 source_of(u32 lane, u64 own_address, int turn) {
    return __shfl_sync(kAllLanes, own_address, turn, kRowLanes) + lane % kRowLanes * kVecBytes;
  }
};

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
  using Sources = PassSources<kRowLanes>;

  // The row of each pass whose address this lane gives: one of those that it helps to copy.
  static u32 own_row(u32 lane) { return lane % kRowLanes * kCopyRows + lane / kRowLanes; }
  static constexpr u32 lane_of(u32 row) { return row % kCopyRows * kRowLanes + row / kCopyRows; }

  RowGather(Tile tile, u32 lane) : cursor_(tile.cursor(lane / kRowLanes, lane % kRowLanes)), lane_(lane) {}

  // Copies the pass that starts at `first_row`. Passes go in order. Rows that do not exist become zeros.
  template <int kCopyBytes = kVecBytes>
  void copy_pass(int first_row, u64 own_address, bool own_exists) {
    copy<kCopyBytes>(first_row, Sources::existing_rows(lane_, own_exists),
                     [&](int turn) { return Sources::source_of(lane_, own_address, turn); });
  }

  // The same from `first_byte` of each row on, with no shuffle left to do.
  void copy_pass(int first_row, const Sources& sources, int first_byte) {
    copy<kVecBytes>(first_row, sources.existing, [&](int turn) { return sources.addresses[turn] + first_byte; });
  }

 private:
  template <int kCopyBytes, class SourceOf>
  void copy(int first_row, u32 existing, SourceOf source_of) {
    const u32 own_byte = lane_ % kRowLanes * kVecBytes;
#pragma unroll
    for (int turn = 0; turn < kRowLanes; ++turn) {
      if (turn * kCopyRows == Tile::kRows % kWarpSize && turn != 0 && first_row + kWarpSize > Tile::kRows) break;
      const u64 source = source_of(turn);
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

  typename Tile::Cursor cursor_;
  u32 lane_;
};

}  // namespace kg
