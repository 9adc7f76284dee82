"""Finds a published model for a test, or skips the test if its weights are not here and the hub cannot be reached."""

from pathlib import Path

import huggingface_hub
import pytest

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def folder_or_name(model):
    """The model's folder if it has been downloaded, since its name would be looked up on the hub again."""
    paths = [huggingface_hub.try_to_load_from_cache(model, file) for file in FILES]
    if all(isinstance(path, str) for path in paths):
        return str(Path(paths[0]).parent)
    try:
        # One try, where a download would wait and try again.
        answer = huggingface_hub.get_session().head(huggingface_hub.hf_hub_url(model, FILES[0]), timeout=10)
    except Exception as error:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if not kinds & {"OfflineModeIsEnabled", "TransportError"}:
            raise
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    if answer.status_code >= 400:
        pytest.skip(f"the Hugging Face hub, or a proxy before it, answers {answer.status_code}")
    return model
