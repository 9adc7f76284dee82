// Divides a batch among blocks, on the device, so that a captured graph stays balanced at any lengths.
//
// A block has one value head, or a slice of one. The grid starts with params.part_seats *seats* for each, which fill
// the GPU once, and which the sequences get in proportion to their tokens. So long sequences start first, and one with
// several seats may be split among them (parts.cuh). A block for each sequence follows, which runs it if it got no
// seat.
#pragma once

#include "kda/batch.cuh"

namespace kg::kda {

// The seats of one sequence, and its parts in them.
template <class Config>
struct Placement {
  Sequence<Config> sequence;
  int first_seat;
  Parts parts;

  // The whole warp calls this. If the metadata is wrong, the sequence may not have the seat after all.
  static Placement of_seat(const Params& params, int seat) {
    const Scale scale(params);
    const int index = last_index_where(params.sequence_count, [&](int probe) {
      return scale.seats_before(read_offset(params.cu_seqlens, probe, params.token_count)) <= seat;
    });
    const auto sequence = Sequence<Config>::read(params, index);
    const Span seats = scale.seats_of(sequence);
    if (seats.empty() || !sequence.has_chunks(params)) return {sequence, seat, {}};
    const bool may_split = params.parts != 0 && sequence.start_slot != kNoSlot;
    return {sequence, seats.begin,
            Parts::of(sequence.length, may_split ? seats.size() : 1, scale.even_share(), params.split_costs)};
  }

  static bool has_seats(const Params& params, const Sequence<Config>& sequence) {
    return params.part_seats != 0 && !Scale(params).seats_of(sequence).empty();
  }

  // Empty unless the sequence has such a part.
  Sequence<Config> part(int index) const {
    if (index < 0 || index >= parts.count) return {};
    if (parts.count == 1) return sequence;
    const int first = index * parts.tokens;
    Sequence<Config> part = sequence.run_of({first, first + smaller(parts.tokens, sequence.length - first)});
    part.part_seat = first_seat + index;
    return part;
  }

 private:
  // Maps tokens to seats. Rounding both ends of a sequence deals out every seat once, with no prefix sum.
  class Scale {
   public:
    explicit Scale(const Params& params)
        : seats_(params.part_seats),
          first_(read_offset(params.cu_seqlens, 0, params.token_count)),
          tokens_(larger(read_offset(params.cu_seqlens, params.sequence_count, params.token_count) - first_, 1)),
          seats_per_token_(__fdividef(seats_, tokens_)) {}

    int even_share() const { return tokens_ / seats_; }
    int seats_before(int token) const {
      return static_cast<int>(fmaf(clamped(token - first_, 0, tokens_), seats_per_token_, 0.5F));
    }
    Span seats_of(const Sequence<Config>& sequence) const {
      return {seats_before(sequence.first_token), seats_before(sequence.first_token + sequence.length)};
    }

   private:
    int seats_;
    int first_;
    int tokens_;
    float seats_per_token_;
  };
};

template <class Config, int kHeadSlices = kSlices<Config>>
struct BlockPlace {
  int slice = static_cast<int>(blockIdx.x % kHeadSlices);  // of the value channels
  int value_head = static_cast<int>(blockIdx.x / kHeadSlices % Config::kValueHeads);
  int entry = static_cast<int>(blockIdx.x / kHeadSlices / Config::kValueHeads);  // the seats, then the sequences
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
  if (entry < params.part_seats) {
    const auto placement = Placement<Config>::of_seat(params, entry);
    return {placement.part(entry - placement.first_seat), value_head, slice};
  }
  const auto sequence = Sequence<Config>::read(params, entry - params.part_seats);
  const bool runs_here = sequence.has_chunks(params) && !Placement<Config>::has_seats(params, sequence);
  return {runs_here ? sequence : Sequence<Config>{}, value_head, slice};
}

}  // namespace kg::kda
