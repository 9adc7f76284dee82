// Moves the contents of pages: from slot to slot, and between pages and the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/kv/pool.h"
#include "runtime/kv/upload_arena.h"
#include "templates/kv/pack_tables.cuh"

namespace kernelgen::kv {

// Slots: page * page_size + offset.
struct TokenMove {
  std::int32_t from;
  std::int32_t to;
};

// Everything passes through a staging buffer on the device, which kv_pack fills and empties. So the number of launches
// and copies follows the bytes, and not the pages or the layers.
//
// Only wait_for_saves() waits for the device. The caller has called Pool::use_stream(), and the stream is not being
// captured. Not thread-safe.
class Transfers {
 public:
  using Entry = kg::kv::PackEntry;

  // Takes a small staging buffer at once, since a sequence is often saved just when memory is full. The device's
  // context must be current.
  explicit Transfers(const Pool& pool);
  // The device must be idle.
  ~Transfers();
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;

  // Loads the kernel, which the first transfer does otherwise.
  void prepare();

  // Refuses a group with a tensor in which tokens have no rows of their own.
  void check_movable(int group) const;
  // A move's target may be an earlier move's source, but its source may not be an earlier move's target.
  void move_tokens(int group, std::span<const TokenMove> moves, CUstream stream);

  // The size of a page on the host. Rows past an entry's own are zeros there, and so is all padding.
  std::int64_t record_bytes(int group) const { return groups_[group].page.record_bytes(); }

  // Writes `header`, the records of each group's entries, and the checksum of all that. The header's size is a multiple
  // of 8.
  void save(std::span<const std::byte> header, std::span<const std::vector<Entry>> entries, std::byte* to,
            CUstream stream);
  // Lets the host read `memory`, if a save to it is still queued.
  void wait_for_saves(std::span<const std::byte> memory);
  void restore(const std::byte* records, std::span<const std::vector<Entry>> entries, CUstream stream);

 private:
  struct Layout {
    std::vector<kg::kv::PackPart> parts;

    void add(std::int64_t offset, std::int64_t row_bytes, std::int64_t rows);
    std::int64_t record_bytes() const { return std::int64_t{parts.back().end} * kg::kv::kPackVecBytes; }
  };
  struct Group {
    CUdeviceptr address = 0;
    std::int64_t page_count = 0;
    std::int64_t page_bytes = 0;
    Layout page;
    Layout token;
    std::string immovable;  // the first tensor without rows
  };
  // The side that has no entries is the host.
  struct Route {
    std::span<const Entry> from;
    std::span<const Entry> to;
    const std::byte* from_host = nullptr;
    std::byte* to_host = nullptr;
    std::int64_t first_word = -1;  // for the checksum
  };

  void add_tensor(const View& view);
  void grow_staging_for(std::int64_t bytes);
  void transfer(const Group& group, const Layout& layout, Route route, CUstream stream);
  void transfer_batch(const Group& group, const Layout& layout, const Route& route, CUstream stream);
  void launch(const Group& group, const Layout& layout, CUdeviceptr entries, CUdeviceptr task, std::int64_t bytes,
              CUstream stream) const;

  const Pool& pool_;
  const Driver& driver_;
  std::vector<Group> groups_;
  std::shared_ptr<LoadedOperator> pack_;
  std::unique_ptr<UploadArena> arena_;
  std::vector<std::byte> upload_;
  CUevent saved_ = nullptr;  // after the last save
  std::vector<std::span<const std::byte>> queued_saves_;
  CUdeviceptr reserve_ = 0;  // the small staging buffer, the checksum and the tables
  CUdeviceptr staging_ = 0;
  std::int64_t staging_bytes_;
};

// Of whole 64-bit words, as kv_pack sums them.
std::uint64_t checksum_of(std::span<const std::byte> bytes);

}  // namespace kernelgen::kv
