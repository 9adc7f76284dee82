// Reads and audits a batch's metadata. Every value is held to its tensor, so wrong metadata cannot make a kernel stray.
// The audit must accept all that KdaSpec::check_metadata does.
#pragma once

#include "common/audit.cuh"
#include "common/memory.cuh"
#include "common/warp.cuh"
#include "kda/parts.cuh"

namespace kg::kda {

inline constexpr int kNoSlot = -1;
inline constexpr int kNoSeat = -1;

template <class Config>
inline constexpr int kSlices = Config::kValueDim / slice_columns(Config::kHeadDim, Config::kValueDim);

template <class Config>
inline constexpr PartLayout kPartLayout{Config::kHeadDim, Config::kValueDim};

template <class Config>
u64 part_address(const Params& params, int seat, int value_head) {
  return params.parts + i64{seat * Config::kValueHeads + value_head} * kPartLayout<Config>.bytes();
}

// A part's start state has the type and layout of the others.
template <class Config>
Matrix part_start_state(const Params& params, int seat, int value_head) {
  return {part_address<Config>(params, seat, value_head) + kPartLayout<Config>.start_state(),
          (Config::kStateByValue ? Config::kHeadDim : Config::kValueDim) * Config::StateElement::kBytes};
}

// A sequence, or a run of its tokens.
template <class Config>
struct Sequence {
  int index;
  int first_token;
  int length;
  int start_slot;           // kNoSlot for padding, whose output is zero
  int final_slot;           // for the states after the last token, or kNoSlot. A draft has none
  int resumes;              // or else starts from zeros, whatever the slot holds. As a bool it makes drafts spill
  int earlier_tokens = 0;   // of the sequence, before first_token
  int part_seat = kNoSeat;  // if kda_join has left the start state in the workspace

  static Sequence read(const Params& params, int index) {
    const int first_token = read_offset(params.cu_seqlens, index, params.token_count);
    const int end_token = read_offset(params.cu_seqlens, index + 1, params.token_count);
    const bool resumes = params.has_state == 0 || read_constant<char>(params.has_state, index) != 0;
    Sequence sequence{index, first_token, larger(end_token - first_token, 0), kNoSlot, kNoSlot, resumes};
    if constexpr (Config::kSpeculative) {
      sequence.start_slot = sequence.slot_after(params, larger(read_index(params.num_accepted, index), 1) - 1);
    } else {
      sequence.start_slot = read_slot(params, params.state_indices.address, index);
      sequence.final_slot =
          read_slot(params, params.write_indices != 0 ? params.write_indices : params.state_indices.address, index);
    }
    return sequence;
  }

  // `tokens` starts at a whole chunk.
  Sequence run_of(Span tokens) const {
    const int slot = tokens.end == length ? final_slot : kNoSlot;
    return {index, first_token + tokens.begin, tokens.size(), start_slot, slot, resumes, tokens.begin};
  }

  bool continues() const { return earlier_tokens != 0; }
  bool has_start_state() const { return resumes || part_seat != kNoSeat; }
  Matrix start_state(const Params& params, int value_head) const {
    return part_seat == kNoSeat ? params.state.at(start_slot, value_head)
                                : part_start_state<Config>(params, part_seat, value_head);
  }

  // Whether the chunked kernels have anything to do for it.
  bool has_chunks(const Params& params) const { return length > params.longest_decode; }

  // Where the states go once this token is taken in, or kNoSlot. Checkpoints are apart from this.
  int slot_after(const Params& params, int token) const {
    if constexpr (Config::kSpeculative) return slot_in_row(params, params.state_indices, token);
    return token == length - 1 ? final_slot : kNoSlot;
  }

  // Whether a whole sequence writes the states that it reads.
  bool overwrites_start(const Params& params) const {
    bool found = final_slot == start_slot;
#pragma unroll 1
    for (int token = 0; Config::kSpeculative && !found && token < length; ++token)
      found = slot_after(params, token) == start_slot;
    return found && resumes;
  }

  // The tokens that follow the first `done`, up to the next checkpoint or the end.
  int tokens_to_checkpoint(int done) const {
    if constexpr (kInterval != 0) return smaller<int>(kInterval - (earlier_tokens + done) % kInterval, length - done);
    return length - done;
  }

  // The slot of the checkpoint after `done` tokens, or kNoSlot.
  int checkpoint_after(const Params& params, int done) const {
    if constexpr (kInterval != 0) {
      const u32 tokens = earlier_tokens + done;
      if (tokens % kInterval == 0) return slot_in_row(params, params.checkpoint_indices, tokens / kInterval - 1);
    }
    return kNoSlot;
  }

 private:
  static constexpr u32 kInterval = Config::kCheckpointTokens;

  static int read_slot(const Params& params, u64 indices, int entry) {
    const int slot = read_index(indices, entry);
    return slot >= 0 && slot < params.slot_count ? slot : kNoSlot;
  }

  int slot_in_row(const Params& params, Matrix indices, int column) const {
    return column < params.index_columns ? read_slot(params, indices.row(index), column) : kNoSlot;
  }
};

// Numbers the pieces (chunks or rounds) of all sequences with no prefix sum. A sequence wastes one number at most.
inline int first_piece_number(int first_token, int sequence, int piece_tokens) {
  return first_token / piece_tokens + sequence;
}

// For grids with a block for every round of tokens and value head.
template <class Config>
struct RoundOfBlock {
  Sequence<Config> sequence;
  int value_head;
  int first;  // token, within the sequence

