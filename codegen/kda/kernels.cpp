#include "codegen/kda/kernels.h"

#include <array>

namespace kernelgen {
namespace {

using kg::kda::kChunkThreads;
using kg::kda::kChunkWarps;
using kg::kda::kStateTileColumns;
using kg::kda::RoundLayout;

// A warp group needs two warps at least: one solves while the others convolve the values.
constexpr int kMostRoundChunks = kChunkWarps / 2;
// Three chunks in flight cover the latency of DRAM.
constexpr int kMostScanStages = 4;

RoundLayout fitted_round(const KdaSpec& spec, const Target& target, int most_chunks, bool precise) {
  const int halo_rows = spec.conv_width ? kg::kda::kConvTaps - 1 : 0;
  const bool fp32_gates = spec.gate == KdaSpec::Gate::kGiven && !spec.decay_by_head;
  RoundLayout round{{spec.head_dim, spec.v_head_dim, halo_rows, fp32_gates, precise}, most_chunks};
  while (round.dynamic_bytes() + round.weight_bytes() > target.max_shared_bytes) round.chunks /= 2;
  return round;
}

std::string text_of(const RoundLayout& round) {
  return formatted("{} tokens in chunks of {}", round.tokens(), kg::kda::kChunkTokens);
}

// Writes a kg::kda::ChunkedConfig.
KernelStub config_of(const KdaKernels& kernels) {
  constexpr std::array kGates = {"kSoftplus", "kBounded", "kGiven"};
  constexpr std::array kBetas = {"kSigmoid", "kDoubleSigmoid", "kGiven"};
  constexpr std::array kNorms = {"kSigmoid", "kSilu"};
  const KdaSpec& spec = kernels.spec;
  KernelStub stub;
  const auto choice = [&](std::string_view type, std::string_view value) {
    stub.constant("auto", formatted("k{}", type), formatted("kg::kda::{}::{}", type, value));
  };
  const auto layout = [&](std::string_view name, const RoundLayout& round) {
    stub.constant("kg::kda::RoundLayout", name,
                  formatted("{{\n      .chunk = {{kHeadDim, kValueDim, {}, {}, {}}}, .chunks = {}}}",
                            round.chunk.halo_rows, round.chunk.fp32_gates, round.chunk.precise, round.chunks));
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
  layout("kRound", kernels.round);
  layout("kPreciseRound", kernels.precise_round);
  stub.constant("kMayOvershoot", kernels.precise_round.chunk.precise);
  stub.constant("kPreparedStride", kernels.prepared_stride());
  stub.constant("kScanStages", kernels.scan_stages);
  return stub;
}

}  // namespace

KdaKernels::KdaKernels(const KdaSpec& layer, const Target& target)
    : spec(layer),
      round(fitted_round(spec, target, kMostRoundChunks, false)),
      precise_round(round),
      scan_stages(std::min(kMostScanStages, target.max_shared_bytes / round.chunk.prepared().bytes())) {
  if (spec.beta == KdaSpec::Beta::kSigmoid && spec.qk_l2norm) return;
  // Half as many chunks of twice the size leave room for as many blocks on an SM.
  precise_round = fitted_round(spec, target, std::max(round.chunks / 2, 1), true);
}

// While one block of an SM computes, the other keeps the memory busy.
GeneratedKernel KdaKernels::decode() const {
  const int threads = kg::kda::decode_threads(spec.head_dim, spec.v_head_dim);
  const std::string tiles = formatted("a value head token by token, {} x {} state values at a time", spec.head_dim,
                                      kg::kda::slice_columns(spec.head_dim, spec.v_head_dim));
  return config_of(*this).finish({"kda/decode.cuh", "decode", "kda_decode", threads, 2, 0, tiles});
}

GeneratedKernel KdaKernels::fused() const {
  const std::string tiles = "a q/k head, in rounds of " + text_of(round);
  return config_of(*this).finish({"kda/fused.cuh", "fused", "kda_fused", kChunkThreads, 1, round_bytes(), tiles});
}

GeneratedKernel KdaKernels::summarise() const {
  const std::string tiles = "the transition matrix of a part of a long sequence, for a value head";
  return config_of(*this).finish(
      {"kda/summary.cuh", "summarise", "kda_summarise", kChunkThreads, 1, round_bytes(), tiles});
}

GeneratedKernel KdaKernels::join() const {
  const int warps = spec.head_dim / kStateTileColumns;
  const int columns = std::min(spec.v_head_dim, kChunkWarps * kStateTileColumns);
  const std::string tiles = formatted("{} to {} value channels of a head, part by part", kStateTileColumns, columns);
  return config_of(*this).finish(
      {"kda/join.cuh", "join", "kda_join", warps * kg::kWarpSize, 1, 4 * spec.head_dim * columns, tiles});
}

GeneratedKernel KdaKernels::finish() const {
  const std::string tiles = formatted("a value head's {} tokens", round.tokens());
  return config_of(*this).finish({"kda/epilogue.cuh", "epilogue", "kda_finish", kChunkThreads, 1, 0, tiles});
}

}  // namespace kernelgen
