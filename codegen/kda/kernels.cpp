#include "codegen/kda/kernels.h"

#include <algorithm>
#include <array>

namespace kernelgen {
namespace {

using kg::kda::kChunkThreads;
using kg::kda::kChunkWarps;
using kg::kda::kStateTileColumns;
using kg::kda::RingLayout;

// Writes a kg::kda::LayerConfig.
KernelStub config_of(const KdaKernels& kernels) {
  constexpr std::array kGates = {"kSoftplus", "kBounded", "kGiven"};
  constexpr std::array kBetas = {"kSigmoid", "kDoubleSigmoid", "kGiven"};
  constexpr std::array kNorms = {"kSigmoid", "kSilu"};
  const KdaSpec& spec = kernels.spec;
  KernelStub stub;
  const auto choice = [&](std::string_view type, std::string_view value) {
    stub.constant("auto", formatted("k{}", type), formatted("kg::kda::{}::{}", type, value));
  };
  stub.element_type("Element", spec.dtype);
  stub.element_type("StateElement", spec.state_dtype);
  // The norm takes any size of output to about 1, so until then an output needs more range than fp16 has.
  stub.element_type("RawOutput", spec.output_norm ? DType::kBf16 : spec.dtype);
  stub.constant("kHeads", spec.num_heads);
  stub.constant("kValueHeads", spec.num_v_heads);
  stub.constant("kValueHeadsPerKey", spec.group_size());
  stub.constant("kHeadDim", spec.head_dim);
  stub.constant("kValueDim", spec.v_head_dim);
  stub.constant("kStateByValue", spec.state_by_value);
  stub.constant("kScale", spec.scale);
  stub.constant("kL2Norm", spec.qk_l2norm);
  choice("Gate", kGates.at(static_cast<std::size_t>(spec.gate)));
  choice("Beta", kBetas.at(static_cast<std::size_t>(spec.beta)));
  choice("OutputNorm", spec.output_norm ? kNorms.at(static_cast<std::size_t>(*spec.output_norm)) : "kNone");
  stub.constant("kLowerBound", spec.lower_bound);
  stub.constant("kDecayByHead", spec.decay_by_head);
  stub.constant("kConvWidth", spec.conv_width.value_or(0));
  stub.constant("kNormEps", spec.norm_eps);
  stub.constant("kSpeculative", spec.speculative);
  stub.constant("kCheckpointTokens", spec.checkpoint_tokens.value_or(0));
  return stub;
}

bool may_overshoot(const KdaSpec& spec) { return spec.beta != KdaSpec::Beta::kSigmoid || !spec.qk_l2norm; }

// What tells the kernels that take tokens in chunks apart.
struct ChunkedKernel {
  KernelStub::Entry entry;  // but for its threads and shared memory
  int columns;              // a block's value channels
  int consumers;
  int most_stages;
  int lent_registers;  // that plain chunks need, if the block has sixteen warps
  bool outputs;        // or else it takes the chunks backwards, and without their queries
};

RingLayout fitted_ring(const KdaKernels& kernels, const ChunkedKernel& kernel, bool precise) {
  const KdaSpec& spec = kernels.spec;
  const kg::kda::ChunkLayout chunk{.head_dim = spec.head_dim,
                                   .columns = kernel.columns,
                                   .halo_rows = spec.conv_width ? kg::kda::kConvTaps - 1 : 0,
                                   .decay_by_head = spec.decay_by_head,
                                   .fp32_gates = spec.gate == KdaSpec::Gate::kGiven && !spec.decay_by_head,
                                   .precise = precise};
  const int static_bytes =
      kg::round_up(kg::kda::kRunBytes + kg::kda::head_weight_bytes(spec.head_dim, spec.v_head_dim), kg::kSwizzleBytes);
  const int stages = std::min(kernel.most_stages, (kernels.target.max_shared_bytes - static_bytes) / chunk.bytes());
  return {chunk, kernel.consumers, stages};
}

// Writes a kg::kda::ChunkedConfig.
GeneratedKernel generate(const KdaKernels& kernels, ChunkedKernel kernel) {
  const KdaSpec& spec = kernels.spec;
  RingLayout ring = fitted_ring(kernels, kernel, false);
  RingLayout precise_ring = fitted_ring(kernels, kernel, may_overshoot(spec));
  if (kernels.target.has_wgmma() && ring.threads() > 3 * kg::kWarpgroupThreads) {
    ring.lent_registers = kernel.lent_registers;
    // Precise chunks go through mma.sync, where the recurrence needs fewer registers, and their producers need more.
    precise_ring.lent_registers = kernel.lent_registers / (kernel.outputs ? precise_ring.chunk.terms() : 1);
  }
  KernelStub stub = config_of(kernels);
  for (const auto& [name, layout] : {std::pair("kRing", ring), std::pair("kPreciseRing", precise_ring)}) {
    stub.constant("kg::kda::RingLayout", name,
                  formatted("{{\n      .chunk = {{kHeadDim, {}, {}, kDecayByHead, {}, {}}}, .consumers = {}, .stages = "
                            "{}, .lent_registers = {}}}",
                            layout.chunk.columns, layout.chunk.halo_rows, layout.chunk.fp32_gates, layout.chunk.precise,
                            layout.consumers, layout.stages, layout.lent_registers));
  }
  stub.constant("kMayOvershoot", may_overshoot(spec));
  stub.constant("kOutputs", kernel.outputs);
  stub.constant("kBackwards", !kernel.outputs);
  stub.constant("kWgmma", kernels.target.has_wgmma() && ring.consumers % kg::kWarpgroupWarps == 0 &&
                              spec.head_dim >= kg::kPanelColumns);
  kernel.entry.threads = ring.threads();
  kernel.entry.shared_bytes = std::max(ring.bytes(), precise_ring.bytes());
  kernel.entry.tiles += formatted(", in chunks of {} tokens, {} stages", kg::kda::kChunkTokens, ring.stages);
  return stub.finish(kernel.entry);
}

}  // namespace

// While one block of an SM computes, the other keeps the memory busy.
GeneratedKernel KdaKernels::decode() const {
  const int threads = kg::kda::decode_threads(spec.head_dim, spec.v_head_dim);
  const std::string tiles = formatted("a value head token by token, {} x {} state values at a time", spec.head_dim,
                                      kg::kda::slice_columns(spec.head_dim, spec.v_head_dim));
  return config_of(*this).finish({"kda/decode.cuh", "decode", "kda_decode", threads, 2, 0, tiles});
}

GeneratedKernel KdaKernels::fused() const {
  const int columns = kg::kda::slice_columns(spec.head_dim, spec.v_head_dim);
  // Over twelve warps leave each thread 128 registers. At head size 256 the state alone fills those. Two tiles of state
  // need a few more, as do precise chunks where no registers are lent.
  const bool few_warps = spec.head_dim == 256 || columns == 256 || (may_overshoot(spec) && !target.has_wgmma());
  const std::string tiles = formatted("{} value channels of a head", columns);
  return generate(*this, {.entry = {"kda/fused.cuh", "fused", "kda_fused", 0, 1, 0, tiles},
                          .columns = columns,
                          .consumers = std::min(columns / kStateTileColumns, kChunkWarps),
                          .most_stages = few_warps ? 4 : 8,
                          .lent_registers = spec.head_dim == 128 ? 16 : 0,
                          .outputs = true});
}

// Precise chunks barely fit the registers beside a summary of 128 x 256 values. On the cards with little shared memory
// they spill, so there a block takes half of the value channels. DRAM bounds those cards' summaries in any case.
int KdaKernels::summary_columns() const {
  const int columns = kg::kda::slice_columns(spec.head_dim, spec.v_head_dim);
  const bool spills = may_overshoot(spec) && spec.head_dim == 128 && target.max_shared_bytes < 128 << 10;
  return spills ? std::min(columns, 64) : columns;
}

// A summary fills half of an SM's registers. Sixteen warps fit only if the producers can lend some of theirs.
GeneratedKernel KdaKernels::summarise() const {
  const std::string tiles = "the transition matrix of a part of a long sequence, for a value head";
  return generate(*this, {.entry = {"kda/summary.cuh", "summarise", "kda_summarise", 0, 1, 0, tiles},
                          .columns = summary_columns(),
                          .consumers = kChunkWarps,
                          .most_stages = target.has_wgmma() ? 8 : 4,
                          .lent_registers = 40,
                          .outputs = false});
}

GeneratedKernel KdaKernels::join() const {
  const int warps = spec.head_dim / kStateTileColumns;
  const int columns = std::min(spec.v_head_dim, kChunkWarps * kStateTileColumns);
  const std::string tiles = formatted("{} to {} value channels of a head, part by part", kStateTileColumns, columns);
  return config_of(*this).finish(
      {"kda/join.cuh", "join", "kda_join", warps * kg::kWarpSize, 1, 4 * spec.head_dim * columns, tiles});
}

GeneratedKernel KdaKernels::finish() const {
  const std::string tiles = formatted("a value head's {} tokens", kg::kda::kRoundTokens);
  return config_of(*this).finish({"kda/epilogue.cuh", "epilogue", "kda_finish", kChunkThreads, 1, 0, tiles});
}

}  // namespace kernelgen