  static RoundOfBlock find(const Params& params) {
    constexpr int kTokens = kRoundTokens;
    const int number = static_cast<int>(blockIdx.x / Config::kValueHeads);
    const auto sequence =
        Sequence<Config>::read(params, last_index_where(params.sequence_count, [&](int index) {
                                 return first_piece_number(read_offset(params.cu_seqlens, index, params.token_count),
                                                           index, kTokens) <= number;
                               }));
    const int round = number - first_piece_number(sequence.first_token, sequence.index, kTokens);
    const bool exists = round >= 0 && round < ceil_div(sequence.length, kTokens) && sequence.start_slot != kNoSlot &&
                        sequence.has_chunks(params);
    return {sequence, static_cast<int>(blockIdx.x % Config::kValueHeads), exists ? round * kTokens : -1};
  }

  bool exists() const { return first >= 0; }
};

// One head of q, k or v, with its place among the convolution's channels.
struct Projection {
  HeadTensor tensor;
  int head;
  int first_channel;
  int first_weight;  // in HeadWeights
};

template <class Config>
struct HeadProjections {
  const Params& params;
  int value_head;

  Projection queries() const { return {params.q, key_head(), key_head() * Config::kHeadDim, 0}; }
  Projection keys() const {
    return {params.k, key_head(), (Config::kHeads + key_head()) * Config::kHeadDim, Config::kHeadDim};
  }
  Projection values() const {
    return {params.v, value_head, 2 * Config::kHeads * Config::kHeadDim + value_head * Config::kValueDim,
            2 * Config::kHeadDim};
  }

 private:
  int key_head() const { return value_head / Config::kValueHeadsPerKey; }
};

struct RawRow {
  u64 address;
  bool exists;  // or else it reads as zeros
};

// A projection's input for a token. Tokens before the sequence's first, which are negative, come from conv_state.
template <class Config>
RawRow raw_row(const Params& params, const Sequence<Config>& sequence, const Projection& projection, int token) {
  if (Config::kConvWidth == 0 || token >= 0 || sequence.continues()) {
    return {projection.tensor.at(sequence.first_token + token, projection.head), token < sequence.length};
  }
  const int row = Config::kConvWidth - 1 + token;
  return {params.conv_state.at(sequence.start_slot).row(row) + 2 * projection.first_channel,
          sequence.resumes && row >= 0};
}

inline void check_slot(const Params& params, Auditor& auditor, Rule rule, Entry entry, int slot) {
  auditor.require(rule, entry, larger(slot, -1), -1, params.slot_count - 1);
}

// A sequence that starts from a negative slot is padding. Where num_accepted names no column, the first decides.
inline void check_draft(const Params& params, Auditor& auditor, int sequence, Span tokens) {
  const auto slot_in = [&](int column) { return read_index(params.state_indices.row(sequence), column); };
  const auto check_column = [&](int column) {
    check_slot(params, auditor, Rule::kStateSlot, {sequence, column}, slot_in(column));
  };
  const int accepted = read_index(params.num_accepted, sequence);
  const int start = accepted >= 1 && accepted <= params.index_columns ? accepted - 1 : 0;
  if (params.index_columns != 0 && slot_in(start) < 0) return;
  if (!auditor.require(Rule::kAcceptedTokens, {sequence}, accepted, 1, params.index_columns)) return;
  const int most_tokens = smaller(tokens.size(), params.index_columns);
  auditor.require(Rule::kDraftTokens, {sequence + 1}, tokens.end, 0, tokens.begin + most_tokens);
  check_column(start);
#pragma unroll 1
  for (int token = 0; token < most_tokens; ++token) check_column(token);
}

template <class Config>
void check_slots(const Params& params, Auditor& auditor, int sequence, Span tokens) {
  const int start = read_index(params.state_indices.address, sequence);
  if (start < 0) return;
  check_slot(params, auditor, Rule::kStateSlot, {sequence}, start);
  if (params.write_indices != 0)
    check_slot(params, auditor, Rule::kWriteSlot, {sequence}, read_index(params.write_indices, sequence));
  if constexpr (Config::kCheckpointTokens != 0) {
#pragma unroll 1
    for (int column = 0; column < smaller(tokens.size() / Config::kCheckpointTokens, params.index_columns); ++column) {
      check_slot(params, auditor, Rule::kCheckpointSlot, {sequence, column},
                 read_index(params.checkpoint_indices.row(sequence), column));
    }
  }
}

// Does this block's share of the audit, and tells whether that is all its work.
template <class Config>
bool audit_in_last_blocks(const Params& params) {
  if (!Auditor::has_this_block(params.audit)) return false;
  Auditor auditor = Auditor::in_last_blocks(params.audit);
  auditor.for_each_sequence(params.sequence_count, [&](int sequence) {
    const Span tokens = auditor.checked_span(Rule::kTokenOffset, params.cu_seqlens, sequence, params.token_count);
    if (tokens.empty()) return;
    if constexpr (Config::kSpeculative) return check_draft(params, auditor, sequence, tokens);
    check_slots<Config>(params, auditor, sequence, tokens);
  });
  if (params.audit.zeroes_output != 0) {
    auditor.for_each_padding_row(params.cu_seqlens, params.sequence_count, params.token_count, [&](int token) {
      zero_token<Vec16, Config::kValueDim / 8>(params.out, token, Config::kValueHeads);
    });
  }
  auditor.report(params.audit.faults);
  return true;
}

}  // namespace kg::kda
