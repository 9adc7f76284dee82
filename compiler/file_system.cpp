#include "compiler/file_system.h"

#include <sys/stat.h>

#include <cerrno>

#include "support/error.h"
#include "support/files.h"

namespace kernelgen {
namespace {

namespace fs = std::filesystem;

class LocalFileSystem final : public FileSystem {
 public:
  std::vector<std::string> list(const fs::path& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error); entry != fs::directory_iterator(); entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error && error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory) {
      fail(ErrorKind::kIo, "cannot list {}: {}", folder.string(), error.message());
    }
    return names;
  }

  std::optional<std::string> read(const fs::path& file) override {
    std::error_code left_to_read;
    if (fs::status(file, left_to_read).type() == fs::file_type::not_found) return std::nullopt;
    return read_file(file);
  }

  void make_folder(const fs::path& folder, fs::perms permissions) override {
    std::error_code left_to_mkdir;
    if (folder.empty() || fs::is_directory(folder, left_to_mkdir)) return;
    if (folder.has_relative_path()) make_folder(folder.parent_path(), permissions);
    if (::mkdir(folder.c_str(), static_cast<mode_t>(permissions)) == 0) return;
    const std::error_code error(errno, std::generic_category());
    // Another process may have made it meanwhile.
    if (!fs::is_directory(folder, left_to_mkdir)) {
      fail(ErrorKind::kIo, "cannot make the folder {}: {}", folder.string(), error.message());
    }
  }

  void publish(const fs::path& file, std::string_view bytes) override { write_file_atomically(file, bytes); }
};

}  // namespace

FileSystem& local_file_system() {
  // Never destroyed, since a kernel may be looked for while the process exits.
  static auto& files = *new LocalFileSystem;
  return files;
}

}  // namespace kernelgen
