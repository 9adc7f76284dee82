#include "compiler/kernel_cache.h"

#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "compiler/compiler_build.h"
#include "compiler/disk_cache.h"
#include "compiler/nvrtc.h"
#include "support/error.h"

namespace kernelgen {
namespace {

// A kernel's place in memory. Its lock is held while it is read from disk or compiled, so only the threads that want
// this kernel wait.
struct Slot {
  std::mutex mutex;
  std::shared_ptr<const CompiledKernel> kernel;

  bool serves(int driver_version) const {
    return kernel && driver_loads(driver_version, CompilerBuild::parse(kernel->compiler_build).value().major);
  }
};

}  // namespace

struct KernelCache::State {
  explicit State(KernelCacheOptions chosen) : options(std::move(chosen)), disk(options) {}

  // Slots are never removed: specs have closed sets of kernels, so their number is bounded.
  Slot& slot_for(const Digest& key) {
    const std::lock_guard lock(slots_mutex);
    return slots[key];
  }

  CompiledKernel compile_and_store(const KernelSource& source, const Target& target, int driver_version) {
    if (!options.may_compile) {
      fail(ErrorKind::kNotCached, "{} for {} is not in the kernel cache ({}), and compiling is switched off",
           source.name, target.name, disk.describe());
    }
    options.log.progress(formatted("compiling {} for {}", source.name, target.name));
    CompiledKernel kernel = compile_kernel(source, target, driver_version);
    ++compile_count;
    disk.store_kernel(kernel);
    return kernel;
  }

  KernelCacheOptions options;
  DiskCache disk;
  std::mutex slots_mutex;
  std::map<Digest, Slot> slots;
  std::atomic<std::uint64_t> compile_count = 0;
};

KernelCache::KernelCache(KernelCacheOptions options) : state_(std::make_unique<State>(std::move(options))) {}

KernelCache::~KernelCache() = default;

KernelCache::Found KernelCache::obtain(const KernelSource& source, const Target& target, int driver_version) {
  const Digest key = kernel_key(source, target);
  Slot& slot = state_->slot_for(key);
  const std::lock_guard lock(slot.mutex);
  if (slot.serves(driver_version)) return {slot.kernel, KernelOrigin::kMemory};
  if (auto stored = state_->disk.find_kernel(key, target, driver_version)) {
    slot.kernel = std::make_shared<const CompiledKernel>(std::move(*stored));
    return {slot.kernel, KernelOrigin::kDisk};
  }
  DiskCache::Turn turn = state_->disk.await_turn(source.name, key, target, driver_version);
  if (turn.stored_meanwhile) {
    slot.kernel = std::make_shared<const CompiledKernel>(std::move(*turn.stored_meanwhile));
    return {slot.kernel, KernelOrigin::kDisk};
  }
  slot.kernel = std::make_shared<const CompiledKernel>(state_->compile_and_store(source, target, driver_version));
  return {slot.kernel, KernelOrigin::kCompiled};
}

std::optional<std::string> KernelCache::read_table(const Digest& key) { return state_->disk.find_table(key); }

void KernelCache::write_table(const Digest& key, std::string_view bytes) { state_->disk.store_table(key, bytes); }

std::vector<std::string> KernelCache::tuning_keys(const Digest& group) { return state_->disk.tuning_keys(group); }

void KernelCache::read_tuning(const Digest& group, std::string_view key,
                              const std::function<void(std::string_view)>& use) {
  state_->disk.use_tuning(group, key, use);
}

void KernelCache::write_tuning(const Digest& group, const Digest& key, std::string_view bytes) {
  state_->disk.store_tuning(group, key, bytes);
}

std::uint64_t KernelCache::compile_count() const { return state_->compile_count; }

}  // namespace kernelgen
