#include "support/format.h"

#include <fmt/format.h>

namespace kernelgen {

std::string format_packed(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

}  // namespace kernelgen
