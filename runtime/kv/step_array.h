#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "runtime/kv/patched_buffer.h"

namespace kernelgen::kv {

// The host's copy of an array that each step fills from its start. Only as much is sent as this step or the last used;
// the rest holds padding already.
template <class Value>
class StepArray {
 public:
  // Takes its lines from `next_line` on.
  StepArray(std::int64_t& next_line, std::int64_t capacity, Value padding)
      : first_line_(next_line), values_(round_up(capacity, kLineValues), padding), padding_(padding) {
    next_line += unsent_ / kLineValues;
  }

  std::int64_t first_line() const { return first_line_; }

  void restart() {
    std::fill_n(values_.begin(), size_, padding_);
    size_ = 0;
  }
  void push(std::int64_t value) { values_[size_++] = static_cast<Value>(value); }
  void pad_with(Value padding) {
    if (padding == padding_) return;
    std::fill(values_.begin() + size_, values_.end(), padding_ = padding);
    unsent_ = std::ssize(values_);
  }

  void add_patches(PatchedBuffer& buffer) {
    unsent_ = std::max(unsent_, size_);
    for (std::int64_t line = 0; line * kLineValues < unsent_; ++line) {
      PatchedBuffer::Line words{};
      std::memcpy(words.data(), &values_[line * kLineValues], sizeof words);
      buffer.patch(first_line_ + line, words);
    }
  }
  void mark_sent() { unsent_ = size_; }

 private:
  static constexpr std::int64_t kLineValues = PatchedBuffer::kLineBytes / sizeof(Value);

  std::int64_t first_line_;
  std::vector<Value> values_;
  Value padding_;
  std::int64_t size_ = 0;
  std::int64_t unsent_ = std::ssize(values_);  // from here on, the device holds padding
};

}  // namespace kernelgen::kv
