// kernelgen's C++ API: RAII handles and exceptions over kernelgen.h, which states the contracts. Needs C++17.
#pragma once

#if !defined(__cplusplus) || __cplusplus < 201703L
#error "kernelgen.hpp needs C++17 or later; kernelgen.h serves C and older C++"
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "kernelgen/kernelgen.h"

namespace kernelgen {
inline namespace v1 {

class Exception : public std::runtime_error {
 public:
  Exception(kernelgen_status status, const char* message) : std::runtime_error(message), status_(status) {}
  kernelgen_status status() const { return status_; }

 private:
  kernelgen_status status_;
};

namespace detail {
inline void check(kernelgen_status status) {
  if (status != KERNELGEN_OK) throw Exception(status, kernelgen_last_error());
}
}  // namespace detail

inline constexpr kernelgen_device kSimulator{KERNELGEN_DEVICE_HOST, 0};
constexpr kernelgen_device cuda_device(std::int32_t index = 0) { return {KERNELGEN_DEVICE_CUDA, index}; }

inline constexpr kernelgen_dtype kBf16{KERNELGEN_TYPE_BFLOAT, 16, 1};
inline constexpr kernelgen_dtype kFp16{KERNELGEN_TYPE_FLOAT, 16, 1};
inline constexpr kernelgen_dtype kFp32{KERNELGEN_TYPE_FLOAT, 32, 1};
inline constexpr kernelgen_dtype kInt32{KERNELGEN_TYPE_INT, 32, 1};

// Describes memory that the caller owns. With no strides it is dense and row-major.
class Tensor {
 public:
  Tensor(const void* data, kernelgen_device device, kernelgen_dtype dtype, std::initializer_list<std::int64_t> shape,
         std::initializer_list<std::int64_t> strides = {})
      : view_{const_cast<void*>(data), device, static_cast<std::int32_t>(shape.size()), dtype, nullptr, nullptr, 0} {
    if (shape.size() > shape_.size() || (strides.size() != 0 && strides.size() != shape.size())) {
      throw Exception(KERNELGEN_BAD_INPUT, "a tensor has at most 4 dimensions, and a stride for each or for none");
    }
    std::copy(shape.begin(), shape.end(), shape_.begin());
    std::copy(strides.begin(), strides.end(), strides_.begin());
    point_at_own_arrays(strides.size() != 0);
  }
  Tensor(const Tensor& other) { *this = other; }
  Tensor& operator=(const Tensor& other) {
    if (this == &other) return *this;
    view_ = other.view_;
    shape_ = other.shape_;
    strides_ = other.strides_;
    point_at_own_arrays(view_.strides != nullptr);
    return *this;
  }

  // Lets a call read {{"q", q}, ...}.
  operator const kernelgen_tensor*() const { return &view_; }  // NOLINT(google-explicit-constructor)

 private:
  void point_at_own_arrays(bool strided) {
    view_.shape = shape_.data();
    view_.strides = strided ? strides_.data() : nullptr;
  }

  kernelgen_tensor view_{};
  std::array<std::int64_t, 4> shape_{};
  std::array<std::int64_t, 4> strides_{};
};

struct Limits {
  std::int64_t max_tokens = 0;
  std::int64_t max_sequences = 0;
  std::int64_t max_kv_len = 0;
};

struct LaunchOptions {
  void* stream = nullptr;
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  std::int64_t max_q_len = 0;
  std::int64_t max_kv_len = 0;
  std::uint64_t zero_padding = 0;
};

class Operator {
 public:
  explicit Operator(kernelgen_operator* owned) : handle_(owned, kernelgen_operator_destroy) {}

  const char* spec() const {
    const char* json = nullptr;
    detail::check(kernelgen_operator_spec(get(), &json));
    return json;
  }

  std::vector<kernelgen_parameter> signature() const {
    const kernelgen_parameter* parameters = nullptr;
    std::size_t count = 0;
    detail::check(kernelgen_operator_signature(get(), &parameters, &count));
    return {parameters, parameters + count};
  }

  void compile(const std::string& arch) const { detail::check(kernelgen_compile(get(), arch.c_str())); }
  void prepare(kernelgen_device device) const { detail::check(kernelgen_prepare(get(), device)); }

  std::size_t workspace_size(kernelgen_device device, const Limits& limits) const {
    const kernelgen_limits raw{sizeof raw, limits.max_tokens, limits.max_sequences, limits.max_kv_len};
    std::size_t bytes = 0;
    detail::check(kernelgen_workspace_size(get(), device, &raw, &bytes));
    return bytes;
  }

  void launch(const kernelgen_argument* arguments, std::size_t count, const LaunchOptions& options) const {
    const kernelgen_call call{sizeof call,       arguments,          count,
                              options.stream,    options.workspace,  options.workspace_bytes,
                              options.max_q_len, options.max_kv_len, options.zero_padding};
    detail::check(kernelgen_launch(get(), &call));
  }
  void launch(std::initializer_list<kernelgen_argument> arguments, const LaunchOptions& options) const {
    launch(arguments.begin(), arguments.size(), options);
  }
  void launch(const std::vector<kernelgen_argument>& arguments, const LaunchOptions& options) const {
    launch(arguments.data(), arguments.size(), options);
  }

  kernelgen_operator* get() const { return handle_.get(); }

 private:
  std::unique_ptr<kernelgen_operator, void (*)(kernelgen_operator*)> handle_;
};

class Context {
 public:
  // Fills in options.struct_size.
  explicit Context(kernelgen_options options = {}) : handle_(nullptr, kernelgen_context_destroy) {
    options.struct_size = sizeof options;
    kernelgen_context* context = nullptr;
    detail::check(kernelgen_context_create(&options, &context));
    handle_.reset(context);
  }

  Operator load_json(std::string_view json) const {
    kernelgen_operator* op = nullptr;
    detail::check(kernelgen_operator_from_json(get(), json.data(), json.size(), &op));
    return Operator(op);
  }
  Operator load_file(const std::string& path) const {
    kernelgen_operator* op = nullptr;
    detail::check(kernelgen_operator_from_file(get(), path.c_str(), &op));
    return Operator(op);
  }

  kernelgen_counters counters() const {
    kernelgen_counters result{sizeof result, 0, 0, 0};
    detail::check(kernelgen_context_counters(get(), &result));
    return result;
  }

  void check() const { detail::check(kernelgen_context_check(get())); }

  std::size_t store_launch_blocks() const {
    std::size_t count = 0;
    detail::check(kernelgen_context_store_launch_blocks(get(), &count));
    return count;
  }

  kernelgen_context* get() const { return handle_.get(); }

 private:
  std::unique_ptr<kernelgen_context, void (*)(kernelgen_context*)> handle_;
};

// Each spec's JSON by its name. Fills in options.struct_size.
inline std::map<std::string, std::string> model_specs(std::string_view config, kernelgen_model_options options = {}) {
  options.struct_size = sizeof options;
  std::map<std::string, std::string> specs;
  const auto keep = [](void* kept, const char* name, const char* json) {
    static_cast<decltype(specs)*>(kept)->emplace(name, json);
  };
  detail::check(kernelgen_model_specs(config.data(), config.size(), &options, keep, &specs));
  return specs;
}

// Gives the report's JSON. Fills in both struct_size fields.
inline std::string warm(kernelgen_options options, kernelgen_warm_options request) {
  std::string report;
  options.struct_size = sizeof options;
  request.struct_size = sizeof request;
  const auto keep = [](void* kept, const char* json) { *static_cast<std::string*>(kept) = json; };
  detail::check(kernelgen_warm(&options, &request, keep, &report));
  return report;
}

}  // namespace v1
}  // namespace kernelgen
