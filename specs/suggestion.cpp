#include "specs/suggestion.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <vector>

namespace kernelgen {
namespace {

constexpr std::size_t kLongestSlip = 64;

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i <= to.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lowered;
}

std::optional<std::string_view> closest_name(std::string_view given, std::span<const std::string_view> known) {
  if (given.size() > kLongestSlip) return std::nullopt;
  const std::string lowered = lower_case(given);
  std::optional<std::string_view> best;
  std::size_t best_distance = kLongestSlip;
  for (const std::string_view name : known) {
    const std::size_t distance = edit_distance(lowered, lower_case(name));
    const bool alike = 2 * distance <= std::max(given.size(), name.size());
    if (alike && distance < best_distance) {
      best = name;
      best_distance = distance;
    }
  }
  return best;
}

}  // namespace kernelgen
