#pragma once

#include <sys/stat.h>

#include <filesystem>

// Gives a new file or folder, by its descriptor, the permissions that the umask would not. Neither function fails,
// since some file systems have no owners or modes.
namespace kernelgen {

// Those of the file that it replaces: the mode and the access list, and the owner and group as far as the user may.
void copy_permissions(int descriptor, const std::filesystem::path& replaced, const struct stat& replaced_status);

bool is_group_writable(const std::filesystem::path& folder);

// If the group of `folder` can write to it, that group can then use the new entry as its owner can.
void share_like(int descriptor, const std::filesystem::path& folder);

}  // namespace kernelgen
