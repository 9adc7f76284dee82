#include "runtime/kv/call_fit.h"

#include <algorithm>

#include "runtime/kv/step_tensors.h"

namespace kernelgen::kv {
namespace {

using Role = Origin::Role;

const kernelgen_tensor* tensor_named(const kernelgen_call& call, std::string_view name) {
  for (const kernelgen_argument& argument : std::span(call.arguments, call.argument_count)) {
    if (name == argument.name) return argument.tensor;
  }
  return nullptr;
}

class Fit {
 public:
  Fit(const Spec& spec, const kernelgen_call& call) : spec_(spec), call_(call) {}

  void add(const PooledArgument& argument) {
    const Origin& origin = *argument.origin;
    check_same_source(argument);
    const std::string_view name = name_of(argument);
    if (origin.role == Role::kMemory) {
      check_memory(argument);
    } else if (origin.role == Role::kOffsets && (name == "cu_seqlens_q" || name == "cu_seqlens")) {
      check_rows(*origin.step);
    } else if (origin.role == Role::kStates && name == "state_indices") {
      check_states(origin);
    } else if (name != origin.name) {
      // An expression's input, or cu_seqlens_k, may be any tensor of the step.
      if (origin.step->has_tensor(name)) refuse("{}: is given the step's {}", name, origin.name);
    } else if (origin.role == Role::kPages) {
      check_paging(origin);
    }
  }

 private:
  std::string_view name_of(const PooledArgument& argument) const { return spec_.signature[argument.position].name; }

  void check_same_source(const PooledArgument& argument) {
    const Origin& origin = *argument.origin;
    if (first_ == nullptr) first_ = &argument;
    if (first_of_step_ == nullptr && origin.step != nullptr) first_of_step_ = &argument;
    if (first_of_group_ == nullptr && origin.group != Origin::kAny) first_of_group_ = &argument;
    if (origin.pool != first_->origin->pool) {
      refuse("{}: belongs to another pool than {} does", name_of(argument), name_of(*first_));
    }
    if (origin.step != nullptr && origin.step != first_of_step_->origin->step) {
      refuse("{}: belongs to another cache than {} does", name_of(argument), name_of(*first_of_step_));
    }
    if (origin.group != Origin::kAny && origin.group != first_of_group_->origin->group) {
      refuse("{}: belongs to {}, but {} to {}, whose pages are numbered apart", name_of(argument),
             group_name(origin.pool->retention(origin.group)), name_of(*first_of_group_),
             group_name(origin.pool->retention(first_of_group_->origin->group)));
    }
  }

  // A described layer may name its tensors as it likes, and may spread an operator's over several layers.
  void check_memory(const PooledArgument& argument) {
    const Origin& origin = *argument.origin;
    const std::string_view name = name_of(argument);
    if (first_memory_ == nullptr) first_memory_ = &argument;
    const int layer = first_memory_->origin->layer;
    if ((origin.layer != layer || name != origin.name) && origin.pool->tensors(layer).contains(name)) {
      refuse("{0}: is given layer {1}'s {2}, but must be layer {3}'s {0}", name, origin.layer, origin.name, layer);
    }
    const Convention& own = spec_.caches.convention;
    if (own.field == origin.convention.field && own != origin.convention) {
      refuse("{}: the operator's {} is not the one that layer {} was described with", name, own.field, origin.layer);
    }
  }

  void check_paging(const Origin& origin) const {
    const Caches& caches = spec_.caches;
    if (caches.page_size && *caches.page_size != origin.pool->page_size()) {
      refuse("{}: counts pages of {} tokens, but the operator's page_size is {}", origin.name, origin.pool->page_size(),
             *caches.page_size);
    }
    if (origin.name == "block_table" && origin.step->has_tree() && !caches.tensors.empty()) check_tree();
    const Retention& kept = origin.pool->retention(origin.group);
    if (kept.window == 0 || caches.tensors.empty() || origin.name != "block_table") return;
    const std::int64_t window = caches.retention.window;
    if (window != 0 && window <= kept.window) return;
    refuse("block_table: belongs to {}, which give up older pages, but the operator {}", group_name(kept),
           window != 0 ? formatted("has a sliding_window of {}", window) : "has no sliding_window");
  }

