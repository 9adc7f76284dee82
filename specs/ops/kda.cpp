#include "specs/ops/kda.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "specs/spec_fields.h"
#include "support/error.h"

namespace kernelgen {
namespace {

constexpr IntegerRange kStateSizes{.least = 32, .most = 256, .powers_of_two = true};
constexpr IntegerRange kCheckpointIntervals{64, 1 << 30, 64};
constexpr double kUsualLowerBound = -5;
constexpr double kUsualNormEps = 1e-5;

// For a field that only a `feature` reads. Without the feature the result is 0, and any value but the default is
// refused, as it would be ignored.
float real_if(bool has_feature, const SpecFields& fields, std::string_view name, double usual,
              std::string_view feature) {
  const float value = fields.get<float>(name);
  if (has_feature) return value;
  if (value != static_cast<float>(usual)) {
    fields.refuse_spec(formatted("\"{}\" is {}, but has no effect without {}", name, value, feature));
  }
  return 0;
}

// Sequences may share a slot only if all of them just read it. Otherwise they would race.
class SlotUsers {
 public:
  explicit SlotUsers(std::int64_t slots) : slots_(slots) {}

  // `column` is left out for a tensor of one dimension.
  struct Entry {
    const IndexTensor& indices;
    std::int64_t sequence;
    std::optional<std::int64_t> column;

    std::int64_t slot() const { return indices.at(sequence, column.value_or(0)); }
    [[noreturn]] void refuse_because(std::string_view why) const {
      refuse("{}[{}{}] is {}, but {}", indices.name(), sequence, column ? formatted(", {}", *column) : "", slot(), why);
    }
  };

  // A sequence reads before it writes, and sequences come in order.
  void read(const Entry& entry) { use(entry, false); }
  // Returns whether the sequence has written the slot already.
  bool write(const Entry& entry) { return entry.slot() >= 0 && std::exchange(use(entry, true).writes, true); }

 private:
  struct FirstUser {
    std::int64_t sequence;
    bool writes = false;
  };

  FirstUser& use(const Entry& entry, bool writes) {
    if (entry.slot() >= slots_) entry.refuse_because(formatted("state has {} slots", slots_));
    FirstUser& first = users_.try_emplace(entry.slot(), FirstUser{entry.sequence}).first->second;
    if (first.sequence != entry.sequence && (writes || first.writes)) {
      entry.refuse_because(formatted("sequence {} uses that slot too", first.sequence));
    }
    return first;
  }

