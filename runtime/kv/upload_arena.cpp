#include "runtime/kv/upload_arena.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace kernelgen::kv {

UploadArena::~UploadArena() {
  for (const Piece& piece : pieces_) {
    if (piece.read != nullptr) driver_.event_destroy(piece.read);
    driver_.host_free(piece.memory.data());
  }
}

void UploadArena::make_room(std::size_t bytes) {
  constexpr std::size_t kLeastBytes = 1 << 18;
  if (!pieces_.empty() && filled_ + bytes <= pieces_.back().memory.size()) return;
  const auto idle = std::ranges::find_if(pieces_, [&](const Piece& piece) {
    return piece.memory.size() >= bytes && (piece.read == nullptr || driver_.event_query(piece.read) == CUDA_SUCCESS);
  });
  if (idle != pieces_.end()) {
    std::swap(*idle, pieces_.back());
  } else {
    const std::size_t capacity = std::bit_ceil(std::max(bytes, kLeastBytes));
    void* memory = nullptr;
    driver_.check(driver_.host_allocate(&memory, capacity, 0), "pinning memory for a list of pages");
    pieces_.push_back({{static_cast<std::byte*>(memory), capacity}});
  }
  filled_ = 0;
}

void UploadArena::upload(CUdeviceptr to, std::span<const std::byte> bytes, CUstream stream) {
  constexpr std::string_view kAction = "uploading a list of pages";
  make_room(bytes.size());
  Piece& piece = pieces_.back();
  if (piece.read == nullptr) driver_.check(driver_.event_create(&piece.read, CU_EVENT_DISABLE_TIMING), kAction);
  std::byte* const pinned = piece.memory.data() + filled_;
  std::ranges::copy(bytes, pinned);
  filled_ += bytes.size();
  driver_.check(driver_.copy_to_device_async(to, pinned, bytes.size(), stream), kAction);
  driver_.check(driver_.event_record(piece.read, stream), kAction);
}

}  // namespace kernelgen::kv
