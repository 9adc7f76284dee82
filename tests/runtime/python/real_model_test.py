"""A published model through the paged cache, with metadata checked: on a GPU if there is one, else on the simulator.

The model is GPT-2, or the one in the folder that KERNELGEN_TEST_MODEL names. The tests are skipped if GPT-2's weights
are not here and the hub cannot be reached.
"""

import json
import os

import pytest
from hub import folder_or_name

MODEL = "openai-community/gpt2"
TEXT = (
    "The river rose in the night, and by morning the lower road was under water. The farmers moved their cattle up "
    "the hill, as their parents had done before them, and waited for the rain to stop. Nobody in the village could "
    "remember a wetter spring. The school was closed for a week, and the children spent their days watching the water "
    "from the bridge. When it went down at last, it left a thick layer of mud on the fields and in the kitchens."
)
TOKENS = 72
CHUNK = 69  # more than 64 rows take Hopper's own prefill kernel; the rest takes the split-KV ones

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.fixture(scope="module", autouse=True)
def checked_metadata():
    """The default context reads this at its first use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELGEN_CHECK", "1")
        yield


@pytest.fixture(scope="module")
def device():
    import torch

    return "cuda:0" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def name():
    return os.environ.get("KERNELGEN_TEST_MODEL") or folder_or_name(MODEL)


def test_perplexity_is_within_half_a_percent_of_eager(name, device, tmp_path, capsys, record_property):
    from kernelgen.eval.__main__ import main

    (tmp_path / "text").write_text(TEXT)
    sizes = [f"--tokens={TOKENS}", f"--chunk={CHUNK}"]
    assert main(["--model", name, "--text", str(tmp_path / "text"), *sizes, "--dtype=fp32", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    record_property("result", result)
    assert (result["tokens"], result["device"]) == (TOKENS, "sim" if device == "cpu" else device)
    assert result["eager_perplexity"] < 100  # random weights give tens of thousands
    assert result["perplexity"] == pytest.approx(result["eager_perplexity"], rel=0.005)


def test_a_padded_batch_generates_eagers_tokens(name, device):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from kernelgen.transformers import PagedCache

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    # In 16 bits, the rounding of the model's other layers would decide between close tokens.
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32", attn_implementation="kernelgen").to(device)
    long_prompt, new_tokens = ("The capital of France is the city of", 5) if device == "cpu" else (TEXT, 20)
    inputs = tokenizer([long_prompt, "Once upon a"], padding=True, return_tensors="pt").to(device)
    options = {**inputs, "max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    cache = PagedCache(model)
    tokens = model.generate(**options, past_key_values=cache)
    assert cache.get_seq_length() == tokens.shape[1] - 1
    model.set_attn_implementation("eager")
    assert tokens.tolist() == model.generate(**options).tolist()
