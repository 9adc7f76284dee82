#pragma once

#include <string>
#include <vector>

#include "specs/spec.h"
#include "tools/cli/commands.h"
#include "tools/cli/warm/manifest.h"

namespace kernelgen::cli {

struct WarmSpec {
  Spec spec;
  std::string stem;                    // of its file for --emit-specs
  std::string json;                    // likewise
  std::vector<const Target*> targets;  // its manifest's, if any
  std::vector<WarmShape> shapes;

  const std::string& label() const { return spec.name.empty() ? stem : spec.name; }
};

struct WarmRequests {
  std::vector<WarmSpec> specs;
  std::vector<std::string> files_read;
};

// Reads every spec, folder, manifest and config that the command names, so that bad input is refused before any work.
WarmRequests read_requests(const WarmOptions& options);

}  // namespace kernelgen::cli
