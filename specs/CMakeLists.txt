kernelgen_library(specs
  SOURCES
    attention.cpp cache_format.cpp call_shape.cpp dsa.cpp json_text.cpp kda.cpp kv_ops.cpp
    merge.cpp metadata.cpp mla.cpp paging.cpp shape_check.cpp signature.cpp spec.cpp spec_fields.cpp
    suggestion.cpp attention_metadata.cpp
    expression/canonical_text.cpp expression/hints.cpp expression/lexer.cpp expression/number.cpp
    expression/parser.cpp expression/scope.cpp expression/source.cpp expression/syntax.cpp
    model_config.cpp model/attention_families.cpp model/attention_layers.cpp model/block_drafters.cpp
    model/config.cpp model/hybrid_families.cpp model/latent_families.cpp model/layers.cpp model/quantization.cpp
    model/spec_list.cpp
  USES kernelgen_support kernelgen_json_headers
  PRIVATE_USES kernelgen_llvm)
