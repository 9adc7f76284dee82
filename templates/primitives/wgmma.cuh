// The wgmma instruction in each width. It names every register of its sum, so macros spell the lists out.
#pragma once

#include "primitives/integers.cuh"

// clang-format off
#define KG_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KG_NAMES_32 KG_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KG_NAMES_40 KG_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define KG_NAMES_48 KG_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define KG_NAMES_64 KG_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define KG_FOUR(at) "+f"(sum[at][0]), "+f"(sum[at][1]), "+f"(sum[at][2]), "+f"(sum[at][3])
#define KG_EIGHT(at) KG_FOUR(at), KG_FOUR((at) + 1)
#define KG_SIXTEEN(at) KG_EIGHT(at), KG_EIGHT((at) + 2)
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
#define KG_DEFINE_WGMMA(columns, count, a, b, c, d, e, f)                                                  \
  /* Both operands are in shared memory, with the depth along their rows. */                               \
  template <class Element, bool kAdd>                                                                      \
  void wgmma(float (&sum)[(count) / 4][4], u64 left, u64 right) {                                          \
    KG_WGMMA_16_BITS(columns, count, "%" #a ", %" #b ", %" #c ", 1, 1, 0, 0",                              \
                     "l"(left), "l"(right), "n"(int{kAdd}))                                                \
  }                                                                                                        \
  /* The right operand has the depth down its columns. */                                                  \
  template <class Element>                                                                                 \
  void wgmma(float (&sum)[(count) / 4][4], const u32 (&left)[4], u64 right) {                              \
    KG_WGMMA_16_BITS(columns, count, "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", 1, 1, 1, 1",          \
                     "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right))                   \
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

KG_DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21)
KG_DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37)
KG_DEFINE_WGMMA(80, 40, 40, 41, 42, 43, 44, 45)
KG_DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53)
KG_DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69)

}  // namespace kg
