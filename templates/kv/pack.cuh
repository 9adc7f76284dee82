// Gathers rows of scattered pages into a dense stream of records, or scatters them back. Each warp takes a stretch of
// the stream, and walks through the parts that it crosses.
#pragma once

#include "common/audit.cuh"
#include "kv/pack_tables.cuh"
#include "kv/params.cuh"

namespace kg::kv {

static_assert(kPackVecBytes == kVecBytes);

struct alignas(16) WordPair {
  u64 low;
  u64 high;
};

// A part's bytes within a page. They need not be aligned, and what follows them may be another sequence's.
struct PageRun {
  u64 address;
  u32 bytes;

  bool has_aligned_vec(u32 offset) const { return address % kVecBytes == 0 && u64{offset} + kVecBytes <= bytes; }
  int bytes_from(u32 offset) const { return offset < bytes ? smaller<u32>(bytes - offset, kVecBytes) : 0; }
  unsigned char& byte(u32 offset) const { return *reinterpret_cast<unsigned char*>(address + offset); }

  WordPair load(u32 offset) const {
    if (has_aligned_vec(offset)) return load_global<WordPair>(address + offset);
    WordPair words{};
#pragma unroll 1
    for (int index = bytes_from(offset) - 1; index >= 0; --index) {
      words = {words.low << 8 | byte(offset + index), words.high << 8 | words.low >> 56};
    }
    return words;
  }

  void store(u32 offset, WordPair words) const {
    if (has_aligned_vec(offset)) return store_global(address + offset, words);
#pragma unroll 1
    for (int index = 0; index < bytes_from(offset); ++index) {
      byte(offset + index) = static_cast<unsigned char>(words.low);
      words = {words.low >> 8 | words.high << 56, words.high >> 8};
    }
  }
};

inline u32 part_end(const PackParams& params, int part) { return part < 0 ? 0 : read_index(params.parts.row(part), 3); }

inline void report(const PackParams& params, Rule rule, Entry entry, i64 value, i64 bound) {
  if (lane_index() == 0) record_fault(params.faults, rule, entry, value, bound);
}

// It is empty if the metadata is wrong.
inline PageRun find_run(const PackParams& params, int entry, int part) {
  const auto of_entry = [&](int column) -> u32 { return read_index(params.entries.row(entry), column); };
  const auto of_part = [&](int column) -> u32 { return read_index(params.parts.row(part), column); };
  const u32 page = of_entry(0);
  if (page >= params.page_count) {
    report(params, Rule::kPackedPage, {entry, 0}, static_cast<int>(page), params.page_count - 1);
    return {};
  }
  const u64 row_bytes = of_part(1);
  const u64 start = of_part(0) + of_entry(1) * row_bytes;
  const u32 bytes = smaller<u64>(of_entry(2) * row_bytes, of_part(2));
  if (start + bytes > params.page_bytes) {
    report(params, Rule::kPackedRows, {entry}, start + bytes, params.page_bytes);
    return {};
  }
  return {params.pages.row(page) + start, bytes};
}

template <class Config>
void pack(const PackParams& params) {
  const auto of_task = [&](int index) { return read_constant<u64>(params.task, index); };
  const PackTask task{static_cast<i64>(of_task(0)), static_cast<i64>(of_task(1)), static_cast<i64>(of_task(2)),
                      static_cast<i64>(of_task(3))};
  const u32 record_vecs = part_end(params, params.part_count - 1);
  const i64 stream_vecs = i64{params.entry_count} * record_vecs;
  const i64 first = clamped<i64>(task.first, 0, stream_vecs);
  const int vecs = clamped<i64>(task.vecs, 0, smaller<i64>(params.packed_vecs, stream_vecs - first));
  int vec = blockIdx.x * kPackBlockVecs + warp_index() * kPackWarpVecs;
  if (vec == 0 && first != task.first) report(params, Rule::kPackTask, {0}, task.first, first);
  if (vec == 0 && vecs != task.vecs) report(params, Rule::kPackTask, {1}, task.vecs, vecs);
  const int warp_end = smaller(vec + kPackWarpVecs, vecs);
  if (vec >= warp_end) return;

  int entry = static_cast<u64>(first + vec) / record_vecs;
  u32 in_record = first + vec - i64{entry} * record_vecs;
  int part = last_index_where(params.part_count, [&](int index) { return part_end(params, index - 1) <= in_record; });
  u64 checksum = 0;
  while (vec < warp_end) {
    const u32 end = clamped(part_end(params, part), in_record, record_vecs);
    const int count = smaller<u32>(end - in_record, warp_end - vec);
    const u32 in_part = in_record - part_end(params, part - 1);
    const PageRun run = find_run(params, entry, part);
#pragma unroll 1
    for (int own = lane_index(); own < count; own += kWarpSize) {
      const u32 offset = (in_part + own) * kVecBytes;
      if (task.unpacks != 0) {
        run.store(offset, load_global<WordPair>(params.packed, vec + own));
        continue;
      }
      const WordPair words = run.load(offset);
      store_global(params.packed, vec + own, words);
      const u64 index = task.first_word + 2 * (vec + own);
      if (task.first_word >= 0) checksum += checksum_term(words.low, index) + checksum_term(words.high, index + 1);
    }
    vec += count;
    in_record += count;
    if (++part == params.part_count) {
      ++entry;
      in_record = part = 0;
    }
  }
  if (task.unpacks != 0 || task.first_word < 0) return;
  checksum = sum_across<kWarpSize>(checksum);
  if (lane_index() == 0) atomicAdd(reinterpret_cast<u64*>(params.checksum), checksum);
}

}  // namespace kg::kv
