#include "runtime/launch_table.h"

#include <utility>

#include "support/error.h"

namespace kernelgen {
namespace {

Digest table_key(const TunedSpec& tuned, std::span<const GeneratedKernel> kernels) {
  ByteWriter identity;
  identity.put(kPlannerVersion);
  tuned.tuning().write(identity);
  for (const GeneratedKernel& kernel : kernels) identity.put(kernel_key(kernel.source, tuned.target()));
  return digest_of({tuned.spec().canonical, identity.bytes()});
}

}  // namespace

LaunchTable::LaunchTable(KernelCache& cache, const TunedSpec& tuned, std::span<const GeneratedKernel> kernels)
    : cache_(cache), key_(table_key(tuned, kernels)) {
  const std::string bytes = cache.read_table(key_).value_or("");
  try {
    for (ByteReader reader(bytes); !reader.at_end() && entries_.size() < kCapacity;) {
      const int sm_count = reader.get<int>();
      const std::string_view shape = reader.get_string();
      entries_.push_back({sm_count, std::string(shape), quick_hash(shape),
                          LaunchBlock::read(reader, kernels.size(), tuned.spec().signature.size())});
    }
  } catch (const Error&) {
    entries_.clear();
  }
}

const LaunchBlock* LaunchTable::find(int sm_count, std::string_view shape) const {
  if (entries_.empty()) return nullptr;
  const std::uint64_t hash = quick_hash(shape);
  for (const Entry& entry : entries_) {
    if (entry.shape_hash == hash && entry.sm_count == sm_count && entry.shape == shape) return &entry.block;
  }
  return nullptr;
}

void LaunchTable::store(int sm_count, std::string_view shape, LaunchBlock block) {
  if (find(sm_count, shape) != nullptr) return;
  if (entries_.size() == kCapacity) entries_.erase(entries_.begin());
  entries_.push_back({sm_count, std::string(shape), quick_hash(shape), std::move(block)});
  ByteWriter writer;
  for (const Entry& entry : entries_) {
    writer.put(entry.sm_count);
    writer.put_string(entry.shape);
    entry.block.write(writer);
  }
  cache_.write_table(key_, writer.bytes());
}

}  // namespace kernelgen
