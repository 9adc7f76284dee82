// Records wrong metadata for the host.
#pragma once

#include "primitives/fault_record.cuh"
#include "primitives/memory.cuh"

namespace kg {

// The record keeps the first fault, and drops the others until the host has reported it. Each call crosses the bus to
// the host, so few threads should make one for the same entry.
inline void record_fault(const FaultSink& sink, Rule rule, Entry entry, i64 value, i64 bound) {
  const auto place = [&](auto FaultRecord::* member) {
    return reinterpret_cast<u64>(&(reinterpret_cast<FaultRecord*>(sink.record)->*member));
  };
  u32 reported, claimed;
  asm volatile("ld.volatile.global.u32 %0, [%1];" : "=r"(reported) : "l"(place(&FaultRecord::reported)) : "memory");
  asm volatile("atom.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(claimed)
               : "l"(place(&FaultRecord::claimed)), "r"(reported), "r"(reported + 1)
               : "memory");
  if (claimed != reported) return;
  store_global(place(&FaultRecord::entry), entry);
  store_global(place(&FaultRecord::op), sink.op);
  store_global(place(&FaultRecord::value), value);
  store_global(place(&FaultRecord::bound), bound);
  store_global(place(&FaultRecord::rule), rule);
  asm volatile("fence.acq_rel.sys;" ::: "memory");
  asm volatile("st.volatile.global.u32 [%0], %1;" ::"l"(place(&FaultRecord::recorded)), "r"(reported + 1) : "memory");
}

}  // namespace kg
