#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kernelgen {

// A library opened at run time. It is never closed, since its threads and exit handlers may outlive any owner.
class SharedLibrary {
 public:
  // A candidate is a path, or a bare name for the loader to search for. If none opens, fails as unavailable with
  // `what` was wanted, why each candidate failed, and the `advice`. A library for which `check` throws an Error is
  // closed again and passed over.
  static SharedLibrary open_first(std::span<const std::string> candidates, std::string_view what,
                                  std::string_view advice, const std::function<void(const SharedLibrary&)>& check = {});

  // Where the loader looks for a bare name, apart from ldconfig's list.
  static std::vector<std::filesystem::path> loader_folders();

  // Null if the library lacks it.
  void* symbol(const char* name) const;

  // Where the loader found it.
  const std::string& path() const { return path_; }

 private:
  explicit SharedLibrary(void* handle);

  void* handle_;
  std::string path_;
};

}  // namespace kernelgen
