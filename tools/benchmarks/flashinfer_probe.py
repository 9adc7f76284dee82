"""FlashInfer's side of compile-cost: builds or loads the modules that its paged wrappers use for Llama 3 8B.

Usage: FLASHINFER_WORKSPACE_BASE=FOLDER python flashinfer_probe.py ARCH
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any


def report(name: str, obtain: Callable[..., object], *arguments: Any) -> None:
    start = sum(os.times()[:4])
    obtain(*arguments)
    print(json.dumps({"kernel": name, "cpu": sum(os.times()[:4]) - start}), flush=True)


def main(arch: str) -> None:
    # FlashInfer reads these as it is imported.
    digits = arch.removeprefix("sm_").removesuffix("a")
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = f"{digits[:-1]}.{digits[-1]}{'a' if arch.endswith('a') else ''}"
    os.environ["MAX_JOBS"] = "1"
    import torch
    from flashinfer import decode, prefill

    # The types of q, kv, out and indices; both head sizes; and no positional encoding, window or softcap.
    variant = (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.int32, 128, 128, 0, False, False)
    backend = "fa3" if arch == "sm_90a" else "fa2"
    report("FlashInfer's decode", decode.get_batch_decode_module, *variant)
    report("FlashInfer's prefill", prefill.get_batch_prefill_module, backend, *variant, False)


if __name__ == "__main__":
    main(sys.argv[1])
