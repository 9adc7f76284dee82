// Joins the parts that MLA's split kernel left.
#pragma once

#include "attention/combine.cuh"
#include "mla/as_attention.cuh"

namespace kg::mla {

template <class Config>
void combine(const Params& params) {
  attention::combine<AsAttention<Config>>(params);
}

}  // namespace kg::mla
