#include "tools/cli/json_object.h"

#include <nlohmann/json.hpp>

namespace kernelgen::cli {

using Json = nlohmann::ordered_json;

JsonObject::JsonObject() : json_(std::make_unique<Json>(Json::object())) {}
JsonObject::JsonObject(const JsonObject& other) : json_(std::make_unique<Json>(*other.json_)) {}
JsonObject::~JsonObject() = default;

JsonObject JsonObject::parse(std::string_view text) {
  JsonObject object;
  *object.json_ = Json::parse(text);
  return object;
}

template <class Value>
JsonObject& JsonObject::assign(const char* key, const Value& value) {
  (*json_)[key] = value;
  return *this;
}

JsonObject& JsonObject::set(const char* key, std::string_view text) { return assign(key, text); }
JsonObject& JsonObject::set(const char* key, double number) { return assign(key, number); }
JsonObject& JsonObject::set(const char* key, const JsonObject& object) { return assign(key, *object.json_); }
JsonObject& JsonObject::set(const char* key, const std::vector<std::string>& texts) { return assign(key, texts); }
JsonObject& JsonObject::set_boolean(const char* key, bool value) { return assign(key, value); }
JsonObject& JsonObject::set_integer(const char* key, std::int64_t value) { return assign(key, value); }

JsonObject& JsonObject::set(const char* key, const std::vector<JsonObject>& objects) {
  Json list = Json::array();
  for (const JsonObject& object : objects) list.push_back(*object.json_);
  return assign(key, list);
}

JsonObject& JsonObject::set(const char* key, const std::optional<int>& value) {
  return assign(key, value ? Json(*value) : Json());
}

std::vector<std::pair<std::string, std::string>> JsonObject::members() const {
  std::vector<std::pair<std::string, std::string>> members;
  for (const auto& [key, value] : json_->items()) {
    const std::string text = value.dump();
    members.emplace_back(key, value.is_string() ? text.substr(1, text.size() - 2) : text);
  }
  return members;
}

// A path need not be valid UTF-8.
std::string JsonObject::text() const { return json_->dump(2, ' ', false, Json::error_handler_t::replace) + '\n'; }

}  // namespace kernelgen::cli
