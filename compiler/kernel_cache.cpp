#include "compiler/kernel_cache.h"

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "compiler/compiler_build.h"
#include "compiler/disk_cache.h"
#include "compiler/layer_stack.h"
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
  explicit State(KernelCacheOptions chosen) : options(std::move(chosen)), disk(options), layers(options) {}

  // Slots are never removed: specs have closed sets of kernels, so their number is bounded.
  Slot& slot_for(const Digest& key) {
    const std::lock_guard lock(slots_mutex);
    return slots[key];
  }

  // Commands whose job is to fill the folder copy what the layers give them, or an export would lack it.
  bool copies_from_layers() const { return options.must_store && options.may_compile; }

  std::optional<CompiledKernel> find_stored(const Digest& key, const Target& target, int driver_version) {
    if (auto own = disk.find_kernel(key, target, driver_version)) return own;
    std::optional<CompiledKernel> kernel = layers.find_kernel(key, target, driver_version);
    if (kernel && copies_from_layers()) disk.store_kernel(*kernel);
    return kernel;
  }

  CompiledKernel compile_and_store(const KernelSource& source, const Target& target, int driver_version) {
    if (!options.may_compile) {
      fail(ErrorKind::kNotCached, "{} for {} is not in the kernel cache ({}{}), and compiling is switched off",
           source.name, target.name, disk.describe(), layers.description());
    }
    options.log.progress(formatted("compiling {} for {}", source.name, target.name));
    if (options.on_compile) options.on_compile(source.name, target);
    CompiledKernel kernel = compile_kernel(source, target, driver_version);
    ++compile_count;
    disk.store_kernel(kernel);
    return kernel;
  }

  KernelCacheOptions options;
  DiskCache disk;
  LayerStack layers;
  std::mutex slots_mutex;
  std::map<Digest, Slot> slots;
  std::atomic<std::uint64_t> hit_count = 0;
  std::atomic<std::uint64_t> miss_count = 0;
  std::atomic<std::uint64_t> compile_count = 0;
};

KernelCache::KernelCache(KernelCacheOptions options) : state_(std::make_unique<State>(std::move(options))) {}

KernelCache::~KernelCache() = default;

KernelCache::Found KernelCache::obtain(const KernelSource& source, const Target& target, int driver_version) {
  const Digest key = kernel_key(source, target);
  Slot& slot = state_->slot_for(key);
  const std::lock_guard lock(slot.mutex);
  if (slot.serves(driver_version)) {
    ++state_->hit_count;
    return {slot.kernel, KernelOrigin::kMemory};
  }
  if (auto stored = state_->find_stored(key, target, driver_version)) {
    ++state_->hit_count;
    slot.kernel = std::make_shared<const CompiledKernel>(std::move(*stored));
    return {slot.kernel, KernelOrigin::kDisk};
  }
  ++state_->miss_count;
  DiskCache::Turn turn = state_->disk.await_turn(source.name, key, target, driver_version);
  if (turn.stored_meanwhile) {
    slot.kernel = std::make_shared<const CompiledKernel>(std::move(*turn.stored_meanwhile));
    return {slot.kernel, KernelOrigin::kDisk};
  }
  slot.kernel = std::make_shared<const CompiledKernel>(state_->compile_and_store(source, target, driver_version));
  return {slot.kernel, KernelOrigin::kCompiled};
}

std::optional<std::string> KernelCache::read_table(const Digest& key) {
  if (auto own = state_->disk.find_table(key)) return own;
  std::optional<std::string> table = state_->layers.find_table(key);
  if (table && state_->copies_from_layers()) write_table(key, *table);
  return table;
}

void KernelCache::write_table(const Digest& key, std::string_view bytes) { state_->disk.store_table(key, bytes); }

std::vector<std::string> KernelCache::tuning_keys(const Digest& group) {
  std::set<std::string> keys;
  for (const std::string& key : state_->disk.tuning_keys(group)) keys.insert(key);
  for (const std::string& key : state_->layers.tuning_keys(group)) keys.insert(key);
  return {keys.begin(), keys.end()};
}

void KernelCache::read_tuning(const Digest& group, std::string_view key,
                              const std::function<void(std::string_view)>& use) {
  bool used = false;
  state_->disk.use_tuning(group, key, [&](std::string_view bytes) {
    use(bytes);
    used = true;
  });
  const std::optional<Digest> digest = digest_from_hex(key);
  if (used || !digest) return;
  const std::optional<std::string> result = state_->layers.find_tuning(group, *digest, use);
  if (result && state_->copies_from_layers()) write_tuning(group, *digest, *result);
}

void KernelCache::write_tuning(const Digest& group, const Digest& key, std::string_view bytes) {
  state_->disk.store_tuning(group, key, bytes);
}

CacheCounters KernelCache::counters() const { return {state_->hit_count, state_->miss_count, state_->compile_count}; }

}  // namespace kernelgen
