// How a step's metadata reaches the device: only the lines that changed.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "runtime/kv/pool.h"

namespace kernelgen::kv {

// Device memory that the host changes in scattered lines of 64 bytes. All changes travel in one upload, to a landing
// area at the buffer's start, and kv_copy_pages then moves each line to its places. So the cost follows what changed,
// not the buffer's size. The device's context must be current, except for destruction.
class PatchedBuffer {
 public:
  static constexpr std::int64_t kLineWords = 16;
  static constexpr std::int64_t kLineBytes = 64;
  using Line = std::array<std::int32_t, kLineWords>;

  // One flush takes at most `most_patches` lines, each with at most two places.
  PatchedBuffer(const Pool& pool, std::int64_t lines, std::int64_t most_patches);
  // The device must be idle.
  ~PatchedBuffer();
  PatchedBuffer(const PatchedBuffer&) = delete;
  PatchedBuffer& operator=(const PatchedBuffer&) = delete;

  CUdeviceptr address(std::int64_t line) const { return base_ + (landing_lines_ + line) * kLineBytes; }

  void discard_patches();
  void patch(std::int64_t line, const Line& words);
  // Writes the last patch's words to another line as well.
  void repeat_patch(std::int64_t line);
  void flush(CUstream stream);

 private:
  // Pinned memory, since a copy from any other may wait for the stream. It is read until its event has passed.
  struct Upload {
    std::span<std::int32_t> words;
    CUevent done = nullptr;
  };
  static constexpr std::size_t kUploadsInFlight = 4;

  Upload& next_upload(std::size_t words);
  void scatter(std::int64_t moves, CUstream stream) const;

  const Driver& driver_;
  Device device_;
  kernelgen_device tensor_device_;
  std::shared_ptr<LoadedOperator> copy_lines_;
  std::int64_t landing_lines_;
  std::int64_t total_lines_;
  CUdeviceptr base_ = 0;
  std::vector<std::int32_t> patch_words_;
  std::vector<std::int32_t> sources_;  // patches, counted from 0
  std::vector<std::int32_t> destinations_;
  std::array<Upload, kUploadsInFlight> uploads_;
  std::vector<void*> pinned_;  // outgrown pieces too, since freeing one may wait for the device
  std::size_t flushes_ = 0;
};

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
  std::int64_t size() const { return size_; }

  void restart() {
    std::fill_n(values_.begin(), size_, padding_);
    size_ = 0;
  }
  void push(std::int64_t value) { values_[size_++] = static_cast<Value>(value); }
  void skip_to(std::int64_t index) { size_ = index; }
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
