#include "tools/cli/text_table.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/format.h"

namespace kernelgen::cli {
namespace {

std::size_t code_points(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

TextTable& TextTable::add(Row row) {
  widths_.resize(std::max(widths_.size(), row.size()));
  for (std::size_t column = 0; column < row.size(); ++column) {
    widths_[column] = std::max(widths_[column], code_points(row[column]));
  }
  rows_.push_back(std::move(row));
  return *this;
}

std::string TextTable::text() const {
  std::string text;
  for (const Row& row : rows_) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string gap(widths_[column] - code_points(row[column]), ' ');
      line += (column < text_columns_ ? row[column] + gap : gap + row[column]) + "  ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string count_text(std::uint64_t count) {
  return count < 1000 ? std::to_string(count) : formatted("{},{:03}", count_text(count / 1000), count % 1000);
}

std::string counted(std::uint64_t count, std::string_view one, std::string_view many) {
  return formatted("{} {}", count_text(count), count == 1 ? one : many);
}

std::string bytes_text(std::uint64_t bytes) {
  if (bytes < 1024) return formatted("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return formatted("{:.1f} {}", amount, kUnits[unit]);
}

std::string ratio_text(double value, double base) { return base == 0 ? "-" : formatted("{:.2f}x", value / base); }

std::string indented(std::string_view text) {
  std::string moved;
  for (const char character : text) {
    if (character != '\n' && (moved.empty() || moved.back() == '\n')) moved += "  ";
    moved += character;
  }
  return moved;
}

}  // namespace kernelgen::cli
