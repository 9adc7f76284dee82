#include "support/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "support/error.h"
#include "support/fork.h"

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
                                        std::string_view advice,
                                        const std::function<void(const SharedLibrary&)>& check) {
  const ForkDelay for_the_locks_of_the_loader;
  std::string attempts;
  for (const std::string& candidate : candidates) {
    const std::string_view where = candidate.find('/') == std::string::npos ? " (on the loader's path)" : "";
    void* const handle = ::dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) {
      attempts += formatted("  {}{}: {}\n", candidate, where, last_failure(candidate));
      continue;
    }
    SharedLibrary library(handle);
    try {
      if (check) check(library);
      return library;
    } catch (const Error& unfit) {
      attempts += formatted("  {}{}: {}\n", library.path(), where, unfit.what());
      // Left open, it would answer to its bare name in place of any other, here and in the rest of the program.
      ::dlclose(handle);
    }
  }
  fail(ErrorKind::kUnavailable, "cannot open {}; tried:\n{}{}", what, attempts, advice);
}

std::vector<std::filesystem::path> SharedLibrary::loader_folders() {
  void* const program = ::dlopen(nullptr, RTLD_NOW);
  Dl_serinfo sizes{};
  if (::dlinfo(program, RTLD_DI_SERINFOSIZE, &sizes) != 0) return {};
  // The list and its names run on past the end of the struct.
  std::vector<Dl_serinfo> storage(sizes.dls_size / sizeof sizes + 1, sizes);
  if (::dlinfo(program, RTLD_DI_SERINFO, storage.data()) != 0) return {};
  std::vector<std::filesystem::path> folders;
  for (const Dl_serpath& entry : std::span(&storage.front().dls_serpath[0], sizes.dls_cnt)) {
    folders.emplace_back(entry.dls_name);
  }
  return folders;
}

void* SharedLibrary::symbol(const char* name) const { return ::dlsym(handle_, name); }

}  // namespace kernelgen
