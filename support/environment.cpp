#include "support/environment.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

#include "support/error.h"

namespace kernelgen {
namespace {

bool is_any_of(const std::string& value, std::initializer_list<const char*> words) {
  return std::ranges::any_of(words, [&](const char* word) { return ::strcasecmp(value.c_str(), word) == 0; });
}

}  // namespace

std::optional<std::string> environment_value(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

bool environment_flag(const char* name) {
  const std::string value = environment_value(name).value_or("0");
  if (is_any_of(value, {"1", "true", "yes", "on"})) return true;
  if (is_any_of(value, {"0", "false", "no", "off"})) return false;
  refuse("{} is \"{}\", but must be 1 or 0", name, value);
}

}  // namespace kernelgen
