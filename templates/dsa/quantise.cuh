// Queries and keys of the indexer are quantised alike: the Walsh-Hadamard transform, then fp8 values under one scale.
#pragma once

#include "common/elements.cuh"
#include "common/fp8.cuh"
#include "common/register_tile.cuh"
#include "dsa/params.cuh"
#include "sm80/mma.cuh"

namespace kg::dsa {

// A lane's quarter of a key, or of a query head.
struct QuantisedHead {
  static constexpr int kVecs = 4;

  // Of a vector's eight values.
  static int first_channel(int vec) { return 32 * vec + 8 * (lane_index() % kQuadSize); }

  Fp8x8 vecs[kVecs];
  float scale;
};

// The same before it is quantised.
struct StoredHead {
  Vec16 vecs[QuantisedHead::kVecs];

  // One that is not `valid` reads nothing, and gets zeros.
  StoredHead(u64 head, bool valid) {
#pragma unroll
    for (int vec = 0; vec < QuantisedHead::kVecs; ++vec) {
      vecs[vec] = valid ? load_global<Vec16>(head + 2 * QuantisedHead::first_channel(vec)) : Vec16{};
    }
  }
};

using LaneValues = float[QuantisedHead::kVecs][8];

// The Walsh-Hadamard transform has one butterfly for each bit of a channel's number: five lie within a lane, and two
// across the quad. The tensor cores can take four of them, but round differently on each architecture. So keys, which
// are stored, do without.
enum class Transform { kNone, kHadamard, kHadamardByMma };

inline void butterflies_in_lane(LaneValues& values, int first_bit) {
  const auto at = [&](int index) -> float& { return values[index / 8][index % 8]; };
#pragma unroll
  for (int bit = first_bit; bit < 32; bit *= 2) {
#pragma unroll
    for (int index = 0; index < 32; ++index) {
      if ((index & bit) != 0) continue;
      const float difference = at(index) - at(index + bit);
      at(index) += at(index + bit);
      at(index + bit) = difference;
    }
  }
}

inline void butterflies_across_quad(LaneValues& values) {
#pragma unroll
  for (int bit = 1; bit < kQuadSize; bit *= 2) {
    const float sign = (lane_index() & bit) != 0 ? -1 : 1;
#pragma unroll
    for (int index = 0; index < 32; ++index) {
      float& value = values[index / 8][index % 8];
      value = fmaf(sign, value, from_partner(value, bit));
    }
  }
}

// Those across the quad and the lane's first two. Each half of the quad's vectors is a row of 16 values, which is
// multiplied by the Hadamard matrix of that size, and every result lands in the lane that had its channel.
template <class Element>
void butterflies_by_mma(const StoredHead& head, LaneValues& values) {
  constexpr u32 kSigns = 0x80008000;
  const int column = lane_index() / kQuadSize;
  const float sign = __popc(lane_index() & column / 2) % 2 != 0 ? -1 : 1;
  const u32 pair = Element::pack(sign, column % 2 != 0 ? -sign : sign);
#pragma unroll
  for (int vec = 0; vec < QuantisedHead::kVecs; ++vec) {
    const auto& words = head.vecs[vec].words;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[4] = {};
      mma(Element{}, sums, {words[0], words[2], words[1], words[3]}, pair, half == 0 ? pair : pair ^ kSigns);
#pragma unroll
      for (int index = 0; index < 4; ++index) values[vec][index / 2 * 4 + 2 * half + index % 2] = sums[index];
    }
  }
}

// All lanes of the warp call this, a quad for each head.
template <class Element, Transform kTransform>
QuantisedHead quantise_head(const StoredHead& head) {
  constexpr float kOrthonormal = kTransform == Transform::kNone ? 1 : 0.08838834764831845F;
  LaneValues values;
  if constexpr (kTransform == Transform::kHadamardByMma) {
    butterflies_by_mma<Element>(head, values);
    butterflies_in_lane(values, 4);
  } else {
#pragma unroll
    for (int vec = 0; vec < QuantisedHead::kVecs; ++vec) to_floats<Element>(head.vecs[vec], values[vec]);
  }
  if constexpr (kTransform == Transform::kHadamard) {
    butterflies_in_lane(values, 1);
    butterflies_across_quad(values);
  }
  float largest = 0;
#pragma unroll
  for (int index = 0; index < 32; ++index) largest = fmaxf(largest, fabsf(values[index / 8][index % 8]));
  const BlockScale scale(max_across<kQuadSize>(largest) * kOrthonormal);

  QuantisedHead quantised{.scale = scale.value()};
#pragma unroll
  for (int vec = 0; vec < QuantisedHead::kVecs; ++vec) {
#pragma unroll
    for (float& value : values[vec]) value *= kOrthonormal * scale.reciprocal();
    quantised.vecs[vec] = quantise_fp8(values[vec]);
  }
  return quantised;
}

}  // namespace kg::dsa
