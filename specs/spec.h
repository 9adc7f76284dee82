#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "specs/ops/attention.h"
#include "specs/ops/dsa.h"
#include "specs/ops/kda.h"
#include "specs/ops/kv.h"
#include "specs/ops/merge.h"
#include "specs/ops/mla.h"

namespace kernelgen {

// The registry of operators. Each has the members kOp, field_table, read, signature, caches and check_metadata.
using OperatorSpec =
    std::variant<AttentionSpec, KdaSpec, KvAppendSpec, KvGatherSpec, KvCopyPagesSpec, KvPackSpec, MergeSpec, MlaSpec,
                 MlaAppendSpec, DsaAppendSpec, DsaGatherSpec, DsaIndexSpec, DsaSlotsSpec>;

struct OperatorReader {
  std::string_view op;
  FieldTable (*field_table)();
  OperatorSpec (*read)(const SpecFields& fields);
};

// In the order of OperatorSpec.
std::span<const OperatorReader> operator_readers();
// The fields that every operator takes.
FieldTable common_fields();
// The text of specs/spec.schema.json.
std::string spec_schema();

struct Spec {
  OperatorSpec op;
  std::string name;       // its "name" field, if any; for display only
  std::string canonical;  // JSON with sorted fields and the defaults filled in: equal specs have equal text
  Signature signature;
  Caches caches;
  std::string file;  // the absolute path that it can be read from again, if any; for messages only

  // Refuses the first wrong offset, length or index, by tensor and position.
  void check_metadata(const HostMetadata& metadata) const;
};

// `origin` starts every error message.
Spec parse_spec(std::string_view json_bytes, std::string_view origin = "spec");
Spec read_spec(const std::filesystem::path& file);

}  // namespace kernelgen
