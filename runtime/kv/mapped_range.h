#pragma once

#include <cstdint>

#include "runtime/device.h"

namespace kernelgen::kv {

// Addresses that are reserved once, and backed by memory from their start on, a chunk at a time. Each chunk is an
// allocation of its own, so that it can be given back alone.
class MappedRange {
 public:
  // The least size of a chunk.
  static std::int64_t granularity(Device device);

  MappedRange(Device device, std::int64_t chunk_bytes, std::int64_t most_chunks);
  ~MappedRange();
  MappedRange(const MappedRange&) = delete;
  MappedRange& operator=(const MappedRange&) = delete;

  CUdeviceptr address() const { return address_; }
  std::int64_t chunks() const { return chunks_; }
  std::int64_t mapped_bytes() const { return chunks_ * chunk_bytes_; }

  // One that fails keeps the chunks that it had mapped by then.
  void grow_to(std::int64_t chunks);
  void shrink_to(std::int64_t chunks) noexcept;

 private:
  void map_next_chunk();

  const Driver& driver_;
  int ordinal_;
  std::int64_t chunk_bytes_;
  std::int64_t reserved_bytes_;
  CUdeviceptr address_ = 0;
  std::int64_t chunks_ = 0;
};

}  // namespace kernelgen::kv
