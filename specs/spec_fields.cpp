#include "specs/spec_fields.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "specs/json_text.h"
#include "specs/suggestion.h"
#include "support/error.h"

namespace kernelgen {
namespace {

using nlohmann::json;
using NamePair = std::pair<std::string_view, std::string_view>;

constexpr std::array<std::string_view, 6> kCommonFields = {"op", "dtype", "name", "description", "$schema", "format"};

// What model configs and other libraries call our fields; too unlike them for a spelling match.
constexpr std::array kForeignFields = {
    NamePair{"operator", "op"},
    NamePair{"num_attention_heads", "num_heads"},
    NamePair{"num_qo_heads", "num_heads"},
    NamePair{"num_key_value_heads", "num_kv_heads"},
    NamePair{"block_size", "page_size"},
    NamePair{"head_size", "head_dim"},
    NamePair{"softmax_scale", "scale"},
    NamePair{"attn_logit_softcapping", "softcap"},
    NamePair{"logits_soft_cap", "softcap"},
    NamePair{"alibi_slopes", "alibi"},
    NamePair{"mask_mod", "mask"},
    NamePair{"qk_rope_head_dim", "rope_dim"},
    NamePair{"index_n_heads", "num_heads"},
    NamePair{"index_topk", "topk"},
    NamePair{"torch_dtype", "dtype"},
};

constexpr std::array kDTypeSpellings = {
    NamePair{"bfloat16", "bf16"}, NamePair{"float16", "fp16"},           NamePair{"half", "fp16"},
    NamePair{"f16", "fp16"},      NamePair{"float32", "fp32"},           NamePair{"f32", "fp32"},
    NamePair{"fp8", "fp8_e4m3"},  NamePair{"float8_e4m3fn", "fp8_e4m3"},
};

std::string_view translated(std::span<const NamePair> pairs, std::string_view name) {
  const auto pair = std::ranges::find(pairs, name, &NamePair::first);
  return pair == pairs.end() ? name : pair->second;
}

std::string excerpt(const json& value) {
  constexpr std::size_t kLongest = 60;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kLongest ? text : formatted("{}...", std::string_view(text).substr(0, kLongest));
}

std::string one_of(std::span<const std::string_view> choices) {
  return formatted("{}\"{}\"", choices.size() > 1 ? "one of " : "", joined(choices, "\", \""));
}

std::vector<std::string_view> names_of(std::initializer_list<DType> dtypes) {
  std::vector<std::string_view> names;
  for (const DType dtype : dtypes) names.push_back(name_of(dtype));
  return names;
}

// The number of choices if the value is none of them.
std::size_t position_among(std::span<const std::string_view> choices, const json& value) {
  if (!value.is_string()) return choices.size();
  std::string spelling = lower_case(value.get<std::string>());
  if (spelling.starts_with("torch.")) spelling.erase(0, spelling.find('.') + 1);
  const auto position_of = [&](std::string_view word) { return std::ranges::find(choices, word) - choices.begin(); };
  return std::min(position_of(spelling), position_of(translated(kDTypeSpellings, spelling)));
}

std::string describe(IntegerRange range) {
  if (range.least == range.most) return std::to_string(range.least);
  if (range.powers_of_two) return formatted("a power of two from {} to {}", range.least, range.most);
  const std::string kind = range.multiple_of > 1 ? formatted("a multiple of {}", range.multiple_of) : "an integer";
  return formatted("{} from {} to {}", kind, range.least, range.most);
}

}  // namespace

SpecFields::SpecFields(std::string_view json_bytes, std::string_view origin)
    : origin_(origin), object_(std::make_unique<json>(parse_json(json_bytes, origin))) {
  if (!object_->is_object()) refuse_spec(formatted("a spec must be a JSON object, but this is {}", excerpt(*object_)));
  // Without "op", no operator gets to check the names.
  for (const auto& field : object_->items()) {
    if (!object_->contains("op") && closest_name(translated(kForeignFields, field.key()), kCommonFields) == "op") {
      refuse_spec(formatted("unknown field {}; did you mean \"op\"?", excerpt(field.key())));
    }
  }
}

SpecFields::~SpecFields() = default;

void SpecFields::allow_only(std::initializer_list<std::string_view> names) const {
  std::vector<std::string_view> known(names);
  known.insert(known.end(), kCommonFields.begin(), kCommonFields.end());
  for (const auto& field : object_->items()) {
    if (std::ranges::find(known, field.key()) != known.end()) continue;
    const std::optional<std::string_view> meant = closest_name(translated(kForeignFields, field.key()), known);
    refuse_spec(formatted("unknown field {}; {}", excerpt(field.key()),
                          meant ? formatted("did you mean \"{}\"?", *meant) : "the fields are " + joined(known)));
  }
}

std::optional<int> SpecFields::optional_integer(std::string_view name, IntegerRange range) {
  if (find(name) == nullptr) return std::nullopt;
  return integer(name, range);
}

int SpecFields::integer(std::string_view name, IntegerRange range, std::optional<int> fallback) {
  const json* given = find(name);
  double value = std::numeric_limits<double>::quiet_NaN();
  if (given == nullptr && fallback) value = *fallback;
  if (given != nullptr && given->is_number()) value = given->get<double>();
  const bool valid = value >= range.least && value <= range.most && std::fmod(value, range.multiple_of) == 0 &&
                     (!range.powers_of_two || std::has_single_bit(static_cast<unsigned>(value)));
  if (!valid) refuse_value(name, describe(range));
  resolved_[std::string(name)] = std::to_string(static_cast<int>(value));
  return static_cast<int>(value);
}

float SpecFields::real(std::string_view name, std::optional<double> fallback) {
  const json* given = find(name);
  double value = std::numeric_limits<double>::quiet_NaN();
  if (given == nullptr && fallback) value = *fallback;
  if (given != nullptr && given->is_number()) value = given->get<double>();
  if (!(std::abs(value) <= std::numeric_limits<float>::max())) refuse_value(name, "a number that is finite in fp32");
  // Kernels see fp32, so that is what decides whether two specs are one. Adding zero folds -0 into 0.
  const float rounded = static_cast<float>(value) + 0.0F;
  resolved_[std::string(name)] = formatted("{}", rounded);
  return rounded;
}

std::optional<float> SpecFields::optional_positive_real(std::string_view name) {
  const json* given = find(name);
  if (given == nullptr) return std::nullopt;
  const float value = given->is_number() ? real(name, std::nullopt) : 0;
  if (value < std::numeric_limits<float>::min())
    refuse_value(name, "a positive number that is normal in fp32, or null for none");
  return value;
}

float SpecFields::real_if(bool has_feature, std::string_view name, double fallback, std::string_view feature) {
  const float value = real(name, fallback);
  if (has_feature) return value;
  if (value != static_cast<float>(fallback)) {
    refuse_spec(formatted("\"{}\" is {}, but has no effect without {}", name, value, feature));
  }
  return 0;
}

bool SpecFields::boolean(std::string_view name, bool fallback) {
  const json* given = find(name);
  if (given != nullptr && !given->is_boolean()) refuse_value(name, "true or false");
  const bool value = given != nullptr ? given->get<bool>() : fallback;
  resolved_[std::string(name)] = value ? "true" : "false";
  return value;
}

DType SpecFields::dtype(std::string_view name, std::initializer_list<DType> allowed, DType fallback) {
  const auto fallback_position = std::ranges::find(allowed, fallback) - allowed.begin();
  return std::data(allowed)[choice(name, names_of(allowed), fallback_position)];
}

std::size_t SpecFields::choice(std::string_view name, const std::vector<std::string_view>& choices,
                               std::optional<std::size_t> fallback) {
  const json* given = find(name);
  const std::size_t position = given == nullptr ? fallback.value_or(choices.size()) : position_among(choices, *given);
  if (position == choices.size()) refuse_value(name, one_of(choices));
  resolved_[std::string(name)] = formatted("\"{}\"", choices[position]);
  return position;
}

std::map<std::string, DType> SpecFields::dtypes_by_name(std::string_view name, std::initializer_list<DType> allowed,
                                                        std::size_t most) {
  const json* given = find(name);
  if (given == nullptr) return {};
  const std::vector<std::string_view> choices = names_of(allowed);
  if (!given->is_object()) refuse_value(name, formatted(R"(an object such as {{"name": "{}"}})", choices[0]));
  if (given->size() > most)
    refuse_spec(formatted("\"{}\" has {} names, but the limit is {}", name, given->size(), most));
  std::map<std::string, DType> dtypes;
  std::vector<std::string> members;
  for (const auto& [key, value] : given->get_ref<const json::object_t&>()) {
    const std::size_t position = position_among(choices, value);
    if (position == choices.size()) {
      refuse_spec(formatted("{} in \"{}\" is {}, but must be {}", excerpt(key), name, excerpt(value), one_of(choices)));
    }
    dtypes[key] = std::data(allowed)[position];
    members.push_back(formatted("{}: \"{}\"", json(key).dump(), choices[position]));
  }
  if (!members.empty()) resolved_[std::string(name)] = formatted("{{{}}}", joined(members));
  return dtypes;
}

void SpecFields::code(std::string_view name, const std::function<std::string(std::string_view)>& read) {
  const json* given = find(name);
  if (given == nullptr) return;
  if (!given->is_string()) refuse_value(name, "an expression in a string");
  try {
    resolved_[std::string(name)] = json(read(given->get_ref<const std::string&>())).dump();
  } catch (const Error& error) {
    refuse_spec(error.what());
  }
}

std::string SpecFields::remark(std::string_view name) const {
  const json* given = find(name);
  if (given != nullptr && !given->is_string()) refuse_value(name, "a string");
  return given != nullptr ? given->get<std::string>() : "";
}

void SpecFields::refuse_spec(std::string_view what) const { refuse("{}: {}", origin_, what); }

std::string SpecFields::canonical() const {
  std::vector<std::string> members;
  members.reserve(resolved_.size());
  for (const auto& [name, value] : resolved_) members.push_back(formatted("\"{}\": {}", name, value));
  return formatted("{{{}}}", joined(members));
}

const json* SpecFields::find(std::string_view name) const {
  const auto field = object_->find(name);
  return field == object_->end() || field->is_null() ? nullptr : &*field;
}

void SpecFields::refuse_value(std::string_view name, std::string_view expected) const {
  const json* given = find(name);
  if (given == nullptr) refuse_spec(formatted("the required field \"{}\" is missing; it must be {}", name, expected));
  refuse_spec(formatted("\"{}\" is {}, but must be {}", name, excerpt(*given), expected));
}

}  // namespace kernelgen
