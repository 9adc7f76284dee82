#include "support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>
#include <utility>

#include "support/error.h"
#include "support/permissions.h"

namespace kernelgen {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void throw_errno() { throw std::system_error(errno, std::generic_category()); }

[[noreturn]] void fail_on(std::string_view action, const fs::path& path, std::error_code code) {
  const bool wrong_path = code == std::errc::no_such_file_or_directory || code == std::errc::not_a_directory ||
                          code == std::errc::is_a_directory;
  fail(wrong_path ? ErrorKind::kBadInput : ErrorKind::kIo, "cannot {} {}: {}", action, path.string(), code.message());
}

template <class Call>
auto retry_if_interrupted(Call call) {
  while (true) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) throw_errno();
  }
}

class OpenFile {
 public:
  OpenFile(const fs::path& path, int flags, mode_t mode = DEFFILEMODE)
      : descriptor_(retry_if_interrupted([&] { return ::open(path.c_str(), flags | O_CLOEXEC, mode); })) {}
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  int descriptor() const { return descriptor_; }

  std::string read_at_most(std::size_t most_bytes) const {
    // One spare byte lets a regular file's end be seen without growing the string.
    std::string bytes(std::min(expected_size() + 1, most_bytes), '\0');
    std::size_t filled = 0;
    while (const std::size_t count = read_some(&bytes[filled], bytes.size() - filled)) {
      filled += count;
      if (filled == most_bytes) break;
      if (filled == bytes.size()) bytes.resize(std::min(std::max(2 * filled, kPipeChunk), most_bytes));
    }
    bytes.resize(filled);
    return bytes;
  }

  // A network file system may report a full disk only when the file is closed.
  void write_and_close(std::string_view bytes) {
    while (!bytes.empty()) {
      bytes.remove_prefix(retry_if_interrupted([&] { return ::write(descriptor_, bytes.data(), bytes.size()); }));
    }
    if (::close(std::exchange(descriptor_, -1)) != 0 && errno != EINTR) throw_errno();
  }

 private:
  static constexpr std::size_t kPipeChunk = 65'536;

  std::size_t expected_size() const {
    struct stat status{};
    return ::fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode) ? status.st_size : 0;
  }
  std::size_t read_some(char* into, std::size_t room) const {
    return retry_if_interrupted([&] { return ::read(descriptor_, into, room); });
  }

  int descriptor_;
};

enum class Sharing : std::uint8_t { kByUmask, kLikeTheFolder };

void write_and_rename(const fs::path& path, std::string_view bytes, Sharing sharing) {
  struct stat old{};
  const bool replaces = ::lstat(path.c_str(), &old) == 0 && S_ISREG(old.st_mode);
  // A cache replaces an entry that it cannot read, and would do so for ever.
  if (sharing == Sharing::kLikeTheFolder) old.st_mode |= S_IRUSR;
  const fs::path temporary = temporary_beside(path);
  // Nobody whom the old file kept out may open the new one meanwhile.
  OpenFile file(temporary, O_WRONLY | O_CREAT | O_EXCL, replaces ? S_IRUSR | S_IWUSR : DEFFILEMODE);
  try {
    if (replaces) copy_permissions(file.descriptor(), path, old);
    // Taking over another user's private file must not lock that user out.
    if (sharing == Sharing::kLikeTheFolder && (!replaces || old.st_uid != ::geteuid())) {
      share_like(file.descriptor(), path.parent_path());
    }
    file.write_and_close(bytes);
    fs::rename(temporary, path);
  } catch (...) {
    ::unlink(temporary.c_str());
    throw;
  }
}

}  // namespace

// Random, because process numbers repeat between the containers and machines that share a folder.
fs::path temporary_beside(const fs::path& path) {
  std::random_device random;
  return path.parent_path() / formatted(".kernelgen-{:08x}{:08x}.tmp", random(), random());
}

std::string read_file(const fs::path& path, std::size_t most_bytes) {
  try {
    return OpenFile(path, O_RDONLY).read_at_most(most_bytes);
  } catch (const std::system_error& error) {
    fail_on("read", path, error.code());
  }
}

void replace_file(const fs::path& path, std::string_view bytes) {
  try {
    write_and_rename(path, bytes, Sharing::kLikeTheFolder);
  } catch (const std::system_error& error) {
    fail_on("write", path, error.code());
  }
}

void write_file_atomically(const fs::path& path, std::string_view bytes) {
  try {
    std::error_code left_to_open;
    const fs::file_status status = fs::status(path, left_to_open);
    if (!fs::exists(status)) {
      write_and_rename(path, bytes, Sharing::kByUmask);
    } else if (fs::is_regular_file(status)) {
      write_and_rename(fs::canonical(path), bytes, Sharing::kByUmask);
    } else {
      OpenFile(path, O_WRONLY).write_and_close(bytes);
    }
  } catch (const std::system_error& error) {
    fail_on("write", path, error.code());
  }
}

}  // namespace kernelgen
