#include "specs/json_text.h"

#include <llvm/Support/ConvertUTF.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "support/error.h"
#include "support/files.h"

namespace kernelgen {
namespace {

using nlohmann::json;

constexpr std::size_t kMaxDepth = 64;
constexpr std::string_view kBlanks = " \t\r\n";

std::string from_utf16(std::string_view bytes, bool big_endian, std::string_view origin) {
  std::vector<llvm::UTF16> units(bytes.size() / 2);
  for (std::size_t i = 0; i < units.size(); ++i) {
    const auto low = static_cast<unsigned char>(bytes[2 * i + (big_endian ? 1 : 0)]);
    const auto high = static_cast<unsigned char>(bytes[2 * i + (big_endian ? 0 : 1)]);
    units[i] = static_cast<llvm::UTF16>(high << 8 | low);
  }
  std::string text(units.size() * UNI_MAX_UTF8_BYTES_PER_CODE_POINT, '\0');
  const llvm::UTF16* source = units.data();
  auto* const start = reinterpret_cast<llvm::UTF8*>(text.data());
  llvm::UTF8* end = start;
  const auto result =
      llvm::ConvertUTF16toUTF8(&source, source + units.size(), &end, start + text.size(), llvm::strictConversion);
  if (result != llvm::conversionOK || bytes.size() % 2 != 0) refuse("{}: is not valid UTF-16 text", origin);
  text.resize(end - start);
  return text;
}

// JSON starts with an ASCII character, so a zero among the first two bytes gives away UTF-16 that has no mark.
std::string to_utf8(std::string_view bytes, std::string_view origin) {
  const bool big_endian = bytes.size() >= 2 && (bytes.starts_with("\xFE\xFF") || bytes[0] == '\0');
  const bool little_endian = bytes.size() >= 2 && (bytes.starts_with("\xFF\xFE") || bytes[1] == '\0');
  std::string text = big_endian != little_endian ? from_utf16(bytes, big_endian, origin) : std::string(bytes);
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

// The parser quotes the text that it stumbled on, however long.
std::string shortened(std::string_view message) {
  constexpr std::size_t kKept = 120;
  if (message.size() <= 2 * kKept) return std::string(message);
  return formatted("{}...{}", message.substr(0, kKept), message.substr(message.size() - kKept));
}

class Document {
 public:
  Document(std::string_view text, std::string_view origin, Dialect dialect)
      : original_(text), text_(text), origin_(origin), dialect_(dialect) {}

  json parse() {
    blank_out_extras();
    try {
      json document = json::parse(text_);
      if (duplicate_) refuse_at(duplicate_->first, formatted("duplicate key {}", duplicate_->second));
      return document;
    } catch (const json::parse_error& error) {
      refuse_at(error.byte - 1, after(": ", error.what()));
    } catch (const json::out_of_range& error) {
      // This one has no position, but quotes the number.
      const std::string_view number = after("'", error.what());
      refuse_at(text_.find(number.substr(0, number.size() - 1)), after("] ", error.what()));
    }
  }

 private:
  static std::string_view after(std::string_view marker, std::string_view message) {
    return message.substr(message.find(marker) + marker.size());
  }

  [[noreturn]] void refuse_at(std::size_t offset, std::string_view what) const {
    const std::string_view before = std::string_view(original_).substr(0, offset);
    const std::string_view line = before.substr(before.rfind('\n') + 1);
    const auto column = std::ranges::count_if(line, [](char byte) { return (byte & 0xC0) != 0x80; });
    const auto line_number = std::ranges::count(before, '\n');
    refuse("{}:{}:{}: {}", origin_, line_number + 1, column + 1, shortened(what));
  }

  // Comments and trailing commas become spaces, so that the parser's positions stay those of the file.
  void blank_out_extras() {
    std::size_t previous = std::string::npos;
    bool comma_follows_value = false;
    for (std::size_t at = skip_blanks(0); at < text_.size(); at = skip_blanks(at + 1)) {
      if (dialect_ == Dialect::kPython) quote_non_finite(at);
      const char symbol = text_[at];
      if (symbol == '\0') refuse_at(at, "a zero byte; this is not a JSON file");
      if (symbol == '{' || symbol == '[') open_scope(at);
      if ((symbol == '}' || symbol == ']') && !keys_.empty()) {
        if (comma_follows_value) text_[previous] = ' ';
        keys_.pop_back();
      }
      comma_follows_value = symbol == ',' && previous != std::string::npos &&
                            std::string_view(",:[{").find(text_[previous]) == std::string::npos;
      if (symbol == '"') at = pass_string(at);
      previous = at;
    }
  }

  // Inserting moves the rest of the text, so a file may have only so many.
  void quote_non_finite(std::size_t at) {
    constexpr int kMostNonFinite = 100;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (text_.compare(at, word.size(), word) != 0) continue;
      if (++non_finite_ > kMostNonFinite) refuse_at(at, formatted("over {} numbers are not finite", kMostNonFinite));
      for (std::string* text : {&text_, &original_}) text->replace(at, word.size(), formatted("\"{}\"", word));
    }
  }

  void open_scope(std::size_t at) {
    if (keys_.size() == kMaxDepth) refuse_at(at, formatted("nested more than {} levels deep", kMaxDepth));
    keys_.emplace_back();
  }

  std::size_t skip_blanks(std::size_t at) {
    while ((at = text_.find_first_not_of(kBlanks, at)) != std::string::npos) {
      const std::size_t end = comment_end(at);
      if (end == at) return at;
      std::replace_if(&text_[at], text_.data() + end, [](char byte) { return byte != '\n'; }, ' ');
    }
    return text_.size();
  }

  std::size_t comment_end(std::size_t at) const {
    if (text_.compare(at, 2, "//") == 0) return std::min(text_.find_first_of("\r\n", at), text_.size());
    if (text_.compare(at, 2, "/*") != 0) return at;
    const std::size_t close = text_.find("*/", at + 2);
    if (close == std::string::npos) refuse_at(at, "this comment is never closed");
    return close + 2;
  }

  // Returns the position of the closing quote. The parser would keep the last of two equal keys without a word.
  std::size_t pass_string(std::size_t open) {
    std::size_t close = open + 1;
    while (close < text_.size() && text_[close] != '"') close += text_[close] == '\\' ? 2 : 1;
    const std::size_t next = skip_blanks(close + 1);
    if (next < text_.size() && text_[next] == ':' && !keys_.empty() && !duplicate_) {
      const std::string quoted = text_.substr(open, close + 1 - open);
      const json key = json::parse(quoted, nullptr, /*allow_exceptions=*/false);
      if (key.is_string() && !keys_.back().insert(key.get<std::string>()).second) duplicate_ = {open, quoted};
    }
    return close;
  }

  std::string original_;
  std::string text_;  // with its extras blanked out
  std::string_view origin_;
  Dialect dialect_;
  int non_finite_ = 0;
  std::vector<std::set<std::string>> keys_;  // of each open object or array
  std::optional<std::pair<std::size_t, std::string>> duplicate_;
};

}  // namespace

std::string read_json_file(const std::filesystem::path& file) {
  try {
    return read_file(file, kJsonBytesToRead);
  } catch (const Error& error) {
    refuse("{}", error.what());
  }
}

json parse_json(std::string_view bytes, std::string_view origin, Dialect dialect) {
  if (bytes.size() >= kJsonBytesToRead) refuse("{}: is too long; the limit is 16 MiB", origin);
  return Document(to_utf8(bytes, origin), origin, dialect).parse();
}

}  // namespace kernelgen
