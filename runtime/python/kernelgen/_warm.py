"""A model's specs, and compiling them ahead of time."""

import json
import logging
import os
import subprocess
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from kernelgen import _native
from kernelgen._context import Context, default_context
from kernelgen._documents import Document, PathLike, encoded_path, is_path, json_text
from kernelgen._errors import BadInputError, Error
from kernelgen._operator import Operator
from kernelgen._program import PROGRAM, program_environment
from kernelgen._values import dtype_text, whole

BAD_INPUT_STATUS = 2
PREFIX = "kernelgen: "


def model_specs(
    config: Any, *, tp: int = 1, page_size: int | None = None, dtype: Any = None, kv_dtype: Any = None
) -> dict[str, dict[str, Any]]:
    """Every spec that one GPU needs, by name: those that `warm` compiles.

    `config` is a Hugging Face config: a dict, an object of transformers, or the path of config.json or of its folder.
    """
    quantization = b""
    if is_path(config):
        path = Path(config, "config.json") if os.path.isdir(config) else Path(config)
        try:
            text, origin = path.read_bytes(), encoded_path(path)
            if path.name == "config.json" and (beside := path.with_name("hf_quant_config.json")).is_file():
                quantization = beside.read_bytes()
        except OSError as error:
            raise BadInputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    else:
        text, origin = document_bytes(config, "config"), b"config"
    page_size = None if page_size is None else whole("page_size", page_size)
    options = whole("tp", tp), page_size, dtype_option(dtype), dtype_option(kv_dtype)
    specs = _native.model_specs(text, origin, *options, quantization)
    return {name: json.loads(spec) for name, spec in specs.items()}


def warm(
    *inputs: Document | Operator | Any,
    arch: str | Sequence[str] | None = None,
    cache_dir: PathLike | None = None,
    tp: int | None = None,
    page_size: int | None = None,
    dtype: Any = None,
    kv_dtype: Any = None,
    jobs: int | None = None,
    shard: str | None = None,
    emit_specs: PathLike | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Compiles every kernel of configs, specs, operators or manifests into the cache. Needs no GPU.

    It runs `kernelgen warm`, whose flags these are, and gives what that prints with --json. `arch` and `cache_dir`
    default to those of the operators' context.
    """
    contexts = {given._context or default_context() for given in inputs if isinstance(given, Operator)}
    if arch is None and common_option(contexts, "portable"):
        raise BadInputError('arch is needed for the operators of a portable context, as in arch="sm_90"')
    arch = arch or common_option(contexts, "arch")
    environment = program_environment() | variables_of(contexts, needs_folder=not cache_dir)
    options = {
        "arch": arch if arch is None or isinstance(arch, str) else ",".join(arch),
        "cache-dir": cache_dir or None,
        "tp": tp,
        "page-size": page_size,
        "dtype": dtype_option(dtype),
        "kv-dtype": dtype_option(kv_dtype),
        "jobs": jobs,
        "shard": shard,
        "emit-specs": emit_specs,
    }
    flags = [part for name, value in options.items() if value is not None for part in (f"--{name}", str(value))]
    with tempfile.TemporaryDirectory() as folder:
        paths = [path_of(given, f"inputs[{index}]", Path(folder)) for index, given in enumerate(inputs)]
        command = [str(PROGRAM), "warm", "--json", *flags, *(["--dry-run"] if dry_run else []), *paths]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    return report_of(done, folder)


def dtype_option(dtype: Any) -> str | None:
    return None if dtype is None else dtype_text(dtype)


def common_option(contexts: Collection[Context], name: str) -> Any:
    return only_value({context._options[name] or None for context in contexts}, name)


def only_value(values: set[Any], name: str) -> Any:
    if len(values) > 1:
        raise BadInputError(f"the operators' contexts differ in {name}; warm them apart, or give arch and cache_dir")
    return next(iter(values), None)


def variables_of(contexts: Collection[Context], needs_folder: bool) -> dict[str, str]:
    """Those that lead the program to the contexts' folder, and to all their layers, which may hold tuning results."""
    if not contexts:
        return {}
    each = [context._variables for context in sorted(contexts, key=lambda context: context._serial)]
    if needs_folder:
        only_value({own["KERNELGEN_CACHE_DIR"] or (own["XDG_CACHE_HOME"], own["HOME"]) for own in each}, "cache_dir")
    return each[0] | {"KERNELGEN_CACHE_PATH": ":".join(dict.fromkeys(own["KERNELGEN_CACHE_PATH"] for own in each))}


def document_bytes(document: Any, origin: str) -> bytes:
    if isinstance(document, Operator):
        document = document.spec
    elif hasattr(document, "to_dict"):
        document = document.to_dict()
    return json_text(document, origin).encode(errors="surrogatepass")


def path_of(document: Any, name: str, folder: Path) -> str:
    if is_path(document):
        path = os.fspath(document)
        return f"./{path}" if path.startswith("-") else path
    (folder / name).write_bytes(document_bytes(document, name))
    return str(folder / name)


def report_of(done: subprocess.CompletedProcess[bytes], temporary_folder: str) -> dict[str, Any]:
    said = done.stderr.decode(errors="backslashreplace").replace(f"{temporary_folder}/", "")
    messages, _, failure = said.partition(f"{PREFIX}error: ")
    for line in messages.splitlines():
        message = line.removeprefix(PREFIX)
        logging.getLogger("kernelgen").log(logging.INFO if message.startswith("compil") else logging.WARNING, message)
    if done.returncode != 0:
        kind = BadInputError if done.returncode == BAD_INPUT_STATUS else Error
        raise kind(failure.strip() or f"kernelgen warm ended with status {done.returncode}")
    return dict(json.loads(done.stdout))
