#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kernelgen {

// Every file operation of the cache, so that tests can inject faults. Thread-safe. A failure is an Error that names
// the path and the reason.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  // The names in a folder, in no order; none if there is no such folder.
  virtual std::vector<std::string> list(const std::filesystem::path& folder) = 0;

  // Nullopt if there is no such file.
  virtual std::optional<std::string> read(const std::filesystem::path& file) = 0;

  // Makes the folder and those above it that are missing, with `permissions` less the umask.
  virtual void make_folder(const std::filesystem::path& folder, std::filesystem::perms permissions) = 0;

  // Others see the old file or the whole new one.
  virtual void publish(const std::filesystem::path& file, std::string_view bytes) = 0;
};

FileSystem& local_file_system();

}  // namespace kernelgen
