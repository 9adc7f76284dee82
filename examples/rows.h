// Stands in for a model's activations.
#pragma once

#include <cstdint>
#include <cstring>
#include <kernelgen/kernelgen.hpp>
#include <vector>

#include "gpu.h"

// bf16 head vectors for each token of a step. All of a token's values are equal, and start as zero.
class Rows {
 public:
  Rows(std::int64_t tokens, std::int64_t heads, std::int64_t width)
      : heads_(heads),
        width_(width),
        data_(static_cast<std::uint16_t*>(gpu::allocate(tokens * heads * width * sizeof(std::uint16_t)))) {
    fill(std::vector<float>(tokens));
  }

  void fill(const std::vector<float>& value_of_row) const {
    std::vector<std::uint16_t> halves;
    for (const float value : value_of_row) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, &value, sizeof bits);
      halves.insert(halves.end(), heads_ * width_, bits >> 16);
    }
    gpu::copy(data_, halves.data(), halves.size() * sizeof halves[0]);
  }

  float value_of(std::int64_t row) const {
    float value = 0;  // bf16 is its upper half
    gpu::copy(reinterpret_cast<char*>(&value) + 2, data_ + row * heads_ * width_, 2);
    return value;
  }

  kernelgen::Tensor first(std::int64_t rows) const {
    return {data_, gpu::device(), kernelgen::kBf16, {rows, heads_, width_}};
  }
  // For keys that all heads share, which have no dimension of heads.
  kernelgen::Tensor first_flat(std::int64_t rows) const {
    return {data_, gpu::device(), kernelgen::kBf16, {rows, heads_ * width_}};
  }

 private:
  std::int64_t heads_;
  std::int64_t width_;
  std::uint16_t* data_;
};
