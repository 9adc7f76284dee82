"""Tiny models on a GPU: generate with each cache, and the CUDA graphs that a static one records."""

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("there is no usable GPU", allow_module_level=True)

from tiny_models import random_tokens, relative_error, tiny_model, using
from torch._inductor.cudagraph_trees import get_manager, reset_cudagraph_trees

from kernelgen.transformers import PagedCache

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

TOLERANCE = 5e-3  # of attention in fp16


def prompt(columns, padded):
    mask = torch.ones(2, columns, dtype=torch.long)
    mask[1, :padded] = 0
    return {"input_ids": random_tokens(2, columns).cuda(), "attention_mask": mask.cuda()}


def generated(model, inputs, **options):
    return model.generate(
        **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )


def assert_same(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < TOLERANCE


@pytest.mark.parametrize("paged", [False, True], ids=["default cache", "PagedCache"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generate_gives_eagers_tokens(kind, paged):
    model, inputs = tiny_model(kind).cuda(), prompt(100, padded=21)
    expected = generated(model, inputs)
    options = {"past_key_values": PagedCache(model)} if paged else {}
    assert_same(generated(using("kernelgen", model), inputs, **options), expected)


def test_beams_share_a_paged_cache():
    model, inputs = tiny_model("llama").cuda(), prompt(30, padded=5)
    expected = generated(model, inputs, num_beams=3).sequences
    actual = generated(using("kernelgen", model), inputs, num_beams=3, past_key_values=PagedCache(model)).sequences
    assert actual.tolist() == expected.tolist()


def with_a_static_cache(attention, inputs):
    """The result, and the CUDA graphs that `generate` recorded for it when it compiled itself."""
    torch.compiler.reset()
    reset_cudagraph_trees()
    result = generated(using(attention, tiny_model("llama").cuda()), inputs, cache_implementation="static")
    manager = get_manager(0, create_if_none_exists=False)
    return result, 0 if manager is None else manager.new_graph_id().id


@pytest.mark.parametrize("padded", [0, 5])
def test_a_static_cache_records_no_more_graphs_than_sdpa(padded):
    inputs = prompt(20, padded)
    expected, sdpa_graphs = with_a_static_cache("sdpa", inputs)
    actual, graphs = with_a_static_cache("kernelgen", inputs)
    assert_same(actual, expected)
    assert 0 < graphs <= sdpa_graphs
