#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Finds out, before the work, whether its results could be written.
namespace kernelgen::cli {

// Why no file could be made in `folder`, once it and those above it were made; nullopt if one could. Leaves no trace.
std::optional<std::string> why_unwritable(const std::filesystem::path& folder);

// These refuse a destination that cannot be written. A file's folder must exist already.
void check_output_folder(const std::filesystem::path& folder);
void check_output_file(const std::filesystem::path& file);
// Refuses a file, given with `flag`, that is one of the command's inputs.
void check_not_an_input(std::string_view flag, const std::filesystem::path& file,
                        const std::vector<std::string>& inputs);

}  // namespace kernelgen::cli
