#include "compiler/cache_listing.h"

#include <algorithm>
#include <tuple>

#include "compiler/cache_folder.h"
#include "compiler/cache_format.h"
#include "support/error.h"

namespace kernelgen {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> stems_in(FileSystem& files, const fs::path& folder, std::string_view extension) {
  std::vector<std::string> stems;
  for (const fs::path name : files.list(folder)) {
    if (name.extension() == extension) stems.push_back(name.stem());
  }
  return stems;
}

template <class Decode>
void inspect(FileSystem& files, ListedFile& listed, Decode decode) {
  try {
    const auto bytes = files.read(listed.path);
    if (!bytes) fail(ErrorKind::kIo, "it has gone");
    listed.file_bytes = bytes->size();
    decode(*bytes);
  } catch (const Error& error) {
    listed.damage = error.what();
  }
}

ListedKernel list_kernel(FileSystem& files, const CacheFolder& folder, const std::string& key,
                         const std::string& build) {
  ListedKernel listed{{.path = folder.kernel_file(key, build), .key = key}, build};
  inspect(files, listed, [&](std::string_view bytes) {
    const CompiledKernel kernel = decode_kernel(bytes, key, build);
    listed.name = kernel.name;
    listed.target = kernel.target->name;
    listed.resources = kernel.resources;
  });
  return listed;
}

ListedFile list_table(FileSystem& files, const CacheFolder& folder, const std::string& key) {
  ListedFile listed{.path = folder.table_file(key), .key = key};
  inspect(files, listed, [&](std::string_view bytes) { decode_table(bytes, key); });
  return listed;
}

ListedTuning list_tuning(FileSystem& files, const CacheFolder& folder, const std::string& group,
                         const std::string& key) {
  ListedTuning listed{{.path = folder.tuning_file(group, key), .key = key}};
  inspect(files, listed, [&](std::string_view bytes) { listed.bytes = decode_tuning(bytes, key); });
  return listed;
}

}  // namespace

CacheListing list_cache(const fs::path& folder, FileSystem& files) {
  const CacheFolder cache{.path = folder};
  CacheListing listing;
  for (const std::string& key : files.list(cache.kernels())) {
    for (const std::string& build : stems_in(files, cache.builds_of(key), kKernelExtension)) {
      listing.kernels.push_back(list_kernel(files, cache, key, build));
    }
  }
  for (const std::string& key : stems_in(files, cache.tables(), kTableExtension)) {
    listing.tables.push_back(list_table(files, cache, key));
  }
  for (const std::string& group : files.list(cache.tunings())) {
    for (const std::string& key : stems_in(files, cache.tunings_of(group), kTuningExtension)) {
      listing.tunings.push_back(list_tuning(files, cache, group, key));
    }
  }
  std::ranges::sort(listing.kernels, {},
                    [](const ListedKernel& kernel) { return std::tie(kernel.name, kernel.target, kernel.path); });
  std::ranges::sort(listing.tables, {}, &ListedFile::key);
  std::ranges::sort(listing.tunings, {}, &ListedFile::path);
  return listing;
}

}  // namespace kernelgen
