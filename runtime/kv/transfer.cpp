#include "runtime/kv/transfer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <future>

#include "runtime/launch/loaded_operator.h"
#include "specs/shape_check.h"

namespace kernelgen::kv {
namespace {

using kg::kv::kPackVecBytes;
using kg::kv::PackPart;
using kg::kv::PackTask;

constexpr std::string_view kAction = "moving the contents of pages";

constexpr std::int64_t kSmallStagingBytes = 1 << 20;
constexpr std::int64_t kLargeStagingBytes = 32 << 20;
constexpr std::int64_t kWordBytes = sizeof(std::uint64_t);
// Offsets in the reserve.
constexpr std::int64_t kChecksumOffset = kSmallStagingBytes;
constexpr std::int64_t kTablesOffset = kChecksumOffset + 256;

// A batch has one upload of tables. A chunk of it is what the staging buffer holds.
constexpr std::int64_t kBatchEntries = 1 << 15;
constexpr std::int64_t kBatchChunks = ceil_div(kMaxCount, kSmallStagingBytes);  // enough for any one record

}  // namespace

// The numbers fit unless the page is too large for transfer(), which refuses it.
void Transfers::Layout::add(std::int64_t offset, std::int64_t row_bytes, std::int64_t rows) {
  const std::int64_t end = (parts.empty() ? 0 : parts.back().end) + ceil_div(rows * row_bytes, kPackVecBytes);
  parts.push_back({static_cast<int>(offset), static_cast<int>(row_bytes), static_cast<int>(rows * row_bytes),
                   static_cast<int>(std::min(end, kMaxCount))});
}

Transfers::Transfers(const Pool& pool)
    : pool_(pool),
      driver_(*pool.device().driver),
      groups_(pool.group_count()),
      arena_(std::make_unique<UploadArena>(driver_)),
      staging_bytes_(kSmallStagingBytes) {
  std::size_t most_parts = 0;
  for (int layer = 0; layer < pool.layer_count(); ++layer) {
    if (pool.is_shared(layer)) continue;
    const NamedViews& views = pool.tensors(layer);
    Group& group = groups_[pool.group_of(layer)];
    const auto address_of = [](const auto& named) { return reinterpret_cast<CUdeviceptr>(named.second.get()->data); };
    if (group.address == 0) group.address = address_of(*std::ranges::min_element(views, {}, address_of));
    for (const auto& [name, view] : views) add_tensor(view);
    most_parts = std::max(most_parts, group.page.parts.size());
  }
  const std::size_t bytes = kTablesOffset + most_parts * sizeof(PackPart) +
                            2 * (kBatchChunks * sizeof(PackTask) + kBatchEntries * sizeof(Entry));
  check_allocation(driver_, driver_.memory_allocate(&reserve_, bytes), "allocating the cache's staging buffer");
  staging_ = reserve_;
}

Transfers::~Transfers() {
  try {
    const DeviceScope scope(pool_.device());
    arena_.reset();
    if (saved_ != nullptr) driver_.event_destroy(saved_);
    if (staging_ != reserve_) driver_.memory_free(staging_);
    driver_.memory_free(reserve_);
  } catch (const Error&) {  // NOLINT(*-empty-catch): a driver that has shut down holds nothing any more
  }
}

void Transfers::add_tensor(const View& view) {
  const kernelgen_tensor& tensor = *view.get();
  const Origin& origin = view.origin();
  Group& group = groups_[origin.group];
  const std::int64_t element_bytes = tensor.dtype.bits / 8;
  group.page_count = tensor.shape[0];
  group.page_bytes = tensor.strides[0] * element_bytes;
  const std::int64_t bytes = tensor.shape[1] * tensor.strides[1] * element_bytes;
  const std::int64_t page_size = pool_.page_size();

  auto offset = static_cast<std::int64_t>(reinterpret_cast<CUdeviceptr>(tensor.data) - group.address);
  const auto add_rows = [&](std::int64_t row_bytes) {
    group.page.add(offset, row_bytes, page_size);
    group.token.add(offset, row_bytes, 1);
    offset += page_size * row_bytes;
  };
  const bool paged = !pool_.retention(origin.group).recurrent;
  if (paged && origin.name == "index_cache" && tensor.ndim == 2 && bytes == page_size * IndexFormat::kTokenBytes) {
    add_rows(IndexFormat::kHeadDim);
    add_rows(IndexFormat::kTokenBytes - IndexFormat::kHeadDim);
  } else if (paged && (tensor.shape[1] == page_size || page_size == 1)) {
    add_rows(bytes / page_size);
  } else {
    group.page.add(offset, bytes, 1);
    if (group.immovable.empty()) group.immovable = formatted("{} of layer {}", origin.name, origin.layer);
  }
}

void Transfers::prepare() {
  if (pack_) return;
  const DeviceScope scope(pool_.device());
  const RelaxedCapture relaxed(driver_);
  auto pack = pool_.engine().load(parse_spec(R"({"op": "kv_pack"})"));
  pack->prepare(pool_.tensor_device());
  arena_->make_room(0);
  pack_ = std::move(pack);
}

void Transfers::check_movable(int group) const {
  if (groups_[group].immovable.empty()) return;
  refuse("a tree's tokens cannot be moved in {}: the first dimension of its pages is not the page_size, {}",
         groups_[group].immovable, pool_.page_size());
}

void Transfers::move_tokens(int group, std::span<const TokenMove> moves, CUstream stream) {
  check_movable(group);
  if (moves.empty()) return;
  const auto page_size = static_cast<int>(pool_.page_size());
  std::vector<Entry> entries(2 * moves.size());
  for (std::size_t index = 0; index < moves.size(); ++index) {
    const auto [from, to] = moves[index];
    entries[index] = {from / page_size, from % page_size, 1};
    entries[moves.size() + index] = {to / page_size, to % page_size, 1};
  }
  const std::span all(entries);
  transfer(groups_[group], groups_[group].token, {all.first(moves.size()), all.last(moves.size())}, stream);
}

// The header goes by way of the device too, since earlier work on the stream may still be reading the memory.
void Transfers::save(std::span<const std::byte> header, std::span<const std::vector<Entry>> entries, std::byte* to,
                     CUstream stream) {
  prepare();
  const DeviceScope scope(pool_.device());
  const RelaxedCapture relaxed(driver_);
  if (saved_ == nullptr) driver_.check(driver_.event_create(&saved_, CU_EVENT_DISABLE_TIMING), kAction);
  if (!queued_saves_.empty() && driver_.event_query(saved_) == CUDA_SUCCESS) queued_saves_.clear();
  const std::uint64_t header_checksum = checksum_of(header);
  arena_->upload(reserve_ + kChecksumOffset, std::as_bytes(std::span(&header_checksum, 1)), stream);
  std::int64_t written = 0;
  while (written < std::ssize(header)) {
    const std::span piece = header.subspan(written, std::min(std::ssize(header) - written, kSmallStagingBytes));
    arena_->upload(reserve_, piece, stream);
    driver_.check(driver_.copy_to_host_async(to + written, reserve_, piece.size(), stream), kAction);
    written += std::ssize(piece);
  }
  for (int group = 0; group < pool_.group_count(); ++group) {
    const Route route{.from = entries[group], .to_host = to + written, .first_word = written / kWordBytes};
    transfer(groups_[group], groups_[group].page, route, stream);
    written += std::ssize(entries[group]) * record_bytes(group);
  }
  driver_.check(driver_.copy_to_host_async(to + written, reserve_ + kChecksumOffset, kWordBytes, stream), kAction);
  driver_.check(driver_.event_record(saved_, stream), kAction);
  queued_saves_.emplace_back(to, written + kWordBytes);
}

void Transfers::wait_for_saves(std::span<const std::byte> memory) {
  const auto overlaps = [&](std::span<const std::byte> saved) {
    return std::less()(saved.data(), std::to_address(memory.end())) &&
           std::less()(memory.data(), std::to_address(saved.end()));
  };
  if (std::ranges::none_of(queued_saves_, overlaps)) return;
  const DeviceScope scope(pool_.device());
  const RelaxedCapture relaxed(driver_);
  driver_.check(driver_.event_synchronize(saved_), "waiting for a sequence to be saved");
  queued_saves_.clear();
}

void Transfers::restore(const std::byte* records, std::span<const std::vector<Entry>> entries, CUstream stream) {
  for (int group = 0; group < pool_.group_count(); ++group) {
    transfer(groups_[group], groups_[group].page, {.to = entries[group], .from_host = records}, stream);
    records += std::ssize(entries[group]) * record_bytes(group);
  }
}

// On a full device the small buffer serves, with more chunks.
void Transfers::grow_staging_for(std::int64_t bytes) {
  if (bytes <= staging_bytes_ || staging_ != reserve_) return;
  CUdeviceptr large = 0;
  if (driver_.memory_allocate(&large, kLargeStagingBytes) != CUDA_SUCCESS) return;
  staging_ = large;
  staging_bytes_ = kLargeStagingBytes;
}

void Transfers::transfer(const Group& group, const Layout& layout, Route route, CUstream stream) {
  const std::int64_t record_bytes = layout.record_bytes();
  if (group.page_bytes > kMaxCount || record_bytes > kMaxCount) {
    refuse("a page of {} bytes is too large to move; {} is the most", group.page_bytes, kMaxCount);
  }
  prepare();
  const DeviceScope scope(pool_.device());
  const RelaxedCapture relaxed(driver_);
  grow_staging_for(std::max(std::ssize(route.from), std::ssize(route.to)) * record_bytes);
  const std::size_t most_entries = std::min(kBatchChunks * staging_bytes_ / record_bytes, kBatchEntries);
  const auto take_batch = [&](std::span<const Entry>& entries) {
    const std::span batch = entries.first(std::min(entries.size(), most_entries));
    entries = entries.subspan(batch.size());
    return batch;
  };
  for (std::int64_t done = 0; !route.from.empty() || !route.to.empty();
       done += static_cast<std::int64_t>(most_entries) * record_bytes) {
    Route batch{take_batch(route.from), take_batch(route.to)};
    if (route.from_host != nullptr) batch.from_host = route.from_host + done;
    if (route.to_host != nullptr) batch.to_host = route.to_host + done;
    if (route.first_word >= 0) batch.first_word = route.first_word + done / kWordBytes;
    transfer_batch(group, layout, batch, stream);
  }
}

void Transfers::transfer_batch(const Group& group, const Layout& layout, const Route& route, CUstream stream) {
  const std::int64_t bytes = std::max(std::ssize(route.from), std::ssize(route.to)) * layout.record_bytes();
  upload_.clear();
  const auto add_table = [&](const auto& values) {
    const CUdeviceptr address = reserve_ + kTablesOffset + upload_.size();
    const auto added = std::as_bytes(std::span(values));
    upload_.insert(upload_.end(), added.begin(), added.end());
    return address;
  };
  add_table(layout.parts);
  std::vector<CUdeviceptr> tasks;  // of each chunk: one that packs, and after it one that unpacks
  for (std::int64_t done = 0; done < bytes; done += staging_bytes_) {
    const std::int64_t first = done / kPackVecBytes;
    const std::int64_t vecs = std::min(bytes - done, staging_bytes_) / kPackVecBytes;
    const std::int64_t first_word = route.first_word < 0 ? -1 : route.first_word + done / kWordBytes;
    tasks.push_back(add_table(std::array{PackTask{first, vecs, 0, first_word}, PackTask{first, vecs, 1, -1}}));
  }
  const CUdeviceptr from = add_table(route.from);
  const CUdeviceptr to = add_table(route.to);
  arena_->upload(reserve_ + kTablesOffset, upload_, stream);

  for (std::int64_t done = 0; done < bytes; done += staging_bytes_) {
    const CUdeviceptr task = tasks[done / staging_bytes_];
    const std::int64_t chunk = std::min(bytes - done, staging_bytes_);
    if (route.from.empty()) {
      driver_.check(driver_.copy_to_device_async(staging_, route.from_host + done, chunk, stream), kAction);
    } else {
      launch(group, layout, from, task, chunk, stream);
    }
    if (route.to.empty()) {
      driver_.check(driver_.copy_to_host_async(route.to_host + done, staging_, chunk, stream), kAction);
    } else {
      launch(group, layout, to, task + sizeof(PackTask), chunk, stream);
    }
  }
}

// The task says how much of each tensor counts, so a few shapes serve, and make few launch blocks.
void Transfers::launch(const Group& group, const Layout& layout, CUdeviceptr entries, CUdeviceptr task,
                       std::int64_t bytes, CUstream stream) const {
  const kernelgen_device device = pool_.tensor_device();
  const auto packed_bytes =
      static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(std::max<std::int64_t>(bytes, 1 << 16)));
  const View pages(device, group.address, DType::kUint8, {group.page_count, group.page_bytes}, group.page_bytes);
  const View entry_rows(device, entries, DType::kInt32, {kBatchEntries, 3}, sizeof(Entry));
  const View parts(device, reserve_ + kTablesOffset, DType::kInt32, {std::ssize(layout.parts), 4}, sizeof(PackPart));
  const View task_words(device, task, DType::kInt64, {4}, kWordBytes);
  const View packed(device, staging_, DType::kUint8, {packed_bytes}, 1);
  const View checksum(device, reserve_ + kChecksumOffset, DType::kUint8, {kWordBytes}, 1);
  const std::array<kernelgen_argument, 6> arguments = {{{"pages", pages.get()},
                                                        {"entries", entry_rows.get()},
                                                        {"parts", parts.get()},
                                                        {"task", task_words.get()},
                                                        {"packed", packed.get()},
                                                        {"checksum", checksum.get()}}};
  pack_->launch({sizeof(kernelgen_call), arguments.data(), arguments.size(), stream});
}

std::uint64_t checksum_of(std::span<const std::byte> bytes) {
  constexpr std::int64_t kLeastThreadWords = 1 << 19;
  constexpr std::int64_t kMostThreads = 8;
  const std::int64_t words = std::ssize(bytes) / kWordBytes;
  const std::int64_t threads = std::clamp<std::int64_t>(words / kLeastThreadWords, 1, kMostThreads);
  const auto sum_of_share = [=](std::int64_t share) {
    std::uint64_t sum = 0;
    for (std::int64_t index = words * share / threads, end = words * (share + 1) / threads; index < end; ++index) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes.data() + index * kWordBytes, sizeof word);
      sum += kg::kv::checksum_term(word, index);
    }
    return sum;
  };
  // One core is several times slower than the bus. A share that gets no thread is deferred to this one.
  std::vector<std::future<std::uint64_t>> others;
  for (std::int64_t share = 1; share < threads; ++share) {
    others.push_back(std::async(std::launch::async | std::launch::deferred, sum_of_share, share));
  }
  std::uint64_t sum = sum_of_share(0);
  for (auto& other : others) sum += other.get();
  return sum;
}

}  // namespace kernelgen::kv
