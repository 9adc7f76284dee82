"""examples/python/serve.py on the simulator, against eager attention, with metadata checked."""

import pytest
import serving
import torch
from hub import folder_or_name
from serving import Decoder, Request, Server
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernelgen

MODELS = pytest.mark.parametrize("kinds", [serving.ATTENTION_ONLY, serving.HYBRID], ids=["attention", "hybrid"])


@pytest.fixture(scope="module", autouse=True)
def checked_metadata():
    """The default context reads this at its first use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELGEN_CHECK", "1")
        yield


def test_the_hybrid_gives_eagers_tokens():
    serving.check_the_hybrid_gives_eagers_tokens("cpu")


@MODELS
def test_a_long_prompt_is_computed_once(kinds):
    serving.check_a_long_prompt_is_computed_once("cpu", kinds)


@MODELS
def test_drafts_are_partly_kept(kinds):
    serving.check_drafts("cpu", kinds)


def test_a_request_that_can_never_fit_raises():
    server = Server(Decoder(serving.tiny_hybrid(["full"])), serving.BUDGET)
    serving.leave_pages(server.pool, 0, 1)
    with pytest.raises(kernelgen.OutOfMemoryError):
        server.serve(Request(serving.random_tokens(serving.PAGE + 1, seed=0), 1))


def test_smollm2_gives_eagers_tokens():
    name = folder_or_name("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(name)
    # In 16 bits, the rounding of the model's other layers would decide between close tokens.
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="eager")
    start = "The capital of France is Paris. The capital of Spain is Madrid. The capital of"
    endings = [" Italy is Rome. The capital of Japan is", " Peru is Lima. The capital of Egypt is"]
    requests = [Request(tokenizer.encode(start + ending), 10) for ending in endings]
    server = Server(Decoder(model), 2 << 20)
    serving.leave_pages(server.pool, 0, 4)
    server.serve(*requests)

    for request in requests:
        with torch.no_grad():
            predicted = model(torch.tensor([request.tokens[:-1]])).logits[0].argmax(1).tolist()
        assert request.output == predicted[len(request.prompt) - 1 :]  # so greedy decoding gives just these
    assert server.pool.usage().hit_tokens == serving.PAGE
    assert all(server.counts[event] > 0 for event in ("accepted drafts", "rejected drafts", "preemptions"))
