#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace kernelgen::cli {

// Builds a JSON object with its keys in the order of setting. It keeps nlohmann/json.hpp, which is slow to compile, out
// of the commands.
class JsonObject {
 public:
  JsonObject();
  JsonObject(const JsonObject& other);
  JsonObject& operator=(const JsonObject&) = delete;
  ~JsonObject();

  // The text is a valid JSON object.
  static JsonObject parse(std::string_view text);

  JsonObject& set(const char* key, std::string_view text);
  JsonObject& set(const char* key, double number);
  JsonObject& set(const char* key, const JsonObject& object);
  JsonObject& set(const char* key, const std::vector<JsonObject>& objects);
  JsonObject& set(const char* key, const std::vector<std::string>& texts);
  // Null if there is none.
  JsonObject& set(const char* key, const std::optional<int>& value);
  template <std::integral Integer>
  JsonObject& set(const char* key, Integer value) {
    if constexpr (std::same_as<Integer, bool>) return set_boolean(key, value);
    return set_integer(key, static_cast<std::int64_t>(value));
  }

  std::string text() const;
  // Each key with its value on one line. Strings lose their quotes.
  std::vector<std::pair<std::string, std::string>> members() const;

 private:
  JsonObject& set_boolean(const char* key, bool value);
  JsonObject& set_integer(const char* key, std::int64_t value);
  template <class Value>
  JsonObject& assign(const char* key, const Value& value);

  std::unique_ptr<nlohmann::ordered_json> json_;
};

}  // namespace kernelgen::cli
