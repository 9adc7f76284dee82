// A warpgroup's asynchronous matrix products on sm_90a. Each warp holds 16 of the 64 rows, as it would for mma.sync.
#pragma once

#include "common/integers.cuh"
#include "common/register_tile.cuh"
#include "sm80/mma.cuh"
#include "sm90/warpgroup.cuh"

// The instruction names every register of its sum, so macros spell the lists out for each width.
// clang-format off
#define KG_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define KG_NAMES_16 KG_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define KG_NAMES_32 KG_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KG_NAMES_40 KG_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KG_NAMES_48 KG_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KG_NAMES_64 KG_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define KG_FOUR(at) "+f"(sum[at][0]), "+f"(sum[at][1]), "+f"(sum[at][2]), "+f"(sum[at][3])
#define KG_EIGHT(at) KG_FOUR(at), KG_FOUR((at) + 1)
#define KG_SIXTEEN(at) KG_EIGHT(at), KG_EIGHT((at) + 2)
#define KG_SUM_8 KG_EIGHT(0)
#define KG_SUM_16 KG_SIXTEEN(0)
#define KG_SUM_32 KG_SUM_16, KG_SIXTEEN(4)
#define KG_SUM_40 KG_SUM_32, KG_EIGHT(8)
#define KG_SUM_48 KG_SUM_32, KG_SIXTEEN(8)
#define KG_SUM_64 KG_SUM_48, KG_SIXTEEN(12)

#define KG_WGMMA(shape, types, count, rest, ...)                                                       \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." types " {" KG_NAMES_##count "}, " rest ";" \
               : KG_SUM_##count : __VA_ARGS__)

#define KG_WGMMA_16_BITS(columns, count, rest, ...)                         \
  if constexpr (Element::kIsBf16) {                                         \
    KG_WGMMA("m64n" #columns "k16", "bf16.bf16", count, rest, __VA_ARGS__); \
  } else {                                                                  \
    KG_WGMMA("m64n" #columns "k16", "f16.f16", count, rest, __VA_ARGS__);   \
  }

// The sum has `count` registers, and the letters number the operands after them. Unless kAdd, the product replaces it.
#define KG_DEFINE_WGMMA(columns, count, a, b, c, d, e, f, g)                                               \
  /* Both operands are in shared memory, with the depth along their rows. */                               \
  template <class Element, bool kAdd>                                                                      \
  void wgmma(float (&sum)[(count) / 4][4], u64 left, u64 right) {                                          \
    KG_WGMMA_16_BITS(columns, count, "%" #a ", %" #b ", %" #c ", 1, 1, 0, 0",                              \
                     "l"(left), "l"(right), "n"(int{kAdd}))                                                \
  }                                                                                                        \
  /* The right operand has the depth along its rows, or if kTransposed down its columns. */                \
  template <class Element, bool kAdd, bool kTransposed>                                                    \
  void wgmma(float (&sum)[(count) / 4][4], const u32 (&left)[4], u64 right) {                              \
    KG_WGMMA_16_BITS(columns, count,                                                                       \
                     "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", %" #f ", 1, 1, %" #g,                 \
                     "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(int{kAdd}),   \
                     "n"(int{kTransposed}))                                                                \
  }                                                                                                        \
  /* The right operand has the depth along its rows. */                                                    \
  template <bool kAdd>                                                                                     \
  void wgmma_fp8(float (&sum)[(count) / 4][4], const u32 (&left)[4], u64 right) {                          \
    KG_WGMMA("m64n" #columns "k32", "e4m3.e4m3", count,                                                    \
             "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", %" #f ", 1, 1",                               \
             "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "n"(int{kAdd}));          \
  }
// clang-format on

namespace kg {

KG_DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14)
KG_DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
KG_DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
KG_DEFINE_WGMMA(80, 40, 40, 41, 42, 43, 44, 45, 46)
KG_DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54)
KG_DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)

// Products may read their registers only after this.
inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Emits nothing. The compiler does not know that products are asynchronous, and would move arithmetic on their sums
// across the calls above and below.
template <class Sum>
void pin(Sum& sum) {
  sum.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

template <int kSteps>
void pin_operand(u32 (&fragments)[kSteps][4]) {
#pragma unroll
  for (int word = 0; word < 4 * kSteps; ++word) asm volatile("" : "+r"(fragments[word / 4][word % 4]));
}

template <int kGroupsLeftInFlight>
void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeftInFlight) : "memory");
}

template <int kGroupsLeftInFlight, class Sum>
void wgmma_wait(Sum& finished) {
  wgmma_wait<kGroupsLeftInFlight>();
  pin(finished);
}

// How wgmma finds an operand in a SharedTile, whose panels have the hardware's 128-byte swizzle.
template <class Tile>
class Descriptor {
  static constexpr u32 kPanelStride = Tile::kRows * kPanelBytes;

