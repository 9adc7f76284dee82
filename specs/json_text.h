#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace kernelgen {

// Parses JSON as people save it: in UTF-8 or UTF-16, with a byte-order mark, comments or trailing commas. Broken text
// is refused as "origin:line:column: what", and so is a duplicate key or a document of absurd size or depth.
nlohmann::json parse_json(std::string_view bytes, std::string_view origin);

}  // namespace kernelgen
