// Moves structs of several 16-byte chunks to and from memory.
#pragma once

#include "primitives/memory.cuh"

namespace kg {

template <class T>
struct Chunks {
  static constexpr int kCount = sizeof(T) / kChunkBytes;
  Chunk chunks[kCount];

  template <class Load>
  static T gather(Load load) {
    Chunks bits;
#pragma unroll
    for (int index = 0; index < kCount; ++index) bits.chunks[index] = load(index * kChunkBytes);
    return __builtin_bit_cast(T, bits);
  }

  template <class Store>
  static void scatter(const T& value, Store store) {
    const auto bits = __builtin_bit_cast(Chunks, value);
#pragma unroll
    for (int index = 0; index < kCount; ++index) store(index * kChunkBytes, bits.chunks[index]);
  }
};

template <class T>
T load_shared_as(u32 address) {
  return Chunks<T>::gather([&](int offset) { return load_shared_bits(address + offset); });
}

template <class T>
T load_global_as(u64 address) {
  return Chunks<T>::gather([&](int offset) { return load_global<Chunk>(address + offset); });
}

template <class T>
void store_shared_as(u32 address, const T& value) {
  Chunks<T>::scatter(value, [&](int offset, const Chunk& chunk) { store_shared(address + offset, chunk); });
}

template <class T>
void store_global_as(u64 address, const T& value) {
  Chunks<T>::scatter(value, [&](int offset, const Chunk& chunk) { store_global(address + offset, chunk); });
}

}  // namespace kg
