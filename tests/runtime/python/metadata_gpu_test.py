"""Wrong metadata and padding rows on a GPU, where no host check comes first."""

import os

import pytest
from small_attention import PACKED, packed_inputs

import kernelgen

try:
    kernelgen.load(PACKED).prepare("cuda:0")
except kernelgen.UnavailableError:
    pytest.skip("there is no usable GPU", allow_module_level=True)

import torch


def on_gpu():
    return {name: torch.from_numpy(array).cuda() for name, array in packed_inputs().items()}


def test_the_next_call_names_the_fault_once():
    attention, wrong = kernelgen.load(PACKED, kernelgen.Context()), on_gpu()
    wrong["cu_seqlens_k"][2] = 99
    attention(**wrong)
    torch.cuda.synchronize()
    with pytest.raises(kernelgen.BadInputError, match=r"attention .* cu_seqlens_k\[2\] is 99"):
        attention(**on_gpu())
    attention(**on_gpu())


def test_faults_are_still_reported_after_a_fork_and_only_to_the_parent():
    context, wrong = kernelgen.Context(), on_gpu()
    attention = kernelgen.load(PACKED, context)
    for offset in (97, 98, 99):
        wrong["cu_seqlens_k"][2] = offset
        attention(**wrong)
        torch.cuda.synchronize()
        if (child := os.fork()) == 0:
            try:
                context.check()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(kernelgen.BadInputError, match=f"is {offset}"):
            context.check()


def test_check_finds_a_replays_fault_and_waits_for_nothing():
    context, inputs, graph = kernelgen.Context(), on_gpu(), torch.cuda.CUDAGraph()
    attention = kernelgen.load(PACKED, context)
    attention.prepare("cuda:0")
    with torch.cuda.graph(graph):
        attention(**inputs)
    inputs["cu_seqlens_q"][1] = -4
    torch.cuda._sleep(10**9)
    graph.replay()
    context.check()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    with pytest.raises(kernelgen.BadInputError, match=r"cu_seqlens_q\[1\] is -4"):
        context.check()
    context.check()


def test_allocated_outputs_have_zeros_in_their_padding_rows():
    attention, inputs = kernelgen.load(PACKED), on_gpu()
    inputs["cu_seqlens_q"] = torch.tensor([1, 3, 4], dtype=torch.int32).cuda()
    for _ in range(3):
        for output in attention(**inputs).values():
            assert not output[[0, 4, 5]].any()
            assert output[1:4].any()
            output.fill_(7)  # which the allocator hands out again
