#include "runtime/kv/patched_buffer.h"

#include <bit>
#include <nlohmann/json.hpp>

#include "runtime/api/dlpack_dtype.h"
#include "runtime/launch/loaded_operator.h"
#include "specs/shape_check.h"

namespace kernelgen::kv {
namespace {

constexpr std::string_view kAction = "uploading a step's metadata";

// Few sizes make few launch blocks.
std::int64_t padded_moves(std::int64_t moves) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::max(moves, PatchedBuffer::kLineWords)));
}

// An upload holds the moves' sources, their destinations, and then the patches.
std::int64_t index_lines(std::int64_t moves) { return 2 * moves / PatchedBuffer::kLineWords; }

}  // namespace

PatchedBuffer::PatchedBuffer(const Pool& pool, std::int64_t lines, std::int64_t most_patches)
    : driver_(*pool.device().driver),
      device_(pool.device()),
      tensor_device_(pool.tensor_device()),
      copy_lines_(
          pool.engine().load(parse_spec(nlohmann::json{{"op", "kv_copy_pages"}, {"page_bytes", kLineBytes}}.dump()))),
      landing_lines_(index_lines(padded_moves(2 * most_patches)) + most_patches),
      total_lines_(landing_lines_ + lines) {
  if (total_lines_ > kMaxCount) {
    refuse("the cache's maxima need {} bytes of tables, but {} is the most", total_lines_ * kLineBytes,
           kMaxCount * kLineBytes);
  }
  copy_lines_->prepare(tensor_device_);
  check_allocation(driver_, driver_.memory_allocate(&base_, total_lines_ * kLineBytes),
                   formatted("allocating {} bytes of block tables", total_lines_ * kLineBytes));
}

PatchedBuffer::~PatchedBuffer() {
  try {
    const DeviceScope scope(device_);
    for (const Upload& upload : uploads_) {
      if (upload.done != nullptr) driver_.event_destroy(upload.done);
    }
    for (void* memory : pinned_) driver_.host_free(memory);
    driver_.memory_free(base_);
  } catch (const Error&) {  // NOLINT(*-empty-catch): a driver that has shut down holds nothing any more
  }
}

void PatchedBuffer::discard_patches() {
  patch_words_.clear();
  sources_.clear();
  destinations_.clear();
}

void PatchedBuffer::patch(std::int64_t line, const Line& words) {
  patch_words_.insert(patch_words_.end(), words.begin(), words.end());
  repeat_patch(line);
}

void PatchedBuffer::repeat_patch(std::int64_t line) {
  sources_.push_back(static_cast<std::int32_t>(std::ssize(patch_words_) / kLineWords - 1));
  destinations_.push_back(static_cast<std::int32_t>(landing_lines_ + line));
}

PatchedBuffer::Upload& PatchedBuffer::next_upload(std::size_t words) {
  constexpr std::size_t kLeastWords = 1 << 14;
  const RelaxedCapture relaxed(driver_);
  Upload& upload = uploads_[flushes_++ % kUploadsInFlight];
  driver_.check(upload.done != nullptr ? driver_.event_synchronize(upload.done)
                                       : driver_.event_create(&upload.done, CU_EVENT_DISABLE_TIMING),
                kAction);
  if (upload.words.size() < words) {
    const std::size_t capacity = std::bit_ceil(std::max(words, kLeastWords));
    void* memory = nullptr;
    driver_.check(driver_.host_allocate(&memory, capacity * sizeof(std::int32_t), 0),
                  "pinning memory for a step's metadata");
    pinned_.push_back(memory);
    upload.words = {static_cast<std::int32_t*>(memory), capacity};
  }
  return upload;
}

void PatchedBuffer::flush(CUstream stream) {
  if (sources_.empty()) return;
  const std::int64_t moves = padded_moves(std::ssize(sources_));
  const std::size_t size = 2 * moves + patch_words_.size();
  const auto [space, done] = next_upload(size);
  const std::span words = space.first(size);
  std::fill_n(words.begin(), 2 * moves, kNoPage);
  for (std::int64_t move = 0; move < std::ssize(sources_); ++move) {
    words[move] = sources_[move];
    words[moves + move] = static_cast<std::int32_t>(destinations_[move] - index_lines(moves));
  }
  std::ranges::copy(patch_words_, words.begin() + 2 * moves);
  driver_.check(driver_.copy_to_device_async(base_, words.data(), words.size_bytes(), stream), kAction);
  driver_.check(driver_.event_record(done, stream), kAction);
  scatter(moves, stream);
}

// The lines are numbered from the first patch on, so that they do not overlap the lists of moves.
void PatchedBuffer::scatter(std::int64_t moves, CUstream stream) const {
  constexpr std::int64_t kWordBytes = sizeof(std::int32_t);
  // A View would allocate, in every step.
  const auto dense = [&](CUdeviceptr address, DType dtype, std::span<std::int64_t> sizes) {
    return kernelgen_tensor{.data = reinterpret_cast<void*>(address),  // NOLINT(*-no-int-to-ptr)
                            .device = tensor_device_,
                            .ndim = static_cast<std::int32_t>(sizes.size()),
                            .dtype = dlpack_dtype(dtype),
                            .shape = sizes.data()};
  };
  std::array move_sizes = {moves};
  std::array line_sizes = {total_lines_ - index_lines(moves), kLineBytes};
  const kernelgen_tensor sources = dense(base_, DType::kInt32, move_sizes);
  const kernelgen_tensor destinations = dense(base_ + moves * kWordBytes, DType::kInt32, move_sizes);
  const kernelgen_tensor lines = dense(base_ + index_lines(moves) * kLineBytes, DType::kUint8, line_sizes);
  const std::array<kernelgen_argument, 3> arguments = {{{"pages", &lines}, {"src", &sources}, {"dst", &destinations}}};
  copy_lines_->launch({sizeof(kernelgen_call), arguments.data(), arguments.size(), stream});
}

}  // namespace kernelgen::kv
