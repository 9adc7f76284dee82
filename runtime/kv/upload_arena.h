#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "runtime/driver/driver.h"

namespace kernelgen::kv {

// Pinned memory that uploads are queued from. It grows rather than wait for the device. The device's context must be
// current.
class UploadArena {
 public:
  explicit UploadArena(const Driver& driver) : driver_(driver) {}
  ~UploadArena();
  UploadArena(const UploadArena&) = delete;
  UploadArena& operator=(const UploadArena&) = delete;

  void make_room(std::size_t bytes);
  void upload(CUdeviceptr to, std::span<const std::byte> bytes, CUstream stream);

 private:
  struct Piece {
    std::span<std::byte> memory;
    CUevent read = nullptr;  // after the last upload from it
  };

  const Driver& driver_;
  std::vector<Piece> pieces_;  // the last is being filled
  std::size_t filled_ = 0;
};

}  // namespace kernelgen::kv