  void check_rows(const StepTensors& step) const {
    for (const TensorSignature& tensor : spec_.signature) {
      if (tensor.extents.front().label != "T") continue;
      const kernelgen_tensor* given = tensor_named(call_, tensor.name);
      // The launch names such a fault.
      if (given == nullptr || given->shape == nullptr || given->ndim != std::ssize(tensor.extents)) return;
      const std::int64_t rows = given->shape[0];
      if (rows < step.own_tokens())
        refuse("{}: has {} rows, but the step has {} tokens", tensor.name, rows, step.own_tokens());
      if (rows > step.padded_tokens()) {
        refuse("{}: has {} rows, but the step has {} tokens; if the rest are padding, begin it with padded_tokens={}",
               tensor.name, rows, step.padded_tokens(), rows);
      }
      return;
    }
  }

  bool takes(std::string_view name) const { return tensor_named(call_, name) != nullptr; }

  void check_tree() const {
    if (!takes("tree_mask"))
      refuse("tree_mask: is missing, so the drafts of the step's trees would see other branches");
    const auto* const attention = std::get_if<AttentionSpec>(&spec_.op);
    const auto reads_positions = [](const std::optional<expression::Expression>& parsed) {
      return parsed && (parsed->reads(expression::Variable::kQPos) || parsed->reads(expression::Variable::kKvPos));
    };
    if (attention != nullptr && (reads_positions(attention->mask) || reads_positions(attention->score))) {
      refuse("the step has a tree, but the operator's expressions read positions, which are not a draft's depth");
    }
  }

  void check_states(const Origin& origin) const {
    const StepTensors& step = *origin.step;
    if (step.starts_a_sequence() && !takes("has_state")) {
      refuse("has_state: is missing, so a sequence that starts in this step would continue from its slot's old state");
    }
    if (step.writes().drafts != (origin.name == "draft_indices")) {
      refuse("state_indices: is given the step's {}, but {}", origin.name,
             step.writes().drafts ? "a step of drafts needs a speculative operator with draft_indices"
                                  : "this is no step of drafts");
    }
    if (step.writes().drafts) return;
    if (step.writes().write_indices && !takes("write_indices")) {
      refuse("write_indices: is missing, but the cache was created with write_indices, and so copies no state");
    }
    if (spec_.caches.checkpoint_tokens != origin.pool->checkpoint_tokens()) {
      refuse("state_indices: belongs to layers with a checkpoint_tokens of {}, but the operator's is {}",
             origin.pool->checkpoint_tokens(), spec_.caches.checkpoint_tokens);
    }
  }

  const Spec& spec_;
  const kernelgen_call& call_;
  const PooledArgument* first_ = nullptr;
  const PooledArgument* first_of_step_ = nullptr;
  const PooledArgument* first_of_group_ = nullptr;
  const PooledArgument* first_memory_ = nullptr;
};

}  // namespace

std::vector<LayerArgument> layer_arguments(const Spec& spec, std::span<const View* const> views) {
  const bool speculative = find_tensor(spec.signature, "num_accepted") >= 0;
  std::vector<LayerArgument> arguments;
  for (int position = 0; position < std::ssize(spec.signature); ++position) {
    const std::string_view own_name = spec.signature[position].name;
    const std::string_view name = speculative && own_name == "state_indices" ? "draft_indices" : own_name;
    const auto found = std::ranges::find_if(views, [&](const View* view) { return view->origin().name == name; });
    if (found != views.end()) arguments.push_back({position, *found});
  }
  return arguments;
}

void check_fit(const Spec& spec, const kernelgen_call& call, std::span<const PooledArgument> pooled) {
  Fit fit(spec, call);
  for (const PooledArgument& argument : pooled) fit.add(argument);
}

}  // namespace kernelgen::kv
