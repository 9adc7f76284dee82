#pragma once

#include <optional>
#include <string>

namespace kernelgen {

// An empty variable counts as unset.
std::optional<std::string> environment_value(const char* name);

// 1, true, yes and on are set; 0, false, no and off are not, in either case. Anything else is refused by name.
bool environment_flag(const char* name);

}  // namespace kernelgen
