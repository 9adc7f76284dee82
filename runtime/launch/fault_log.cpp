#include "runtime/launch/fault_log.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <new>
#include <string>
#include <string_view>
#include <vector>

#include "support/error.h"
#include "templates/common/fault_record.cuh"

namespace kernelgen {
namespace {

using kg::Rule;

struct RuleText {
  Rule rule;
  std::string_view tensor;
  std::string_view reason;
};

constexpr std::string_view kOffsetsReason = "offsets cannot decrease, nor leave the rows that they cut up";
constexpr std::string_view kPageReason = "a query needs this entry, so it must be a page of the cache";
constexpr std::string_view kStateReason = "it must be a slot of state, or negative";
constexpr std::string_view kCopyReason = "it must be one of the pages, or negative";

constexpr auto kRuleTexts = std::to_array<RuleText>({
    {Rule::kQueryOffset, "cu_seqlens_q", kOffsetsReason},
    {Rule::kTokenOffset, "cu_seqlens", kOffsetsReason},
    {Rule::kKeyOffset, "cu_seqlens_k", kOffsetsReason},
    {Rule::kTreeTokens, "cu_seqlens_q", "tree_mask allows a sequence 64 new tokens"},
    {Rule::kSequenceLength, "seq_lens", "a length cannot be negative, nor more than a row of block_table holds"},
    {Rule::kPage, "block_table", kPageReason},
    {Rule::kCsrOffset, "kv_indptr", kOffsetsReason},
    {Rule::kCsrLength, "kv_indptr", "the sequence would have too many tokens"},
    {Rule::kCsrPage, "kv_indices", kPageReason},
    {Rule::kLastPageLength, "kv_last_page_len", "a last page holds from 1 to page_size tokens"},
    {Rule::kListedPosition, "indices", "a position must lie within the row's sequence"},
    {Rule::kPageOfInt32Slot, "block_table", "a slot must fit int32"},
    {Rule::kSlot, "slot_mapping", "it must be a slot of the cache, or negative"},
    {Rule::kRopePosition, "positions", "it must be a row of cos_sin"},
    {Rule::kSourcePage, "src", kCopyReason},
    {Rule::kTargetPage, "dst", kCopyReason},
    {Rule::kPackedPage, "entries", "it must be one of the pages"},
    {Rule::kPackedRows, "the end of entries", "an entry's rows must lie within its page"},
    {Rule::kPackTask, "task", "it must stay within the entries' records, and within packed"},
    {Rule::kStateSlot, "state_indices", kStateReason},
    {Rule::kWriteSlot, "write_indices", kStateReason},
    {Rule::kCheckpointSlot, "checkpoint_indices", kStateReason},
    {Rule::kAcceptedTokens, "num_accepted", "it runs from 1 to the width of state_indices"},
    {Rule::kDraftTokens, "cu_seqlens", "a sequence cannot have more tokens than a row of state_indices has slots"},
});

std::string text_of(const kg::FaultRecord& fault) {
  const auto* const text = std::ranges::find(kRuleTexts, fault.rule, &RuleText::rule);
  if (text == kRuleTexts.end()) fail(ErrorKind::kInternal, "a kernel recorded a fault of no known kind");
  const auto* const op = reinterpret_cast<const char*>(&fault.op);
  const auto [row, column] = fault.entry;
  return formatted(
      "an earlier launch of {} had wrong metadata, so its results are wrong: {}[{}] is {}, but must be {} {}; {}",
      std::string_view(op, strnlen(op, sizeof fault.op)), text->tensor,
      column == kg::kNoColumn ? std::to_string(row) : formatted("{}, {}", row, column), fault.value,
      fault.value < fault.bound ? "at least" : "at most", fault.bound, text->reason);
}

// Memory is pinned by the page, so the logs of a CUDA context share pages.
struct RecordPage {
  static constexpr std::size_t kBytes = 4096;
  using Records = std::array<kg::FaultRecord, kBytes / sizeof(kg::FaultRecord)>;

  Records* records = nullptr;
  CUdeviceptr device_address = 0;
  std::size_t used = 0;

  bool is_full() const { return records == nullptr || used == records->size(); }
};

struct RecordPages {
  ForkSafeMutex mutex;
  std::map<std::pair<const Driver*, std::uint64_t>, std::vector<RecordPage>> by_context;
};

// The process's own memory, unlike the driver's, can still be read once the CUDA context is gone. It is mapped as
// shared, or a write after a fork could move it away from the page that the GPU has. Null if the driver will not pin
// it, as under confidential computing.
void* registered_page(const Driver& driver) {
  void* const memory = ::mmap(nullptr, RecordPage::kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  if (driver.host_register(memory, RecordPage::kBytes, CU_MEMHOSTREGISTER_DEVICEMAP) == CUDA_SUCCESS) return memory;
  ::munmap(memory, RecordPage::kBytes);
  return nullptr;
}

RecordPage pinned_page(const Driver& driver) {
  constexpr std::string_view kAction = "pinning memory for the kernels' reports of wrong metadata";
  const RelaxedCapture relaxed(driver);
  void* memory = registered_page(driver);
  if (memory == nullptr) {
    driver.check(driver.host_allocate(&memory, RecordPage::kBytes, CU_MEMHOSTALLOC_DEVICEMAP), kAction);
  }
  RecordPage page{new (memory) RecordPage::Records{}};
  driver.check(driver.host_device_address(&page.device_address, memory, 0), kAction);
  return page;
}

}  // namespace

FaultLog::FaultLog(const Driver& driver, std::uint64_t context_id) : generation_(process_generation()) {
  auto& [mutex, pinned] = process_wide<RecordPages>();
  const std::lock_guard lock(mutex);
  std::vector<RecordPage>& pages = pinned[{&driver, context_id}];
  if (pages.empty() || pages.back().is_full()) pages.push_back(pinned_page(driver));
  RecordPage& page = pages.back();
  device_address_ = page.device_address + page.used * sizeof(kg::FaultRecord);
  record_ = &(*page.records)[page.used++];
  recorded_ = &record_->recorded;
  reported_ = &record_->reported;
}

void FaultLog::report() const {
  // Of the threads that see one fault, the first reports it.
  const std::lock_guard lock(process_wide<RecordPages>().mutex);
  const std::uint32_t recorded = std::atomic_ref(record_->recorded).load(std::memory_order_acquire);
  const std::atomic_ref reported(record_->reported);
  if (reported.load(std::memory_order_relaxed) == recorded) return;
  const std::string text = text_of(*record_);
  reported.store(recorded, std::memory_order_release);
  refuse("{}", text);
}

FaultLog FaultLogs::of(const Driver& driver, std::uint64_t context_id) {
  const std::lock_guard lock(mutex_);
  return logs_.try_emplace({&driver, context_id}, driver, context_id).first->second;
}

void FaultLogs::check() const {
  const std::lock_guard lock(mutex_);
  for (const auto& [context, log] : logs_) {
    if (!log.is_inherited()) log.check();
  }
}

}  // namespace kernelgen
