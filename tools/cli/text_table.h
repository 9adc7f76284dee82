#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kernelgen::cli {

// Aligned columns, for people to read.
class TextTable {
 public:
  using Row = std::vector<std::string>;

  // The first `text_columns` are aligned left, and the numbers after them right.
  explicit TextTable(std::size_t text_columns) : text_columns_(text_columns) {}

  // A heading is a row like any other.
  TextTable& add(Row row);
  std::string text() const;

 private:
  std::size_t text_columns_;
  std::vector<Row> rows_;
  std::vector<std::size_t> widths_;
};

// "1,234,567"
std::string count_text(std::uint64_t count);
// "1 key", "2,048 keys"
std::string counted(std::uint64_t count, std::string_view one, std::string_view many);
// "512 B", "1.5 MiB"
std::string bytes_text(std::uint64_t bytes);
// "1.07x"; a dash if there is nothing to divide by
std::string ratio_text(double value, double base);
// Moves each line that is not empty two columns to the right.
std::string indented(std::string_view text);

}  // namespace kernelgen::cli
