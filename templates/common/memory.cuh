// Loads, stores and atomics: global memory by 64-bit address, and shared memory by 32-bit address.
#pragma once

#include "common/integers.cuh"

namespace kg {

// A vector is 16 bytes: the widest access of one thread, and the unit of the swizzle.
inline constexpr int kVecBytes = 16;
inline constexpr int kCacheLineBytes = 128;

struct alignas(16) Vec16 {
  u32 words[4];
};

struct alignas(8) Float2 {
  float x, y;
};

struct alignas(8) Int2 {
  int x, y;
};

struct alignas(16) Float4 {
  float x, y, z, w;
};

inline u32 dynamic_shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared_bytes[];
  return static_cast<u32>(__cvta_generic_to_shared(dynamic_shared_bytes));
}

// Global accesses are spelt in PTX. Through pointers NVRTC 13.0 may split a vector or lose its address space, and with
// __cvta_global_to_generic it can loop for ever.
template <class T>
T load_global(u64 address, i64 index = 0) {
  address += index * sizeof(T);
  if constexpr (sizeof(T) == 16) {
    Vec16 bits;
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.words[0]), "=r"(bits.words[1]), "=r"(bits.words[2]), "=r"(bits.words[3])
                 : "l"(address));
    return __builtin_bit_cast(T, bits);
  } else if constexpr (sizeof(T) == 8) {
    Float2 bits;
    asm volatile("ld.global.v2.f32 {%0, %1}, [%2];" : "=f"(bits.x), "=f"(bits.y) : "l"(address));
    return __builtin_bit_cast(T, bits);
  } else if constexpr (sizeof(T) == 4) {
    u32 bits;
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(bits) : "l"(address));
    return __builtin_bit_cast(T, bits);
  } else {
    u16 bits;
    asm volatile("ld.global.b16 %0, [%1];" : "=h"(bits) : "l"(address));
    return __builtin_bit_cast(T, bits);
  }
}

template <class T>
void store_global(u64 address, i64 index, const T& value) {
  address += index * sizeof(T);
  if constexpr (sizeof(T) == 16) {
    const auto bits = __builtin_bit_cast(Vec16, value);
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(bits.words[0]), "r"(bits.words[1]),
                 "r"(bits.words[2]), "r"(bits.words[3]));
  } else if constexpr (sizeof(T) == 8) {
    const auto bits = __builtin_bit_cast(Float2, value);
    asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(bits.x), "f"(bits.y));
  } else if constexpr (sizeof(T) == 4) {
    asm volatile("st.global.b32 [%0], %1;" ::"l"(address), "r"(__builtin_bit_cast(u32, value)));
  } else {
    asm volatile("st.global.b16 [%0], %1;" ::"l"(address), "h"(__builtin_bit_cast(u16, value)));
  }
}

template <class T>
void store_global(u64 address, const T& value) {
  store_global(address, 0, value);
}

// Under a branch, the compiler would move the arithmetic for the value there too, where it overlaps nothing.
inline void store_global_if(bool condition, u64 address, float value) {
  asm volatile("{ .reg .pred stores; setp.ne.u32 stores, %2, 0; @stores st.global.f32 [%0], %1; }" ::"l"(address),
               "f"(value), "r"(u32{condition}));
}

// For data that no kernel of this call writes: the compiler may move the load above await_previous_kernel().
template <class T>
T read_constant(u64 address, i64 index) {
  return __ldg(reinterpret_cast<const T*>(address) + index);
}

inline int read_index(u64 address, i64 index) { return read_constant<int>(address, index); }

// An entry of a table of offsets, held to the rows that there are.
inline int read_offset(u64 offsets, int index, int limit) { return clamped(read_index(offsets, index), 0, limit); }

inline Span read_span(u64 offsets, int index, int limit) {
  const int begin = read_offset(offsets, index, limit);
  return {begin, larger(read_offset(offsets, index + 1, limit), begin)};
}

// Unless `aligned`, the address need only be even.
inline Vec16 load_vec(u64 address, bool aligned) {
  if (aligned) return load_global<Vec16>(address);
  Vec16 vec;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    vec.words[word] = load_global<u16>(address, 2 * word) | u32{load_global<u16>(address, 2 * word + 1)} << 16;
  }
  return vec;
}

inline void prefetch_to_l2(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

inline void store_shared(u32 address, u16 value) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(value) : "memory");
}

inline void store_shared(u32 address, Float2 value) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(value.x), "f"(value.y) : "memory");
}

inline void store_shared(u32 address, u32 value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

inline void store_shared(u32 address, Float4 value) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(value.x), "f"(value.y), "f"(value.z),
               "f"(value.w)
               : "memory");
}

