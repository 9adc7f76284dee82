"""Runs the examples of the README and the manual as they are written, on the simulator.

A page's blocks run in order in one empty folder, and its Python blocks share their variables. A C or C++ block is a
whole program. A shell block runs only if it is marked `sh run`. An `output` block is what the one before it prints.
"""

import contextlib
import io
import json
import os
import subprocess
from pathlib import Path

import pytest
from pages import PAGES, ROOT, page_name, tokens

import kernelgen

BUILD = Path(os.environ["KERNELGEN_BUILD"])
COMPILERS = {"c": ("CC", "-std=c99"), "cpp": ("CXX", "-std=c++17")}
ONLY_SHOWN = {"sh", "cmake", "text"}


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_program(language, source):
    compiler, standard = COMPILERS[language]
    path = Path(f"example.{language}")
    path.write_text(source)
    library = [f"-I{ROOT}/runtime/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lkernelgen"]
    output_of(os.environ[compiler], standard, "-Wall", "-Wextra", "-Werror", path, *library, "-o", "example")
    return output_of("./example")


def run_python(source, page, variables):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(source, page, "exec"), variables)
    return printed.getvalue()


def load_json(source):
    document = json.loads(source)
    if "specs" not in document:  # a spec, or some fields of attention's
        kernelgen.load({"op": "attention", "num_heads": 8, "head_dim": 64} | document)


def run_page(page):
    variables = {"__name__": "__main__"}
    printed = None
    for block in (token for token in tokens(page) if token.type == "fence"):
        line = block.map[0] + 1
        source = "\n" * line + block.content  # so that errors give the page's line numbers
        if block.info == "output":
            assert printed == block.content, f"{page.name}:{line}"
        elif block.info == "python":
            printed = run_python(source, page, variables)
        elif block.info in COMPILERS:
            printed = run_program(block.info, source)
        elif block.info == "sh run":
            printed = output_of("sh", "-ec", source)
        elif block.info == "json":
            load_json(source)
        else:
            assert block.info in ONLY_SHOWN, f"{page.name}:{line}: a block of unknown language would go untested"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(BUILD / "bin"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(ROOT / "examples/python")  # the tutorial ends with serve.py


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_the_examples_run(page):
    run_page(page)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("```python\nprint(1)\n```\n```output\n2\n```", AssertionError),
        ("```python\n1 / 0\n```", ZeroDivisionError),
        ("```c\nint main(void) { return 1; }\n```", subprocess.CalledProcessError),
        ("```sh run\nfalse\ntrue\n```", subprocess.CalledProcessError),
        ('```json\n{"windw": 4}\n```', kernelgen.BadInputError),
        ("```py\npass\n```", AssertionError),
    ],
)
def test_a_wrong_example_fails(tmp_path, text, error):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(error):
        run_page(page)
