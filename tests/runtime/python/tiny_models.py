"""Small transformers models with random weights. They have the same heads, so that they share kernels."""

import torch
import transformers

VOCABULARY = 96
WINDOW = 8
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 32}
# These configs call the encoder's count of layers num_hidden_layers.
_CUT_DECODER = {"num_hidden_layers": 4, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}
_OWN_FIELDS = {
    "llama": _GROUPED,
    "gemma2": _GROUPED | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": _GROUPED | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": _GROUPED
    | {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32, "moe_layers": []},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "bart": _CUT_DECODER | {"forced_eos_token_id": None},
    "whisper": _CUT_DECODER | {"begin_suppress_tokens": None, "decoder_start_token_id": 1},
    "gemma4_text": _GROUPED
    | {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
}


def tiny_config(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **(_SIZES | _OWN_FIELDS.get(kind, {}) | changes))


def tiny_model(kind, auto_class=transformers.AutoModelForCausalLM, **changes):
    """Its weights are large enough for attention to be far from uniform, and to matter to the logits."""
    model = auto_class.from_config(tiny_config(kind, **changes), attn_implementation="eager").eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.requires_grad_(False).named_parameters():
        if weight.ndim > 1 or name.endswith("sinks"):
            weight.normal_(std=0.15 if weight.ndim > 1 else 2, generator=generator)
    return model


def random_tokens(*shape):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(1))


def using(attention, model):
    model.set_attn_implementation(attention)
    return model


def relative_error(actual, expected):
    """That of the worst token."""
    assert actual.shape == expected.shape
    return float(((actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).max())
