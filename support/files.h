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

// Readers see the old file or the whole new one, and a failure leaves the old one as it was. A symbolic link is
// followed. A pipe or a device cannot be replaced, so it is written in place.
void write_file_atomically(const std::filesystem::path& path, std::string_view bytes);

// Likewise, but a symbolic link, a pipe or a device is replaced as a file would be.
void replace_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace kernelgen
