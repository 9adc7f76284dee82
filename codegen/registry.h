#pragma once

#include "codegen/implementation.h"

// Every implementation of every operator. Each is defined in its operator's folder.
namespace kernelgen {

// Returns null if it does not support the spec on the target. `choices` name the tuned configs of kernels.
template <class Op>
using Factory = ImplementationPtr(const Op& spec, const Target& target, const Choices& choices);

Factory<AttentionSpec> attention_batch_invariant, attention_sm90, attention_sm80;
Factory<MlaSpec> mla_sm90, mla_sm80;
Factory<MlaAppendSpec> mla_append;
Factory<KdaSpec> kda_sm80;
Factory<DsaIndexSpec> dsa_index_sm90, dsa_index_sm80;
Factory<DsaAppendSpec> dsa_append;
Factory<DsaGatherSpec> dsa_gather;
Factory<DsaSlotsSpec> dsa_slots;
Factory<KvAppendSpec> kv_append;
Factory<KvGatherSpec> kv_gather;
Factory<KvCopyPagesSpec> kv_copy_pages;
Factory<KvPackSpec> kv_pack;
Factory<MergeSpec> merge_attention;

template <auto*... kFactories>
struct FactoryList {};

// A spec gets the first that supports it, so those for newer architectures come first.
// clang-format off
using Registry = FactoryList<
    attention_batch_invariant, attention_sm90, attention_sm80,
    mla_sm90, mla_sm80, mla_append,
    kda_sm80,
    dsa_index_sm90, dsa_index_sm80, dsa_append, dsa_gather, dsa_slots,
    kv_append, kv_gather, kv_copy_pages, kv_pack,
    merge_attention>;
// clang-format on

}  // namespace kernelgen
