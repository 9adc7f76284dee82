#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/cache_folder.h"
#include "compiler/file_system.h"
#include "compiler/kernel_cache.h"

namespace kernelgen {

// The cache's folder. Thread-safe, and shared between processes with no lock: a file appears whole, by rename.
// A lookup never fails: whatever cannot be read or trusted is a miss.
class DiskCache {
 public:
  explicit DiskCache(const KernelCacheOptions& options);

  // The entry of the newest compiler build that the driver can load.
  std::optional<CompiledKernel> find_kernel(const Digest& key, const Target& target, int driver_version);
  std::optional<std::string> find_table(const Digest& key);
  std::vector<std::string> tuning_keys(const Digest& group);
  void use_tuning(const Digest& group, std::string_view key, const std::function<void(std::string_view)>& use);

  // Nothing is read back, since a network file system may hide a new file for a minute.
  void store_kernel(const CompiledKernel& kernel);
  void store_table(const Digest& key, std::string_view bytes);
  void store_tuning(const Digest& group, const Digest& key, std::string_view bytes);

  // For messages: the folder's path, or why there is none.
  std::string describe() const;

 private:
  std::vector<std::string> loadable_builds(const std::string& key, int driver_version);
  std::optional<std::string> read(const std::filesystem::path& file);
  void store(const std::filesystem::path& file, std::string_view bytes);
  void report_store_failure(std::string_view reason);
  void report_unusable_folder(std::string_view reason);

  std::optional<CacheFolder> folder_;
  FileSystem& files_;
  bool must_store_;
  Log log_;
  std::atomic<bool> folder_reported_ = false;
};

}  // namespace kernelgen
