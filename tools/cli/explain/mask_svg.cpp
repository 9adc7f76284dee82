#include <algorithm>
#include <map>
#include <utility>

#include "support/format.h"
#include "tools/cli/explain/mask_picture.h"

namespace kernelgen::cli {
namespace {

constexpr int kMostCells = 256;

// In pixels.
constexpr int kLongestSide = 384;
constexpr int kShortestSide = 48;
constexpr int kMargin = 16;
constexpr int kPlotLeft = 88;
constexpr int kPlotTop = 60;
constexpr int kLegendLeft = kPlotLeft + kLongestSide + kMargin;
constexpr int kPageWidth = kLegendLeft + 200;
constexpr int kLineHeight = 18;
constexpr double kSmallestOutlinedTile = 4;

std::string escaped(std::string_view text) {
  std::string safe;
  for (const unsigned char byte : text) {
    if (byte == '&' || byte == '<' || byte == '>') {
      safe += formatted("&#{};", int{byte});
    } else {
      safe += byte < ' ' ? ' ' : static_cast<char>(byte);
    }
  }
  return safe;
}

std::string label(int x, int y, std::string_view text, std::string_view attributes = "") {
  return formatted("<text x=\"{}\" y=\"{}\"{}>{}</text>\n", x, y, attributes, escaped(text));
}

// The first and the end column of each run of such cells.
std::vector<std::pair<int, int>> runs_of(Cell cell, const std::vector<Cell>& row) {
  std::vector<std::pair<int, int>> runs;
  for (int column = 0; column < std::ssize(row); ++column) {
    if (row[column] != cell) continue;
    if (runs.empty() || runs.back().second != column) runs.emplace_back(column, column);
    ++runs.back().second;
  }
  return runs;
}

// Path data for all such cells. Equal runs of successive rows make one rectangle.
std::string outline_of(Cell cell, const MaskPicture& picture) {
  std::map<std::pair<int, int>, std::vector<kg::Span>> rows_by_run;
  for (int row = 0; row < std::ssize(picture.rows); ++row) {
    for (const auto& run : runs_of(cell, picture.rows[row])) {
      std::vector<kg::Span>& rows = rows_by_run[run];
      if (rows.empty() || rows.back().end != row) rows.push_back({row, row});
      ++rows.back().end;
    }
  }
  std::string data;
  for (const auto& [run, spans] : rows_by_run) {
    for (const kg::Span rows : spans) {
      data += formatted("M{0} {1}H{2}v{3}H{0}", run.first, rows.begin, run.second, rows.size());
    }
  }
  return data;
}

class Drawing {
 public:
  explicit Drawing(const SequenceMask& mask)
      : mask_(mask),
        picture_(picture_of(mask, kMostCells, kMostCells)),
        width_(side_for(mask.kv_len())),
        height_(side_for(mask.q_len())) {}

  // The page is opaque, so that it reads the same on any background.
  std::string page(std::string_view title, std::vector<std::string> caption) const {
    caption.push_back(formatted("A cell is {}.", picture_.cell_text()));
    int y = kPlotTop + std::max<int>(height_, std::ssize(picture_.styles()) * kLineHeight) + kMargin / 2;
    std::string body = label(kMargin, kMargin + 10, title, R"( font-size="14" font-weight="bold")");
    body += cells() + tile_borders() + axes() + legend();
    for (const std::string& line : caption) body += label(kMargin, y += kLineHeight, line);
    return formatted(R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}")"
                     R"( font-family="sans-serif" font-size="12" fill="#24292f">)"
                     "\n<rect width=\"{0}\" height=\"{1}\" rx=\"6\" fill=\"#fff\"/>\n{2}</svg>\n",
                     kPageWidth, y + kMargin, body);
  }

 private:
  int side_for(std::int64_t length) const {
    return std::max<int>(length * kLongestSide / std::max(mask_.q_len(), mask_.kv_len()), kShortestSide);
  }
  double key_width() const { return static_cast<double>(width_) / mask_.kv_len(); }
  double query_height() const { return static_cast<double>(height_) / mask_.q_len(); }

  // The inner viewport cuts the last cells down to the queries and keys that exist.
  std::string cells() const {
    std::string paths;
    for (const CellStyle& style : picture_.styles()) {
      paths += formatted("<path fill=\"{}\" d=\"{}\"/>\n", style.colour, outline_of(style.cell, picture_));
    }
    return formatted(R"(<svg x="{}" y="{}" width="{}" height="{}" viewBox="0 0 {:g} {:g}" preserveAspectRatio="none")"
                     " shape-rendering=\"crispEdges\">\n{}</svg>\n",
                     kPlotLeft, kPlotTop, width_, height_, static_cast<double>(mask_.kv_len()) / picture_.cell_keys,
                     static_cast<double>(mask_.q_len()) / picture_.cell_queries, paths);
  }

  std::string tile_borders() const {
    const int keys = mask_.tiling().warp_keys;
    const double queries = std::max(static_cast<double>(mask_.tiling().warp_rows) / mask_.group_size(), 1.0);
    if (std::min(keys * key_width(), queries * query_height()) < kSmallestOutlinedTile) return "";
    std::string data;
    for (int key = keys; key < mask_.kv_len(); key += keys) {
      data += formatted("M{:.4g} {}v{}", kPlotLeft + key * key_width(), kPlotTop, height_);
    }
    for (int token = 1; token < mask_.q_len(); ++token) {
      if (mask_.tile_row_of(token) == mask_.tile_row_of(token - 1)) continue;
      data += formatted("M{} {:.4g}h{}", kPlotLeft, kPlotTop + token * query_height(), width_);
    }
    return formatted("<path stroke=\"#fff\" stroke-opacity=\".6\" stroke-width=\".6\" d=\"{}\"/>\n", data);
  }

  std::string axes() const {
    constexpr std::string_view kToTheLeft = R"( text-anchor="end")";
    const int above = kPlotTop - 6;
    const int beside = kPlotLeft - 6;
    std::string text = label(kPlotLeft, above, "0");
    text += label(kPlotLeft + width_, above, formatted("kv_pos {}", mask_.kv_len() - 1), kToTheLeft);
    if (mask_.q_len() > 1) text += label(beside, kPlotTop + 10, std::to_string(mask_.position_of(0)), kToTheLeft);
    text += label(beside, kPlotTop + height_ - kLineHeight + 4, "q_pos", kToTheLeft);
    return text + label(beside, kPlotTop + height_, std::to_string(mask_.kv_len() - 1), kToTheLeft);
  }

  std::string legend() const {
    std::string text;
    int y = kPlotTop;
    for (const CellStyle& style : picture_.styles()) {
      text += formatted(R"(<rect x="{}" y="{}" width="12" height="12" fill="{}"/>)", kLegendLeft, y, style.colour);
      text += label(kLegendLeft + kLineHeight, y + 10, style.meaning);
      y += kLineHeight;
    }
    return text;
  }

  const SequenceMask& mask_;
  MaskPicture picture_;
  int width_;
  int height_;
};

}  // namespace

std::string svg_text(const SequenceMask& mask, std::string_view title, const std::vector<std::string>& caption) {
  return Drawing(mask).page(title, caption);
}

}  // namespace kernelgen::cli
