#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace kernelgen::sim {

// Named after the PTX types.
using U8 = std::uint8_t;
using U16 = std::uint16_t;
using U32 = std::uint32_t;
using U64 = std::uint64_t;
using S16 = std::int16_t;
using S32 = std::int32_t;
using S64 = std::int64_t;

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxWarps = 32;

// A set of lanes.
using Mask = U32;
inline constexpr Mask kAllLanes = ~Mask{0};

template <class T>
using Lanes = std::array<T, kWarpSize>;

constexpr Mask bit(int index) { return Mask{1} << index; }
constexpr bool has(Mask mask, int index) { return (mask & bit(index)) != 0; }
constexpr int first_of(Mask mask) { return std::countr_zero(mask); }
constexpr U64 low_bits(U64 count) { return count >= 64 ? ~U64{0} : (U64{1} << count) - 1; }
constexpr U64 round_up(U64 value, U64 step) { return (value + step - 1) / step * step; }

// Looking bits up lets loops over lanes vectorise on hosts that cannot shift each element by its own amount.
inline constexpr Lanes<Mask> kLaneBits = [] {
  Lanes<Mask> bits{};
  for (int lane = 0; lane < kWarpSize; ++lane) bits[lane] = bit(lane);
  return bits;
}();

// The members of a mask, for range-based loops.
class Members {
 public:
  explicit Members(Mask mask) : rest_(mask) {}
  Members begin() const { return *this; }
  static Members end() { return Members(0); }
  int operator*() const { return first_of(rest_); }
  void operator++() { rest_ &= rest_ - 1; }
  bool operator==(const Members&) const = default;

 private:
  Mask rest_;
};

// NaN in every float format, a huge index, and an address that nothing maps.
inline constexpr U64 kPoison = 0x7fff'7fff'7fff'7fff;

inline void poison(std::span<std::byte> bytes) {
  std::byte* next = bytes.data();
  std::byte* const end = next + bytes.size();
  if (next != end && reinterpret_cast<std::uintptr_t>(next) % 2 != 0) *next++ = std::byte{0x7f};
  for (; end - next >= 8; next += 8) std::memcpy(next, &kPoison, 8);
  if (next != end) std::memcpy(next, &kPoison, end - next);
}

// Device addresses are host addresses.
inline std::byte* host_pointer(U64 address) { return std::bit_cast<std::byte*>(address); }
inline U64 device_address(const void* pointer) { return std::bit_cast<U64>(pointer); }

}  // namespace kernelgen::sim
