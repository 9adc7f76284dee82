#include "specs/expression/hints.h"

#include <algorithm>
#include <array>
#include <utility>

namespace kernelgen::expression {
namespace {

using Hint = std::pair<std::string_view, std::string_view>;

constexpr std::string_view kUseSelect = "write condition ? a : b";
constexpr std::string_view kUseProduct = "for a power, write x * x or exp(y * log(x))";
constexpr std::string_view kUseDivision = "write 1.0 / 0 for infinity";

constexpr std::array kHints = {
    Hint{"&", R"(did you mean "&&"?)"},
    Hint{"and", R"(did you mean "&&"?)"},
    Hint{"|", R"(did you mean "||"?)"},
    Hint{"or", R"(did you mean "||"?)"},
    Hint{"~", R"(did you mean "!"?)"},
    Hint{"not", R"(did you mean "!"?)"},
    Hint{"=", R"(did you mean "=="?)"},
    Hint{"=<", R"(did you mean "<="?)"},
    Hint{"=>", R"(did you mean ">="?)"},
    Hint{"<>", R"(did you mean "!="?)"},
    Hint{"^", R"(for exclusive or, compare two conditions with "!="; for a power, multiply)"},
    Hint{"**", kUseProduct},
    Hint{"pow", kUseProduct},
    Hint{"//", R"("/" divides integers, rounding towards zero)"},
    Hint{"<<", "multiply by a power of two"},
    Hint{">>", "divide by a power of two"},
    Hint{"if", kUseSelect},
    Hint{"where", kUseSelect},
    Hint{"inf", kUseDivision},
    Hint{"INFINITY", kUseDivision},
    Hint{"int", "a float cannot be turned into an integer"},
    Hint{"q_idx", R"(did you mean "q_pos"?)"},
    Hint{"kv_idx", R"(did you mean "kv_pos"?)"},
    Hint{"b", R"(did you mean "seq"?)"},
    Hint{"batch", R"(did you mean "seq"?)"},
    Hint{"h", R"(did you mean "head"?)"},
};

}  // namespace

std::optional<std::string_view> hint_for(std::string_view foreign) {
  const auto hint = std::ranges::find(kHints, foreign, &Hint::first);
  if (hint == kHints.end()) return std::nullopt;
  return hint->second;
}

}  // namespace kernelgen::expression
