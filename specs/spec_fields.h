#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "specs/dtype.h"

namespace kernelgen {

struct IntegerRange {
  int least;
  int most;
  int multiple_of = 1;
  bool powers_of_two = false;
};

// Reads the fields of one spec. A null field is an absent one. Every value that is read, defaults included, enters
// the canonical form, so no field can be left out of a spec's identity.
class SpecFields {
 public:
  SpecFields(std::string_view json_bytes, std::string_view origin);
  ~SpecFields();

  // Call before reading: a misspelt field explains a missing one. The fields common to all specs are implied.
  void allow_only(std::initializer_list<std::string_view> names) const;

  bool has(std::string_view name) const { return find(name) != nullptr; }

  // With no fallback, the field is required.
  int integer(std::string_view name, IntegerRange range, std::optional<int> fallback = std::nullopt);
  std::optional<int> optional_integer(std::string_view name, IntegerRange range);
  float real(std::string_view name, std::optional<double> fallback);
  // Subnormal values are refused too, so the reciprocal is finite.
  std::optional<float> optional_positive_real(std::string_view name);
  // For a field that only a `feature` reads. Without the feature the result is 0, and any value but the fallback is
  // refused, as it would be ignored.
  float real_if(bool has_feature, std::string_view name, double fallback, std::string_view feature);
  bool boolean(std::string_view name, bool fallback);
  DType dtype(std::string_view name, std::initializer_list<DType> allowed, DType fallback);
  // Returns the position of the value among `choices`.
  std::size_t choice(std::string_view name, const std::vector<std::string_view>& choices,
                     std::optional<std::size_t> fallback);
  // An object of at most `most` members, each a dtype.
  std::map<std::string, DType> dtypes_by_name(std::string_view name, std::initializer_list<DType> allowed,
                                              std::size_t most);
  // Hands the field's text, if there is one, to `read`, which returns its canonical spelling. A refusal by `read`
  // gets the origin put before it.
  void code(std::string_view name, const std::function<std::string(std::string_view)>& read);

  // Free text, which is no part of the canonical form.
  std::string remark(std::string_view name) const;

  [[noreturn]] void refuse_spec(std::string_view what) const;
  std::string canonical() const;

 private:
  const nlohmann::json* find(std::string_view name) const;
  [[noreturn]] void refuse_value(std::string_view name, std::string_view expected) const;

  std::string origin_;
  std::unique_ptr<nlohmann::json> object_;
  std::map<std::string, std::string> resolved_;  // each value as JSON
};

}  // namespace kernelgen
