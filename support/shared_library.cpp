#include "support/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "support/error.h"

namespace kernelgen {
namespace {

// The loader's message, less the name that it starts with.
std::string last_failure(const std::string& candidate) {
  const char* message = ::dlerror();
  std::string_view reason = message != nullptr ? message : "unknown error";
  if (reason.starts_with(candidate + ": ")) reason.remove_prefix(candidate.size() + 2);
  return reason.ends_with("No such file or directory") && reason.starts_with("cannot open") ? "not found"
                                                                                            : std::string(reason);
}

std::string path_of(void* handle) {
  const link_map* loaded = nullptr;
  return ::dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) == 0 ? loaded->l_name : "";
}

}  // namespace

SharedLibrary::SharedLibrary(void* handle) : handle_(handle), path_(path_of(handle)) {}

SharedLibrary SharedLibrary::open_first(std::span<const std::string> candidates, std::string_view what,
                                        std::string_view advice) {
  std::string attempts;
  for (const std::string& candidate : candidates) {
    if (void* handle = ::dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL)) return SharedLibrary(handle);
    const std::string_view where = candidate.find('/') == std::string::npos ? " (on the loader's path)" : "";
    attempts += formatted("  {}{}: {}\n", candidate, where, last_failure(candidate));
  }
  fail(ErrorKind::kUnavailable, "cannot open {}; tried:\n{}{}", what, attempts, advice);
}

void* SharedLibrary::symbol(const char* name) const { return ::dlsym(handle_, name); }

}  // namespace kernelgen
