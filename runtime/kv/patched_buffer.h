#pragma once

#include <array>
#include <cstdint>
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

}  // namespace kernelgen::kv
