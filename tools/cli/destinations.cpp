#include "tools/cli/destinations.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "support/error.h"

namespace kernelgen::cli {
namespace {

namespace fs = std::filesystem;

// Permission bits do not tell: the only sure test is to try.
std::optional<std::string> why_no_new_file(const fs::path& folder) {
  std::string probe = folder / ".kernelgen-XXXXXX";
  const int descriptor = ::mkstemp(probe.data());
  if (descriptor < 0) return std::strerror(errno);
  ::close(descriptor);
  ::unlink(probe.c_str());
  return std::nullopt;
}

std::optional<std::string> why_unwritable_file(const fs::path& file) {
  std::error_code error;
  const fs::file_status status = fs::status(file, error);
  if (!fs::status_known(status)) return error.message();
  if (!fs::exists(status)) return why_no_new_file(file.parent_path());
  if (fs::is_directory(status)) return std::strerror(EISDIR);
  if (::access(file.c_str(), W_OK) != 0) return std::strerror(errno);
  // A regular file is replaced by a new one; a pipe or a device is written in place.
  return fs::is_regular_file(status) ? why_no_new_file(fs::canonical(file).parent_path()) : std::nullopt;
}

}  // namespace

std::optional<std::string> why_unwritable(const fs::path& folder) {
  std::error_code left_to_the_probe;
  fs::path existing = folder;
  while (existing.has_relative_path() && fs::status(existing, left_to_the_probe).type() == fs::file_type::not_found) {
    existing = existing.parent_path();
  }
  return why_no_new_file(existing);
}

void check_output_folder(const fs::path& folder) {
  if (const auto reason = why_unwritable(folder)) refuse("cannot write into {}: {}", folder.string(), *reason);
}

void check_output_file(const fs::path& file) {
  if (const auto reason = why_unwritable_file(file)) refuse("cannot write {}: {}", file.string(), *reason);
}

void check_not_an_input(std::string_view flag, const fs::path& file, const std::vector<std::string>& inputs) {
  for (const std::string& input : inputs) {
    std::error_code missing;
    if (fs::equivalent(input, file, missing)) refuse("{} would overwrite {}, which is an input", flag, input);
  }
}

}  // namespace kernelgen::cli
