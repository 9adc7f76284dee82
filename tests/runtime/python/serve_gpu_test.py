"""examples/python/serve.py on a GPU, and steps of drafts that are replayed from a CUDA graph."""

import pytest
from small_attention import PAGED

import kernelgen

try:
    kernelgen.load(PAGED).prepare("cuda:0")
except kernelgen.UnavailableError:
    pytest.skip("there is no usable GPU", allow_module_level=True)

pytest.importorskip("transformers")

import serving
import torch

MODELS = pytest.mark.parametrize("kinds", [serving.ATTENTION_ONLY, serving.HYBRID], ids=["attention", "hybrid"])


def captured(function):
    function()  # loads the kernels, and lets cuBLAS allocate
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()

    def replay():
        graph.replay()
        return result

    return replay


def test_the_hybrid_gives_eagers_tokens():
    serving.check_the_hybrid_gives_eagers_tokens("cuda")


@MODELS
def test_a_long_prompt_is_computed_once(kinds):
    serving.check_a_long_prompt_is_computed_once("cuda", kinds)


@MODELS
@pytest.mark.parametrize("capture", [serving.not_captured, captured], ids=["launched", "replayed"])
def test_drafts_are_partly_kept(kinds, capture):
    serving.check_drafts("cuda", kinds, capture)
