"""The forms in which Python takes token ids, salts, trees and the tokens to keep."""

import numpy as np
import pytest
import torch

import kernelgen

PROMPT = list(range(100, 110))


@pytest.fixture
def cache():
    pool = kernelgen.KvPool([kernelgen.KvLayer({"rows": ("fp32", [4, 4])})], "cpu", budget_bytes=2 << 20, page_size=4)
    return kernelgen.KvCache(pool, max_sequences=8, max_length=64, max_step_tokens=16, max_draft_tokens=4)


@pytest.mark.parametrize("form", [tuple, iter, bytes, np.array, torch.tensor])
def test_token_ids_match_by_value_in_any_form(cache, form):
    with cache.step({cache.add(PROMPT, salt="é"): len(PROMPT)}):
        pass
    assert cache.length(cache.add(form(PROMPT), salt="é".encode())) == 8
    assert cache.length(cache.add(form(PROMPT))) == 0
    assert cache.pool.usage()[-2:] == (30, 8)


@pytest.mark.parametrize("ids", ["text", [1.5], [2**31], [[1, 2]], torch.ones(1, 2, dtype=torch.int64), 7, None])
def test_what_is_no_list_of_ids_is_refused(cache, ids):
    with pytest.raises(kernelgen.BadInputError, match="token_ids must be a list of whole numbers"):
        cache.add(ids)


def test_a_number_is_no_salt(cache):
    with pytest.raises(kernelgen.BadInputError, match="salt is of type int"):
        cache.add(PROMPT, salt=3)


def test_chains_and_trees_share_a_step(cache):
    chain, tree, short = cache.add(), cache.add(), cache.add()
    with cache.step({chain: np.int64(3), tree: torch.tensor([-1, 0, 0, 2]), short: [-1, -1]}):
        assert np.from_dlpack(cache.tensor(0, "positions")).tolist() == [0, 1, 2, 0, 1, 1, 2, 0, 0]
        cache.commit({chain: torch.tensor(2), tree: (0, 2, 3), short: torch.tensor([1])})
    assert [cache.length(each) for each in (chain, tree, short)] == [2, 3, 1]


@pytest.mark.parametrize("form", [np.array, torch.tensor])
def test_an_array_of_one_element_is_a_count_unless_it_is_a_trees(cache, form):
    chain, tree = cache.add(), cache.add()
    with cache.step({chain: form([2]), tree: form([-1])}):
        with pytest.raises(kernelgen.BadInputError, match="keep is"):
            cache.commit({chain: form([False, True])})
        cache.commit({chain: form([0]), tree: form([0])})
    assert [cache.length(chain), cache.length(tree)] == [0, 1]


def test_a_tree_with_no_branch_chosen_is_abandoned(cache):
    sequence = cache.add()
    with pytest.raises(kernelgen.BadInputError, match="no branch"), cache.step({sequence: [-1, 0, 0]}):
        pass
    assert cache.length(sequence) == cache.pool.usage().used_pages == 0
    assert cache.fits({sequence: 16})
    assert not cache.fits({sequence: 16, cache.add(): [-1, -1]})
