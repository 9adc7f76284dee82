#include "runtime/python/native/borrowed_call.h"

#include <string_view>
#include <unordered_map>

#include "support/error.h"

namespace kernelgen::python {
namespace {

// How the objects of one Python type give their tensors.
struct TensorType {
  const dlpack::Exchange* exchange = nullptr;
  bool has_view = false;
  nb::handle write_hook;  // PyTorch's alone, which also have `requires_grad`
};

const dlpack::Exchange* usable_exchange(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kExchangeName) == 0) return nullptr;
  const auto* table = static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kExchangeName));
  while (table != nullptr && table->version.major != dlpack::kMajorVersion) table = table->older;
  return table != nullptr && table->view_of_object != nullptr ? table : nullptr;
}

// The GIL guards the map. Its types are never released, so that no other can take their address.
TensorType type_of(nb::handle object) {
  static std::unordered_map<PyObject*, TensorType> known;
  const nb::handle type = object.type();
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const nb::module_ frameworks = nb::module_::import_("kernelgen._frameworks");
  nb::object write_hook = frameworks.attr("write_hook")(type);
  const TensorType described{usable_exchange(frameworks.attr("exchange_api")(type)), type.is(frameworks.attr("Tensor")),
                             write_hook.is_none() ? nb::handle() : write_hook.release()};
  return known[type.inc_ref().ptr()] = described;
}

bool needs_gradient(nb::handle tensor) {
  static const nb::handle attribute = PyUnicode_InternFromString("requires_grad");
  return nb::getattr(tensor, attribute).is(nb::handle(Py_True));
}

bool gate_is_open(nb::handle tensor) {
  static const nb::handle gate = PyUnicode_InternFromString("_gate");
  static const nb::handle refusal = PyUnicode_InternFromString("refusal");
  return nb::getattr(nb::getattr(tensor, gate), refusal).is_none();
}

const View& view_of(nb::handle tensor) {
  static const nb::handle attribute = PyUnicode_InternFromString("_view");
  return nb::cast<const View&>(nb::getattr(tensor, attribute));
}

std::int64_t hint_from(const char* name, nb::handle value) {
  if (value.is_none()) return 0;
  const std::int64_t hint = PyLong_AsLongLong(value.ptr());
  if (hint != -1 || PyErr_Occurred() == nullptr) return hint;
  PyErr_Clear();
  refuse("{} is {}, but a hint is a length, or 0 for none", name, nb::repr(value).c_str());
}

// The message of the Python exception that is set, less the C++ backtrace that PyTorch may add.
std::string take_python_error() {
  const std::string message = nb::str(nb::python_error().value()).c_str();
  return message.substr(0, message.find('\n'));
}

}  // namespace

kernelgen_tensor tensor_in_capsule(const char* name, nb::handle capsule, bool written) {
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kOldTensorName) != 0) {
    return *static_cast<const kernelgen_tensor*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kOldTensorName));
  }
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kTensorName) == 0) refuse("{}: did not give a DLPack capsule", name);
  const auto* managed = static_cast<dlpack::ManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kTensorName));
  if (managed->version.major != dlpack::kMajorVersion) {
    refuse("{}: is of DLPack {}.x, but must be of {}.x", name, managed->version.major, dlpack::kMajorVersion);
  }
  if (written && (managed->flags & dlpack::kReadOnly) != 0) refuse("{}: is written, but is read-only", name);
  if (written && (managed->flags & dlpack::kCopied) != 0) refuse("{}: is written, but exports only a copy", name);
  return managed->tensor;
}

bool BorrowedCall::borrow(const nb::dict& arguments, bool gradients) {
  gradients_ = gradients;
  for (const auto& [key, value] : arguments) {
    Py_ssize_t length = 0;
    const char* const name = PyUnicode_AsUTF8AndSize(key.ptr(), &length);
    if (name == nullptr) throw nb::python_error();
    // A spec's own inputs shadow the options.
    const int position = find_tensor(signature_, std::string_view(name, length));
    if (position < 0) {
      if (!borrow_option(name, value)) return false;
    } else if (!value.is_none()) {
      const bool written = signature_[position].written();
      if (!borrow_tensor(name, value, written, tensors_[position])) return false;
      arguments_[call_.argument_count++] = {name, &tensors_[position]};
      if (written) written_[key] = value;
    }
  }
  return true;
}

const nb::dict& BorrowedCall::report_writes() const {
  if (write_hook_) write_hook_(hooked_);
  return written_;
}

bool BorrowedCall::borrow_option(const char* name, nb::handle value) {
  const std::string_view option = name;
  if (option == "workspace") return value.is_none() || borrow_tensor(name, value, true, workspace_.emplace());
  if (option != "max_q_len" && option != "max_kv_len") refuse_unknown_tensor(signature_, option);
  (option == "max_q_len" ? call_.max_q_len : call_.max_kv_len) = hint_from(name, value);
  return true;
}

bool BorrowedCall::borrow_tensor(const char* name, nb::handle value, bool written, kernelgen_tensor& tensor) {
  const TensorType type = type_of(value);
  if (type.exchange != nullptr) {
    if (type.write_hook) {
      if (gradients_ && needs_gradient(value)) return false;
      if (written) hooked_.append(value);
      write_hook_ = type.write_hook;
    }
    if (type.exchange->view_of_object(value.ptr(), &tensor) != 0) {
      refuse("{}: has no DLPack form: {}", name, take_python_error());
    }
    if (exchange_ == nullptr) exchange_ = type.exchange;
    // Two libraries have two current streams, which Python orders.
    if (exchange_ != type.exchange && tensor.device.type == KERNELGEN_DEVICE_CUDA) return false;
  } else if (type.has_view) {
    if (!gate_is_open(value)) return false;
    const View& view = view_of(value);
    tensor = *view.tensor;
    if (!workspace_ || &tensor != &*workspace_) pooled_.add(static_cast<int>(&tensor - tensors_.data()), view);
  } else if (nb::isinstance<nb::tuple>(value) && nb::len(value) == 2 && nb::isinstance<nb::capsule>(value[0])) {
    tensor = tensor_in_capsule(name, value[0], written);
    if (!value[1].is_none()) tensor.dtype = dtype_named(nb::str(value[1]).c_str(), name);
  } else {
    return false;
  }
  return true;
}

}  // namespace kernelgen::python
