#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace kernelgen {

// Errors name the path and the reason. A path that names nothing, or names a folder, is bad input; any other failure
// is an I/O error.

// Reads to the end, so pipes such as /dev/stdin work too, or until it has `most_bytes`.
std::string read_file(const std::filesystem::path& path, std::size_t most_bytes = SIZE_MAX);

// Readers see the old file or the whole new one, and a failure leaves the old one as it was. A file that is
// replaced keeps its permissions. A symbolic link is followed. A pipe or a device cannot be replaced, so it is written
// in place.
void write_file_atomically(const std::filesystem::path& path, std::string_view bytes);

// Likewise, for a cache: a symbolic link, a pipe or a device is replaced as a file would be, and a group that can write
// to the folder can write the new file.
void replace_file(const std::filesystem::path& path, std::string_view bytes);

// A new name for something that will be renamed to `path`.
std::filesystem::path temporary_beside(const std::filesystem::path& path);

}  // namespace kernelgen
