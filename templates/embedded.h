#pragma once

#include <span>
#include <string_view>

namespace kernelgen {

struct EmbeddedTemplate {
  std::string_view path;  // relative to templates/
  std::string_view text;
};

// Every .cuh file under templates/, as it was at build time.
std::span<const EmbeddedTemplate> embedded_templates();

}  // namespace kernelgen