 public:
  // `first_row` is a multiple of 8.
  explicit Descriptor(Tile tile, int first_row = 0, int first_panel = 0)
      : bits_(kLayoutBits + (tile.address + first_row * kPanelBytes + first_panel * kPanelStride) / kVecBytes) {}

  // A step of depth is 32 bytes of each row, or 16 rows.
  u64 along_rows(int step) const { return at(step / 4 * kPanelStride + step % 4 * 32); }
  u64 down_columns(int step, int panel) const { return at(panel * kPanelStride + step * 16 * kPanelBytes); }

 private:
  // The swizzle, the stride between groups of eight rows, and that between panels.
  static constexpr u64 kLayoutBits =
      u64{1} << 62 | u64{kSwizzleBytes / kVecBytes} << 32 | kPanelStride / kVecBytes << 16;

  u64 at(u32 offset) const { return bits_ + offset / kVecBytes; }

  u64 bits_;
};

// A warpgroup's 64 rows of a tile, as the left operand of many products. It holds the first kHeld columns in registers,
// which spares each product their reads from shared memory.
template <class Element, class Tile, int kHeld = 0>
class LeftRows {
 public:
  LeftRows(Tile tile, int first_row) : LeftRows(tile, first_row, tile) {}

  LeftRows(Tile tile, int first_row, Tile held_columns) : rows_(tile, first_row) {
    if constexpr (kHeld != 0) {
      const int row = first_row + thread_index() / kWarpSize % kWarpgroupWarps * 16 + lane_index() % 16;
      const auto cursor = held_columns.cursor(row, lane_index() / 16);
#pragma unroll
      for (int step = 0; step < kHeld / 16; ++step) ldmatrix(held_[step], cursor.step(0, 2 * step));
    }
  }

  // Starts product = these rows x right^T over the first kDepth columns, as one group for wgmma_wait.
  template <int kDepth, class Product, class RightTile>
  void start_product(Product& product, RightTile right) const {
    wgmma_fence();
    multiply<0, kDepth, false>(product, right);
    wgmma_commit();
  }

  // Starts the terms of kDepth columns from kFirst on, with no fence or commit. Unless kAdd, they replace the product.
  template <int kFirst, int kDepth, bool kAdd, class Product, class RightTile>
  void multiply(Product& product, RightTile right) const {
    static_assert(Product::kRows == 16 && Product::kColumns == RightTile::kRows && (kFirst | kDepth) % 16 == 0);
    const Descriptor columns(right);
    if constexpr (!kAdd) multiply_step<false>(product, kFirst / 16, columns);
#pragma unroll
    for (int step = kFirst / 16 + !kAdd; step < (kFirst + kDepth) / 16; ++step) {
      multiply_step<true>(product, step, columns);
    }
  }

 private:
  template <bool kAdd, class Product, class Right>
  void multiply_step(Product& product, int step, Right columns) const {
    if constexpr (kHeld != 0) {
      if (step < kHeld / 16)
        return wgmma<Element, kAdd, false>(product.fragments[0], held_[step], columns.along_rows(step));
    }
    wgmma<Element, kAdd>(product.fragments[0], rows_.along_rows(step), columns.along_rows(step));
  }

  Descriptor<Tile> rows_;
  u32 held_[larger(kHeld / 16, 1)][4];
};

// The same for one product.
template <class Element, int kDepth, class Product, class LeftTile, class RightTile>
void wgmma_abt(Product& product, LeftTile left, int left_row, RightTile right) {
  LeftRows<Element, LeftTile>(left, left_row).template start_product<kDepth>(product, right);
}

// An instruction's operands must fit the registers that a thread starts with, so wider sums go in pieces.
template <int kFirst, class Element, class Sum, class Tile>
void add_columns(Sum& sum, const u32 (&left)[4], Descriptor<Tile> right, int step) {
  constexpr int kWidth = smaller(Sum::kColumns - kFirst, 128);
  wgmma<Element, true, true>(reinterpret_cast<float(&)[kWidth / 8][4]>(sum.fragments[0][kFirst / 8]), left,
                             right.down_columns(step, kFirst / kPanelColumns));
  if constexpr (kFirst + kWidth < Sum::kColumns) add_columns<kFirst + kWidth, Element>(sum, left, right, step);
}

// Starts sum += left x right[:, the panels from `first_panel` on], as one group for wgmma_wait.
template <class Sum, class Element, int kDepth, class RightTile>
void wgmma_ab(Sum& sum, LeftOperand<Element, 16, kDepth>& left, RightTile right, int first_panel = 0) {
  static_assert(Sum::kRows == 16 && Sum::kColumns % kPanelColumns == 0 && kDepth == RightTile::kRows);
  const Descriptor columns(right, 0, first_panel);
  pin(sum);
  pin_operand(left.fragments[0]);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kDepth / 16; ++step) {
    add_columns<0, Element>(sum, left.fragments[0][step], columns, step);
  }
  wgmma_commit();
}

}  // namespace kg
