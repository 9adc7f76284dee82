// Tiles of 16-bit values in shared memory, swizzled so that neither copies nor ldmatrix meet bank conflicts.
#pragma once

#include "primitives/memory.cuh"
#include "primitives/tile_sizes.cuh"
#include "primitives/warp.cuh"

namespace kg {

inline constexpr int kChunkColumns = 8;
inline constexpr int kPanelChunks = kPanelBytes / kChunkBytes;

// An instruction takes the constant part of such an address as an immediate.
template <int kOffset>
struct OffsetAddress {
  u32 base;
};

// Within a panel, chunk c of row r lies at position c ^ (r % 8). `address` must be a multiple of 128.
template <int kRowCount, int kColumnCount>
struct SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kBytes = shared_tile_bytes(kRows, kColumns);
  static_assert(kRows % 8 == 0 && kColumns % 16 == 0);

  // A thread's own place in the tile, from which constant steps cost one XOR at most.
  struct Cursor {
    u32 address;

    // The low three bits of each step must not overlap those of the cursor's own row and chunk.
    u32 step(int rows, int chunks) const { return (address ^ swizzle(rows, chunks)) + unswizzled(rows, chunks); }

    template <int kRowStep, int kChunkStep>
    auto step() const {
      return OffsetAddress<unswizzled(kRowStep, kChunkStep)>{address ^ swizzle(kRowStep, kChunkStep)};
    }
  };

  u32 address;

  Cursor cursor(int row, int chunk) const { return {address + unswizzled(row, chunk) + swizzle(row, chunk)}; }

 private:
  static constexpr u32 swizzle(u32 row, u32 chunk) { return (row ^ chunk) % kPanelChunks * kChunkBytes; }
  static constexpr u32 unswizzled(u32 row, u32 chunk) { return (chunk / kPanelChunks * kRows + row) * kPanelBytes; }
};

// Shares a tile's rows among a block's threads: in each pass they move consecutive rows, eight threads to a row.
template <int kTileRows, int kWarps>
struct RowCopier {
  static constexpr int kPassRows = kWarps * kRowsPerCopy;
  static constexpr int kPasses = kTileRows / kPassRows;
  static_assert(kTileRows % kPassRows == 0 && kPassRows % 8 == 0);

  static int row(int pass) { return pass * kPassRows + static_cast<int>(thread_index() / kPanelChunks); }

  // Where this thread's first chunk of a row lies. The functions below take addresses with this added.
  static u32 byte_in_row() { return own_chunk() * kChunkBytes; }

  template <class Tile>
  static auto cursor_in(Tile tile) {
    static_assert(Tile::kRows == kTileRows);
    const u32 thread = thread_index();
    return tile.cursor(thread / kPanelChunks, thread % kPanelChunks);
  }

  // Copies a row of kWidth values. The tile's further columns, and all of an invalid row, become zeros.
  template <int kWidth, int kColumns, class Cursor>
  static void load_async(Cursor cursor, int pass, u64 source, bool valid) {
    for_each_panel<kColumns>(cursor, pass, [&](u32 shared, int panel) {
      copy_chunk_async(shared, source + panel * kPanelBytes, valid && (kWidth == kColumns || is_within(kWidth, panel)));
    });
  }

  template <int kWidth, class Tile>
  static void store(Tile tile, int pass, u64 destination) {
    for_each_panel<kWidth>(cursor_in(tile), pass, [&](u32 shared, int panel) {
      store_global(destination + panel * kPanelBytes, load_shared_bits(shared));
    });
  }

  // Whether this thread's chunk of a panel lies within a row of `width` values.
  static bool is_within(int width, int panel) {
    const int first = panel * kPanelColumns;
    return first + kPanelColumns <= width || first + own_chunk() * kChunkColumns < width;
  }

  // Calls move(address in the tile, panel) for this thread's chunks of a row.
  template <int kWidth, class Cursor, class Move>
  static void for_each_panel(Cursor cursor, int pass, Move move) {
    static_assert(kWidth % kChunkColumns == 0);
#pragma unroll
    for (int panel = 0; panel < ceil_div(kWidth, kPanelColumns); ++panel) {
      if (is_within(kWidth, panel)) move(cursor.step(pass * kPassRows, panel * kPanelChunks), panel);
    }
  }

 private:
  static int own_chunk() { return lane_index() % kPanelChunks; }
};

}  // namespace kg
