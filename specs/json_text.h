#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace kernelgen {

// Reading this much is enough to parse a file, or to know that it is too long.
inline constexpr std::size_t kJsonBytesToRead = (16 << 20) + 1;

// A file that cannot be read is bad input, whatever the reason.
std::string read_json_file(const std::filesystem::path& file);

// Python writes NaN and Infinity bare. They become strings, which no numeric field takes.
enum class Dialect : std::uint8_t { kPlain, kPython };

// Parses JSON as people save it: in UTF-8 or UTF-16, with a byte-order mark, comments or trailing commas. Broken text
// is refused as "origin:line:column: what", and so is a duplicate key or a document of absurd size or depth.
nlohmann::json parse_json(std::string_view bytes, std::string_view origin, Dialect dialect = Dialect::kPlain);

}  // namespace kernelgen
