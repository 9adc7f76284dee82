// One warp moves rows between scattered addresses and a shared tile or registers, without the rest of its block.
#pragma once

#include "common/register_tile.cuh"
#include "sm80/cp_async.cuh"

namespace kg {

// Stores the first kWidth columns of `count` rows from `first_row` on. Both are multiples of 8. Lane n gives the
// address of row n, or 0 to leave it out.
template <int kWidth, class Tile>
void store_rows(Tile tile, int first_row, int count, u64 own_row) {
  const int row = lane_index() / kPanelVecs;
  const int vec = lane_index() % kPanelVecs;
  auto cursor = tile.cursor(first_row + row, vec);
#pragma unroll 1
  for (int eight = 0; eight < count; eight += 8, cursor.address += 8 * kPanelBytes) {
#pragma unroll
    for (int four = 0; four < 8; four += kRowsPerCopy) {
      const u64 address = from_lane(own_row, eight + four + row);
#pragma unroll
      for (int panel = 0; panel < ceil_div(Tile::kColumns, kPanelColumns); ++panel) {
        const int column = panel * kPanelColumns + vec * kVecColumns;
        const Vec16 values = load_shared_vec(cursor.step(four, panel * kPanelVecs));
        if (address != 0 && (kWidth == Tile::kColumns || column < kWidth)) store_global(address + 2 * column, values);
      }
    }
  }
}

// Each eight lanes give the rows' addresses of one 8 x 8 matrix.
inline void stmatrix(u32 address, const u32 (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// Word n of a quad's lane m becomes word m of its lane n.
inline void transpose_in_quad(Vec16& vec) {
#pragma unroll
  for (int bit = 1; bit < kQuadSize; bit *= 2) {
    const bool is_upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int word = 0; word < kQuadSize; ++word) {
      if ((word & bit) != 0) continue;
      const u32 lower = vec.words[word];
      const u32 upper = vec.words[word + bit];
      const u32 received = from_partner(is_upper ? lower : upper, bit);
      vec.words[word] = is_upper ? received : lower;
      vec.words[word + bit] = is_upper ? upper : received;
    }
  }
}

struct ShuffleTransposer {
  void operator()(Vec16& vec) const { transpose_in_quad(vec); }
};

// The same in a quarter of the instructions, through a vector of shared memory for each lane.
class SharedTransposer {
 public:
  explicit SharedTransposer(u32 scratch)
      : stored_(scratch + offset_of(lane_index() % 8, lane_index() / 8)),
        loaded_(scratch + offset_of(lane_index() / kQuadSize, lane_index() % kQuadSize)) {}

  void operator()(Vec16& vec) const {
    __syncwarp();
    stmatrix(stored_, vec.words);
    __syncwarp();
    vec = load_shared_vec(loaded_);
  }

 private:
  // Swizzled, so that neither access meets bank conflicts.
  static u32 offset_of(u32 quad, u32 vec) { return (quad * kQuadSize + (vec ^ quad / 2)) * kVecBytes; }

  u32 stored_;
  u32 loaded_;
};

// Rounds the first kWidth columns of one of this thread's rows into global memory, with no shared tile. Each quad
// stores 64 bytes at a time. It leaves out a row at address 0.
template <class Element, int kWidth, int kColumns, class Transposer = ShuffleTransposer>
void store_row_rounded(u64 row, int thread_row, Accumulator<16, kColumns>& matrix, Transposer transpose = {}) {
  constexpr int kQuadColumns = kQuadSize * kVecColumns;
  const int own_column = lane_index() % kQuadSize * kVecColumns;
#pragma unroll
  for (int first = 0; first < kWidth; first += kQuadColumns) {
    Vec16 vec;
#pragma unroll
    for (int word = 0; word < kQuadSize; ++word) {
      const int thread_column = first / kQuadSize + 2 * word;
      vec.words[word] = Element::pack(matrix.at(thread_row, thread_column), matrix.at(thread_row, thread_column + 1));
    }
    transpose(vec);
    if (row != 0 && (first + kQuadColumns <= kWidth || first + own_column < kWidth)) {
      store_global(row + 2 * own_column + 2 * first, vec);
    }
  }
}

// Rounds 16 rows into a shared tile, on sm_90 and later.
template <class Element, class Tile, int kColumns>
void stmatrix_rounded(Tile tile, int first_row, Accumulator<16, kColumns>& matrix) {
  const auto cursor = tile.cursor(first_row + lane_index() % 16, lane_index() / 16);
  const auto rounded = rounded_to<Element>(matrix);
#pragma unroll
  for (int fragment = 0; fragment < kColumns / 16; ++fragment) {
    stmatrix(cursor.step(0, 2 * fragment), rounded.fragments[0][fragment]);
  }
}

}  // namespace kg
