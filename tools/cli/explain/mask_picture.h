#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tools/cli/explain/sequence_mask.h"

// A mask as a grid of cells, and the two ways to show one.
namespace kernelgen::cli {

// A cell is whole, or skipped, only if all of it is.
enum class Cell : std::uint8_t { kWhole, kVisible, kPartlyVisible, kHidden, kSkipped };

struct CellStyle {
  Cell cell;
  char character;
  std::string_view colour;
  std::string_view meaning;
};
inline constexpr std::array kCellStyles = {
    CellStyle{Cell::kWhole, '#', "#1f5fa8", "visible, tile taken whole"},
    CellStyle{Cell::kVisible, '+', "#6db1ea", "visible, tile masked"},
    CellStyle{Cell::kPartlyVisible, ':', "#b7c4b4", "partly visible"},
    CellStyle{Cell::kHidden, '-', "#f5b041", "hidden, tile masked"},
    CellStyle{Cell::kSkipped, '.', "#eceff2", "hidden, tile skipped"},
};

struct MaskPicture {
  int cell_queries;
  int cell_keys;
  std::vector<std::vector<Cell>> rows;
  bool sampled;  // the cells are too large for all their elements to be looked at

  std::vector<std::string> lines() const;
  // "16 queries x 8 keys"
  std::string cell_text() const;
  // Those of its cells.
  std::vector<CellStyle> styles() const;
};

MaskPicture picture_of(const SequenceMask& mask, int most_rows, int most_columns);

// These fit 100 columns.
MaskPicture terminal_picture_of(const SequenceMask& mask);
std::string terminal_text(const SequenceMask& mask, const MaskPicture& picture);

std::string svg_text(const SequenceMask& mask, std::string_view title, const std::vector<std::string>& caption);

}  // namespace kernelgen::cli