inline Float4 load_shared_float4(u32 address) {
  Float4 value;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

inline float load_shared_float(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

inline u16 load_shared_short(u32 address) {
  u16 value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(value) : "r"(address) : "memory");
  return value;
}

inline Float2 load_shared_pair(u32 address) {
  Float2 value;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(value.x), "=f"(value.y) : "r"(address) : "memory");
  return value;
}

inline void store_shared(u32 address, const Vec16& vec) { store_shared(address, __builtin_bit_cast(Float4, vec)); }
inline void store_shared(u32 address, Int2 pair) { store_shared(address, __builtin_bit_cast(Float2, pair)); }
inline Int2 load_shared_ints(u32 address) { return __builtin_bit_cast(Int2, load_shared_pair(address)); }
inline u64 load_shared_long(u32 address) { return __builtin_bit_cast(u64, load_shared_pair(address)); }

inline Vec16 load_shared_vec(u32 address) {
  Vec16 bits;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.words[0]), "=r"(bits.words[1]), "=r"(bits.words[2]), "=r"(bits.words[3])
               : "r"(address)
               : "memory");
  return bits;
}

inline u64 add_in_shared(u32 address, u64 amount) {
  u64 before;
  asm volatile("atom.shared.add.u64 %0, [%1], %2;" : "=l"(before) : "r"(address), "l"(amount) : "memory");
  return before;
}

// These add one to a counter, atomically.
inline void count_in_shared(u32 address) { asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(address) : "memory"); }

inline int take_ticket_in_shared(u32 address) {
  int before;
  asm volatile("atom.shared.add.u32 %0, [%1], 1;" : "=r"(before) : "r"(address) : "memory");
  return before;
}

inline int count_in_global(u64 address) {
  int before;
  asm volatile("atom.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(address) : "memory");
  return before;
}

// It also releases the writes before it, and acquires those before the earlier arrivals.
inline int arrive_in_global(u64 address) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(address) : "memory");
  return before;
}

// Moves structs of several 16-byte vectors to and from memory.

template <class T>
struct Vecs {
  static constexpr int kCount = sizeof(T) / kVecBytes;
  Vec16 vecs[kCount];

  template <class Load>
  static T gather(Load load) {
    Vecs bits;
#pragma unroll
    for (int index = 0; index < kCount; ++index) bits.vecs[index] = load(index * kVecBytes);
    return __builtin_bit_cast(T, bits);
  }

  template <class Store>
  static void scatter(const T& value, Store store) {
    const auto bits = __builtin_bit_cast(Vecs, value);
#pragma unroll
    for (int index = 0; index < kCount; ++index) store(index * kVecBytes, bits.vecs[index]);
  }
};

template <class T>
T load_shared_as(u32 address) {
  return Vecs<T>::gather([&](int offset) { return load_shared_vec(address + offset); });
}

template <class T>
T load_global_as(u64 address) {
  return Vecs<T>::gather([&](int offset) { return load_global<Vec16>(address + offset); });
}

template <class T>
void store_shared_as(u32 address, const T& value) {
  Vecs<T>::scatter(value, [&](int offset, const Vec16& vec) { store_shared(address + offset, vec); });
}

template <class T>
void store_global_as(u64 address, const T& value) {
  Vecs<T>::scatter(value, [&](int offset, const Vec16& vec) { store_global(address + offset, vec); });
}

// Loads and stores of a value that may be aligned to less than its size.

template <class T>
struct Halves {
  T halves[2];
};

template <int kBytes>
auto bits_of_size() {
  if constexpr (kBytes == 8) {
    return Int2{};
  } else {
    return u32{};
  }
}

template <class T>
using HalfOf = decltype(bits_of_size<sizeof(T) / 2>());

template <int kAlignment, class T>
T load_aligned_to(u64 address) {
  if constexpr (sizeof(T) <= kAlignment) {
    return load_global<T>(address);
  } else {
    return __builtin_bit_cast(T, (Halves<HalfOf<T>>{load_aligned_to<kAlignment, HalfOf<T>>(address),
                                                    load_aligned_to<kAlignment, HalfOf<T>>(address + sizeof(T) / 2)}));
  }
}

template <int kAlignment, class T>
void store_aligned_to(u64 address, const T& value) {
  if constexpr (sizeof(T) <= kAlignment) {
    store_global(address, value);
  } else {
    const auto split = __builtin_bit_cast(Halves<HalfOf<T>>, value);
    store_aligned_to<kAlignment>(address, split.halves[0]);
    store_aligned_to<kAlignment>(address + sizeof(T) / 2, split.halves[1]);
  }
}

}  // namespace kg