  std::int64_t slots_;
  std::unordered_map<std::int64_t, FirstUser> users_;
};

// Returns the column of state_indices that the sequence starts from. If the slot there is negative, it is padding,
// and need not be a valid draft. Where num_accepted names no column, the first decides.
std::int64_t check_draft(const HostMetadata& metadata, std::int64_t sequence, std::int64_t length) {
  const IndexTensor indices = metadata["state_indices"];
  const std::int64_t width = indices.size(1);
  const std::int64_t accepted = metadata["num_accepted"].at(sequence);
  const bool names_column = accepted >= 1 && accepted <= width;
  const std::int64_t start = names_column ? accepted - 1 : 0;
  if (width != 0 && indices.at(sequence, start) < 0) return start;
  if (length > width) {
    refuse("cu_seqlens gives sequence {} {} tokens, but a row of state_indices has {} slots", sequence, length, width);
  }
  if (!names_column) {
    refuse("num_accepted[{}] is {}, but must be from 1 to {}, the width of state_indices", sequence, accepted, width);
  }
  return start;
}

// A kernel may go back to the start state after it has passed a checkpoint, so none may replace that.
void check_checkpoints(const IndexTensor& indices, std::int64_t reached, const SlotUsers::Entry& start,
                       SlotUsers& users) {
  for (std::int64_t column = 0; column < std::min(reached, indices.size(1)); ++column) {
    const SlotUsers::Entry checkpoint{indices, start.sequence, column};
    if (checkpoint.slot() == start.slot()) checkpoint.refuse_because("the sequence starts from that slot");
    if (users.write(checkpoint)) checkpoint.refuse_because("the sequence writes that slot twice");
  }
}

}  // namespace

FieldTable KdaSpec::field_table() {
  constexpr Required kLayout{
      R"(give "vk" for states of [N, Hv, Dv, D], as in vLLM, SGLang and FlashKDA, or "kv" for [N, Hv, D, Dv], as in )"
      "fla; with equal head sizes no shape could tell them apart"};
  return {{"num_heads", kHeadCounts, Required{}, "Query and key heads."},
          {"num_v_heads", kHeadCounts, SameAs{"num_heads"}, "Value heads: a multiple of num_heads."},
          {"head_dim", kStateSizes, Required{}, "The size of a query or key."},
          {"v_head_dim", kStateSizes, SameAs{"head_dim"}, "The size of a value."},
          {"state_layout", Choices{"vk", "kv"}, kLayout, "vk is [N, Hv, Dv, D], and kv is [N, Hv, D, Dv]."},
          {"state_dtype", Choices{"fp32", "bf16"}, "fp32", "The type of the recurrent state."},
          {"scale", RealRange{}, InverseRootOf{"head_dim"}, "Multiplies the output."},
          {"qk_l2norm", Boolean{}, true, "Scales q and k to length 1."},
          {"gate", Choices{"softplus", "bounded", "given"}, "softplus", "How g becomes the logarithm of the decay."},
          {"lower_bound", RealRange{.most = 0, .objection = "a log decay must be 0 or less"}, kUsualLowerBound,
           "Of the bounded gate."},
          {"decay", Choices{"channel", "head"}, "channel", "What has a decay of its own; head is Gated DeltaNet."},
          {"beta", Choices{"sigmoid", "double_sigmoid", "given"}, "sigmoid",
           "How the input becomes the delta rule's beta."},
          {"conv_width", IntegerRange{2, 4}, NoDefault{}, "Taps of the causal convolution of q, k and v."},
          {"output_norm", Choices{"sigmoid", "silu"}, NoDefault{}, "An RMS norm, gated by this function of z."},
          {"norm_eps", RealRange{.least = 0, .objection = "cannot be negative"}, kUsualNormEps, "Of the output norm."},
          {"speculative", Boolean{}, false, "Keeps each token's state."},
          {"checkpoint_tokens", kCheckpointIntervals, NoDefault{}, "Keeps the state after every so many tokens."}};
}

KdaSpec KdaSpec::read(const SpecFields& fields) {
  KdaSpec spec{.dtype = fields.dtype(),
               .num_heads = fields.get<int>("num_heads"),
               .num_v_heads = fields.get<int>("num_v_heads"),
               .head_dim = fields.get<int>("head_dim"),
               .v_head_dim = fields.get<int>("v_head_dim"),
               .state_by_value = fields.get<Choice>("state_layout").name == "vk",
               .state_dtype = fields.dtype("state_dtype"),
               .scale = fields.get<float>("scale"),
               .qk_l2norm = fields.get<bool>("qk_l2norm"),
               .gate = static_cast<Gate>(fields.get<Choice>("gate").position),
               .decay_by_head = fields.get<Choice>("decay").name == "head",
               .beta = static_cast<Beta>(fields.get<Choice>("beta").position),
               .conv_width = fields.find<int>("conv_width"),
               .speculative = fields.get<bool>("speculative"),
               .checkpoint_tokens = fields.find<int>("checkpoint_tokens")};
  if (const auto norm = fields.find<Choice>("output_norm")) spec.output_norm = static_cast<OutputNorm>(norm->position);
  spec.lower_bound =
      real_if(spec.gate == Gate::kBounded, fields, "lower_bound", kUsualLowerBound, R"("gate": "bounded")");
  spec.norm_eps = real_if(spec.output_norm.has_value(), fields, "norm_eps", kUsualNormEps, R"("output_norm")");
  if (spec.num_v_heads % spec.num_heads != 0) {
    fields.refuse_spec(formatted("\"num_v_heads\" is {}, but must be a multiple of \"num_heads\", which is {}",
                                 spec.num_v_heads, spec.num_heads));
  }
  if (spec.speculative && spec.checkpoint_tokens) {
    fields.refuse_spec(R"("checkpoint_tokens" does not go with "speculative", which keeps every token's state)");
  }
  return spec;
}

Signature KdaSpec::signature() const {
  using enum TensorRole;
  using Extents = std::vector<Extent>;
  const Extent tokens = Extent::free("T");
  const Extent sequences = Extent::free("B");
  const Extent slots = Extent::free("N");
  const Extent heads = Extent::fixed("num_heads", num_heads);
  const Extent v_heads = Extent::fixed("num_v_heads", num_v_heads);
  const Extent key_size = Extent::fixed("head_dim", head_dim);
  const Extent value_size = Extent::fixed("v_head_dim", v_head_dim);
  const Extent channels = Extent::fixed("count of q, k and v channels", conv_channels());

  Signature tensors = {
      {"q", kInput, dtype, {tokens, heads, key_size}, kVectorAlignment},
      {"k", kInput, dtype, {tokens, heads, key_size}, kVectorAlignment},
      {"v", kInput, dtype, {tokens, v_heads, value_size}, kVectorAlignment},
      {.name = "beta", .role = kInput, .dtype = dtype, .extents = {tokens, v_heads}, .may_be_wide = true},
      {"g", kInput, gate == Gate::kGiven ? DType::kFp32 : dtype,
       decay_by_head ? Extents{tokens, v_heads} : Extents{tokens, v_heads, key_size}},
  };
  if (gate != Gate::kGiven) {
    tensors.push_back({"A_log", kInput, DType::kFp32, {v_heads}});
    tensors.push_back({"dt_bias", kInput, DType::kFp32, decay_by_head ? Extents{v_heads} : Extents{v_heads, key_size}});
  }
  tensors.push_back({"cu_seqlens", kMetadata, DType::kInt32, {Extent::free("B", 1)}});
  tensors.push_back({"state_indices", kMetadata, DType::kInt32,
                     speculative ? Extents{sequences, Extent::free("S")} : Extents{sequences}});
  if (speculative) {
    tensors.push_back({"num_accepted", kMetadata, DType::kInt32, {sequences}});
  } else {
    tensors.push_back(
        {.name = "write_indices", .role = kMetadata, .dtype = DType::kInt32, .extents = {sequences}, .optional = true});
  }
  if (checkpoint_tokens) {
    tensors.push_back({"checkpoint_indices", kMetadata, DType::kInt32, {sequences, Extent::free("C")}});
  }
  tensors.push_back(
      {.name = "has_state", .role = kInput, .dtype = DType::kBool, .extents = {sequences}, .optional = true});
  if (conv_width) {
    tensors.push_back({"conv_weight", kInput, dtype, {channels, Extent::fixed("conv_width", *conv_width)}});
  }
  if (output_norm) {
    tensors.push_back({"z", kInput, dtype, {tokens, v_heads, value_size}});
    tensors.push_back({"norm_weight", kInput, DType::kFp32, {value_size}});
  }
  tensors.push_back(
      {"state", kInPlace, state_dtype,
       state_by_value ? Extents{slots, v_heads, value_size, key_size} : Extents{slots, v_heads, key_size, value_size},
       kVectorAlignment});
  if (conv_width) {
    const Extent history = Extent::fixed("conv_width - 1", *conv_width - 1);
    tensors.push_back({"conv_state", kInPlace, dtype, {slots, history, channels}, kVectorAlignment});
  }
  tensors.push_back({"out", kOutput, dtype, {tokens, v_heads, value_size}, kVectorAlignment});
  return tensors;
}

void KdaSpec::check_metadata(const HostMetadata& metadata) const {
  metadata.check_offsets("cu_seqlens", "q");
  const IndexTensor offsets = metadata["cu_seqlens"];
  const IndexTensor indices = metadata["state_indices"];
  const bool has_write_indices = !speculative && metadata.call()["write_indices"].given();
  const IndexTensor written = metadata[has_write_indices ? "write_indices" : "state_indices"];
  SlotUsers users(metadata.call()["state"].sizes[0]);
  for (std::int64_t sequence = 0; sequence < indices.size(); ++sequence) {
    const std::int64_t length = offsets.at(sequence + 1) - offsets.at(sequence);
    if (length == 0) continue;
    SlotUsers::Entry start{indices, sequence};
    if (speculative) start.column = check_draft(metadata, sequence, length);
    if (start.slot() < 0) continue;
    users.read(start);
    if (!speculative) users.write({written, sequence});
    for (std::int64_t token = 0; speculative && token < length; ++token) users.write({written, sequence, token});
    if (checkpoint_tokens) check_checkpoints(metadata["checkpoint_indices"], checkpoints_in(length), start, users);
  }
}

}  // namespace kernelgen
