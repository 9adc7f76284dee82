#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "specs/kv_format.h"
#include "specs/metadata.h"

namespace kernelgen {

// Writes new keys and values into a paged cache, rotating and quantising them on the way.
struct KvAppendSpec : CacheFormat {
  static constexpr std::string_view kOp = "kv_append";

  struct Rope {
    bool interleaved;  // pairs are neighbours, not half of `dim` apart
    int dim;
    int num_heads;  // of q
  };

  std::optional<Rope> rope;

  static FieldTable field_table();
  static KvAppendSpec read(const SpecFields& fields);
  Signature signature() const;
  void check_metadata(const HostMetadata& metadata) const;
};

// Reads keys and values back from a paged cache.
struct KvGatherSpec : CacheFormat {
  static constexpr std::string_view kOp = "kv_gather";

  static FieldTable field_table();
  static KvGatherSpec read(const SpecFields& fields);
  Signature signature() const;
  static void check_metadata(const HostMetadata& metadata);
};

// Copies whole pages, whatever they hold.
struct KvCopyPagesSpec {
  static constexpr std::string_view kOp = "kv_copy_pages";

  int page_bytes;

  static FieldTable field_table();
  static KvCopyPagesSpec read(const SpecFields& fields);
  Signature signature() const;
  static void check_metadata(const HostMetadata& metadata);
  static Caches caches() { return {{"pages"}}; }
};

// Gathers rows of pages into a dense stream of records, or scatters them back. templates/kv/pack_tables.cuh describes
// its tables.
struct KvPackSpec {
  static constexpr std::string_view kOp = "kv_pack";

  static FieldTable field_table();
  static KvPackSpec read(const SpecFields& /*fields*/) { return {}; }
  static Signature signature();
  static void check_metadata(const HostMetadata& metadata);
  static Caches caches() { return {}; }
};

}  // namespace kernelgen
