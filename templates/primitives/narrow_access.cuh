// Loads and stores of a value that may be aligned to less than its size.
#pragma once

#include "primitives/memory.cuh"

namespace kg {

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
