#include "support/permissions.h"

#include <linux/limits.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <string>

namespace kernelgen {
namespace {

namespace fs = std::filesystem;

constexpr auto kSameOwner = static_cast<uid_t>(-1);

// With an access list, the mode's group bits are only its upper bound, so the mode alone would give the group more.
void copy_access_list(int descriptor, const fs::path& from) {
  constexpr const char* kAttribute = "system.posix_acl_access";
  std::string list(XATTR_SIZE_MAX, '\0');
  const ssize_t size = ::getxattr(from.c_str(), kAttribute, list.data(), list.size());
  if (size > 0) {
    ::fsetxattr(descriptor, kAttribute, list.data(), size, 0);
  } else {
    ::fremovexattr(descriptor, kAttribute);  // the folder may have given it one
  }
}

}  // namespace

void copy_permissions(int descriptor, const fs::path& replaced, const struct stat& replaced_status) {
  mode_t mode = replaced_status.st_mode & ACCESSPERMS;
  const bool same_group = ::fchown(descriptor, replaced_status.st_uid, replaced_status.st_gid) == 0 ||
                          ::fchown(descriptor, kSameOwner, replaced_status.st_gid) == 0;
  // Another group gets no more than its members had as strangers.
  if (!same_group) mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
  copy_access_list(descriptor, replaced);
  ::fchmod(descriptor, mode);
}

bool is_group_writable(const fs::path& folder) {
  struct stat status{};
  return ::stat(folder.c_str(), &status) == 0 && (status.st_mode & S_IWGRP) != 0;
}

void share_like(int descriptor, const fs::path& folder) {
  struct stat parent{};
  struct stat own{};
  if (::stat(folder.c_str(), &parent) != 0 || (parent.st_mode & S_IWGRP) == 0 || ::fstat(descriptor, &own) != 0) return;
  const bool same_group = own.st_gid == parent.st_gid || ::fchown(descriptor, kSameOwner, parent.st_gid) == 0;
  // A sticky folder that all can write, such as /tmp, is meant to keep each user's files their own.
  const bool open_to_all = (parent.st_mode & (S_IWOTH | S_ISVTX)) == S_IWOTH;
  if (!same_group && !open_to_all) return;
  const mode_t added = parent.st_mode & (open_to_all ? S_IRWXG | S_IRWXO : S_IRWXG);
  ::fchmod(descriptor, (own.st_mode & ALLPERMS) | (S_ISDIR(own.st_mode) ? added : added & DEFFILEMODE));
}

}  // namespace kernelgen
