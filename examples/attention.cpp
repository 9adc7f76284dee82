// Causal attention over one sequence of three tokens. The tensors are in host memory, so it runs on the simulator.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <kernelgen/kernelgen.hpp>
#include <memory>

using namespace kernelgen;

float from_bf16(std::uint16_t value) {
  const std::uint32_t bits = std::uint32_t{value} << 16;
  float result = 0;
  std::memcpy(&result, &bits, sizeof result);
  return result;
}

int main() try {
  // Once, when the model loads.
  const kernelgen_device device = kSimulator;  // or cuda_device(0), with device memory and a stream
  const Operator attention =
      Context().load_json(R"({"op": "attention", "num_heads": 8, "num_kv_heads": 2, "head_dim": 64})");
  attention.prepare(device);
  LaunchOptions options;
  options.workspace_bytes = attention.workspace_size(device, {/*tokens*/ 4096, /*sequences*/ 64, /*keys*/ 8192});
  const std::unique_ptr<void, void (*)(void*)> workspace(std::aligned_alloc(256, options.workspace_bytes), std::free);
  options.workspace = workspace.get();

  // With zero queries all keys weigh the same, so each output is the mean of the values so far.
  alignas(16) std::uint16_t q[3][8][64] = {}, k[3][2][64] = {}, v[3][2][64] = {}, out[3][8][64];
  v[0][0][0] = 0x40C0;  // 6 in bf16
  const std::int32_t offsets[] = {0, 3};

  // For each layer of each step.
  attention.launch({{"q", Tensor(q, device, kBf16, {3, 8, 64})},
                    {"cu_seqlens_q", Tensor(offsets, device, kInt32, {2})},
                    {"k", Tensor(k, device, kBf16, {3, 2, 64})},
                    {"v", Tensor(v, device, kBf16, {3, 2, 64})},
                    {"cu_seqlens_k", Tensor(offsets, device, kInt32, {2})},
                    {"out", Tensor(out, device, kBf16, {3, 8, 64})}},
                   options);
  std::printf("%g %g %g\n", from_bf16(out[0][0][0]), from_bf16(out[1][0][0]), from_bf16(out[2][0][0]));  // 6 3 2
} catch (const Exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
