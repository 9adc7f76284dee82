#include "compiler/cache_folder.h"

#include "support/environment.h"

namespace kernelgen {
namespace {

namespace fs = std::filesystem;

// Absolute, so that the host process can change its working folder.
CacheFolder anchored(const fs::path& path, bool is_default) {
  std::error_code no_working_folder;
  const fs::path absolute = fs::absolute(path, no_working_folder);
  return {.path = no_working_folder ? path : absolute, .is_default = is_default};
}

}  // namespace

std::optional<CacheFolder> resolve_cache_folder(const fs::path& requested) {
  if (!requested.empty()) return anchored(requested, false);
  if (const auto chosen = environment_value("KERNELGEN_CACHE_DIR")) return anchored(*chosen, false);
  // The XDG specification has a relative path ignored.
  const fs::path xdg = environment_value("XDG_CACHE_HOME").value_or("");
  if (xdg.is_absolute()) return anchored(xdg / "kernelgen", true);
  if (const auto home = environment_value("HOME")) return anchored(fs::path(*home) / ".cache/kernelgen", true);
  return std::nullopt;
}

}  // namespace kernelgen
