"""Children that are forked while other threads use the library."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest
from small_attention import MERGE, merge_inputs

import kernelgen

HUNG_AFTER_SECONDS = 120

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def status_of_child(work):
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(HUNG_AFTER_SECONDS)
            work()
            status = 0
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextlib.contextmanager
def repeating(*works):
    stop = threading.Event()

    def repeat(work):
        while not stop.is_set():
            work()

    threads = [threading.Thread(target=repeat, args=[work]) for work in works]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_a_child_loads_and_launches_though_other_threads_did():
    heads, inputs = itertools.count(), merge_inputs()

    def load():
        kernelgen.load(MERGE | {"num_heads": 1 + next(heads) % 100}, kernelgen.Context(sm_count=3))
        kernelgen.load(MERGE | {"num_heads": 1 + next(heads) % 100})

    def launch():
        assert (kernelgen.load(MERGE)(**inputs)["out"] == 2).all()

    launch()
    with repeating(load, load, launch):
        for _ in range(40):
            assert status_of_child(lambda: (load(), launch())) == 0


def test_a_child_compiles_the_kernel_that_another_thread_was_compiling(tmp_path):
    context, heads = kernelgen.Context(cache_dir=tmp_path), [1]

    def prepare():
        kernelgen.load(MERGE | {"num_heads": heads[0]}, context).prepare("cpu")

    def prepare_the_next():
        heads[0] += 1
        prepare()

    def prepare_both():
        prepare()
        kernelgen.load(MERGE | {"head_dim": 256}, context).prepare("cpu")

    with repeating(prepare_the_next):
        for _ in range(4):
            assert status_of_child(prepare_both) == 0


def test_a_child_is_refused_the_gpu_that_its_parent_opened():
    program = f"""
import ctypes, os, kernelgen
ctypes.CDLL(os.environ["KERNELGEN_DRIVER"]).stub_reset()
def use():
    kernelgen.load({MERGE}).workspace_size("cuda:0", max_tokens=1, max_sequences=1, max_kv_len=1)
use()
if os.fork() == 0:
    use()
os.wait()
"""
    environment = os.environ | {"KERNELGEN_DRIVER": os.environ["KERNELGEN_STUB_DRIVER"]}
    said = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True).stderr
    assert "UnavailableError: this process was forked from one that uses CUDA" in said
