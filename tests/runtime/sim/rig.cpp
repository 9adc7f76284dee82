#include "tests/runtime/sim/rig.h"

#include <stdexcept>

namespace kernelgen::sim {

ScopedDevice::ScopedDevice(std::string_view target) {
  CUcontext context = nullptr;
  must(driver().primary_context_retain(&context, device_ordinal(parse_target(target), 4)));
  must(driver().context_push(context));
}

ScopedDevice::~ScopedDevice() {
  driver().declare_buffers({});
  driver().context_pop(nullptr);
}

void must(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error(driver().describe_fault());
}

CUfunction load_function(const std::string& ptx, const char* name) {
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  must(driver().module_load_data(&module, ptx.c_str()));
  must(driver().module_get_function(&function, module, name));
  return function;
}

CUresult MapSpec::encode(CUtensorMap* map) const {
  return driver().tensor_map_encode_tiled(
      map, type, static_cast<U32>(sizes.size()), host_pointer(address), sizes.data(), strides.data(), box.data(),
      steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, fill);
}

std::string Snippet::ptx() const {
  // All of this is on the first line, so the body's lines count from 2.
  constexpr std::string_view kPrologue =
      "{ .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<16>, %t, %block, %s, %my_s;"
      ".reg .b64 %d<8>, %in, %out, %my_in, %my_out; .shared .align 128 .b8 tile[8192];"
      "ld.param.u64 %in, [in]; ld.param.u64 %out, [out]; mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x;"
      "mad.wide.u32 %my_in, %t, 4, %in; mad.wide.u32 %my_out, %t, 4, %out;"
      "mov.u32 %s, tile; mad.lo.u32 %my_s, %t, 4, %s;";
  return formatted(
      ".version 9.0 .target {} .address_size 64 {} .entry test(.param .u64 in, .param .u64 out{}) {} {}{}\n{}\n}}",
      target, module_variables, map ? ", .param .align 64 .b8 map[128]" : "", directives, kPrologue,
      map ? ".reg .b64 %map; cvta.param.u64 %map, map;" : "", body);
}

CUresult Snippet::launch(CUfunction function, CUstream stream, void** arguments) const {
  CUlaunchAttribute attribute{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  attribute.value.programmaticStreamSerializationAllowed = dependent ? 1 : 0;
  const CUlaunchConfig config{blocks, 1, 1, threads, 1, 1, 0, stream, &attribute, 1};
  return driver().launch_kernel_ex(&config, function, arguments, nullptr);
}

Outcome run(const Snippet& snippet) {
  const ScopedDevice device(snippet.target);
  const std::vector<U32> in = for_threads(kBufferWords, [](U32 index) { return index; });
  Outcome outcome{.out = std::vector<U32>(kBufferWords)};
  std::array buffers = {buffer_of("in", in, DeclaredBuffer::Use::kRead),
                        buffer_of("out", outcome.out, DeclaredBuffer::Use::kWrite)};
  CUtensorMap map{};
  if (std::optional<MapSpec> spec = snippet.map) {
    spec->address += buffers[snippet.maps_out ? 1 : 0].address;
    must(spec->encode(&map));
  }
  std::array<void*, 3> arguments = {&buffers[0].address, &buffers[1].address, &map};
  driver().declare_buffers(buffers);
  take_counters();
  CUmodule module = nullptr;
  outcome.result = driver().module_load_data(&module, snippet.ptx().c_str());
  if (outcome.result == CUDA_SUCCESS) {
    CUfunction function = nullptr;
    must(driver().module_get_function(&function, module, "test"));
    outcome.result = snippet.launch(function, nullptr, arguments.data());
  }
  if (outcome.result != CUDA_SUCCESS) outcome.fault = driver().describe_fault();
  outcome.counters = take_counters();
  return outcome;
}

std::string wait_on(std::string_view barrier, std::string_view parity) {
  return formatted("{{ .reg .pred over; again: mbarrier.try_wait.parity.shared.b64 over, {}, {}; @!over bra again; }}",
                   barrier, parity);
}

std::vector<U32> results_of(Snippet snippet) {
  snippet.body += "\nst.global.u32 [%my_out], %r0;";
  Outcome outcome = run(snippet);
  must(outcome.result);
  outcome.out.resize(snippet.threads);
  return outcome.out;
}

}  // namespace kernelgen::sim
