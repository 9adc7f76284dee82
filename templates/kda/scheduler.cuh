// Divides a batch among blocks, on the device, so that a captured graph stays balanced at any lengths.
//
// A block has one value head, or a slice of one. The grid starts with params.part_slots *slots* for each, which fill
// the GPU once, and which the sequences get in proportion to their tokens. So long sequences start first, and one with
// several slots may be split among them (parts.cuh). A block for each sequence follows, which runs it if it got no
// slot.
#pragma once

#include "kda/batch.cuh"

namespace kg::kda {

// The slots of one sequence, and its parts in them.
template <class Config>
struct Placement {
  Sequence<Config> sequence;
  int first_slot;
  Parts parts;

  // The whole warp calls this. If the metadata is wrong, the sequence may not have the slot after all.
  static Placement of_slot(const Params& params, int slot) {
    const Scale scale(params);
    const int index = last_index_where(params.sequence_count, [&](int probe) {
      return scale.slots_before(read_offset(params.cu_seqlens, probe, params.token_count)) <= slot;
    });
    const auto sequence = Sequence<Config>::read(params, index);
    const Span slots = scale.slots_of(sequence);
    if (slots.empty() || !sequence.has_chunks(params)) return {sequence, slot, {}};
    const bool may_split = params.parts != 0 && sequence.start_slot != kNoSlot;
    return {sequence, slots.begin,
            Parts::of(sequence.length, may_split ? slots.size() : 1, scale.even_share(), params.split_costs)};
  }

  static bool has_slots(const Params& params, const Sequence<Config>& sequence) {
    return params.part_slots != 0 && !Scale(params).slots_of(sequence).empty();
  }

  // Empty unless the sequence has such a part.
  Sequence<Config> part(int index) const {
    if (index < 0 || index >= parts.count) return {};
    if (parts.count == 1) return sequence;
    const int first = index * parts.tokens;
    Sequence<Config> part = sequence.run_of({first, first + smaller(parts.tokens, sequence.length - first)});
    part.part_slot = first_slot + index;
    return part;
  }

 private:
  // Maps tokens to slots. Rounding both ends of a sequence deals out every slot once, with no prefix sum.
  class Scale {
   public:
    explicit Scale(const Params& params)
        : slots_(params.part_slots),
          first_(read_offset(params.cu_seqlens, 0, params.token_count)),
          tokens_(larger(read_offset(params.cu_seqlens, params.sequence_count, params.token_count) - first_, 1)),
          slots_per_token_(__fdividef(slots_, tokens_)) {}

    int even_share() const { return tokens_ / slots_; }
    int slots_before(int token) const {
      return static_cast<int>(fmaf(clamped(token - first_, 0, tokens_), slots_per_token_, 0.5F));
    }
    Span slots_of(const Sequence<Config>& sequence) const {
      return {slots_before(sequence.first_token), slots_before(sequence.first_token + sequence.length)};
    }

   private:
    int slots_;
    int first_;
    int tokens_;
    float slots_per_token_;
  };
};

template <class Config, int kHeadSlices = kSlices<Config>>
struct BlockPlace {
  int slice = static_cast<int>(blockIdx.x % kHeadSlices);  // of the value channels
  int value_head = static_cast<int>(blockIdx.x / kHeadSlices % Config::kValueHeads);
  int entry = static_cast<int>(blockIdx.x / kHeadSlices / Config::kValueHeads);  // the slots, then the sequences
};

template <class Config>
struct Work {
  Sequence<Config> sequence;  // or a part of one; empty if the block has nothing to do
  int value_head;
  int slice;
};

// The whole warp calls this.
template <class Config>
Work<Config> find_work(const Params& params) {
  const auto [slice, value_head, entry] = BlockPlace<Config>{};
  if (entry < params.part_slots) {
    const auto placement = Placement<Config>::of_slot(params, entry);
    return {placement.part(entry - placement.first_slot), value_head, slice};
  }
  const auto sequence = Sequence<Config>::read(params, entry - params.part_slots);
  const bool runs_here = sequence.has_chunks(params) && !Placement<Config>::has_slots(params, sequence);
  return {runs_here ? sequence : Sequence<Config>{}, value_head, slice};
}

}  // namespace kg::kda
