"""Checks of examples/python/serve.py and its model on tiny random models, for the simulator and for a GPU."""

import sys
from pathlib import Path

import torch

import kernelgen

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "examples/python"))
from serve import Request, Server
from serve_model import CHECKPOINT_TOKENS, Decoder
from tiny_hybrid import VOCABULARY, WINDOW, tiny_hybrid

HYBRID = ("kda", "window", "full", 1)
ATTENTION_ONLY = ("window", "full", 0)
PAGE = 16
BUDGET = 16 << 20
TOLERANCE = 0.02  # of a token's last hidden state, relative. KDA's chunks are bf16, and the later layers amplify that


def random_tokens(count, seed):
    return torch.randint(VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def eager_hidden(model, tokens):
    return model.model(torch.tensor([tokens], device=model.device), use_cache=False).last_hidden_state[0]


def eager_output(model, request):
    tokens = list(request.prompt)
    for _ in range(request.new_tokens):
        (best, second), (token, _) = model.lm_head(eager_hidden(model, tokens)[-1]).topk(2)
        assert best - second > 0.03, "rounding could decide this token, so the prompt needs another seed"
        tokens.append(int(token))
    return tokens[len(request.prompt) :]


def assert_near_eager(model, tokens, hidden):
    """`hidden` is for the last of the `tokens`."""
    expected = eager_hidden(model, tokens)[-len(hidden) :]
    errors = (hidden - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < TOLERANCE, f"up to position {len(tokens) - 1}, the errors are {errors}"


class CheckedDecoder(Decoder):
    """Compares every row of a server's steps with eager's, since a wrong cache may still give the right token."""

    def __init__(self, server):
        super().__init__(server.model.model)
        self.server = server

    def __call__(self, cache, tokens, drafts=False):
        hidden = super().__call__(cache, tokens, drafts)
        batch, _ = self.server.plan()
        for (request, new), rows in zip(batch.items(), hidden.split(list(map(len, batch.values()))), strict=True):
            assert_near_eager(self.model, request.tokens[: cache.length(request.sequence)] + new, rows)
        return hidden


def fallible_drafts(texts):
    """A random model repeats too little for prompt lookup. These drafts are its true tokens, but for every fifth."""

    def draft(tokens):
        text = next(text for text in texts if text[: len(tokens)] == tokens)
        return [token ^ (position % 5 == 0) for position, token in enumerate(text)][len(tokens) :]

    return draft


def leave_pages(pool, layer, count):
    """A pool's smallest budget holds far more than a tiny model needs, so this takes the rest of a layer's group."""
    group = pool.group(layer)
    return pool.allocate(group, pool.usage(group).free_pages - count)


def check_the_hybrid_gives_eagers_tokens(device):
    model = tiny_hybrid(HYBRID).to(device)
    system = random_tokens(70, seed=0)
    first = Request(system + random_tokens(5, seed=10), 6)
    others = [
        Request(system + random_tokens(7, seed=11), 24),
        Request(system + random_tokens(9, seed=14), 22),
        Request(first.prompt, 6, salt=b"another tenant"),
    ]
    expected = [eager_output(model, request) for request in (first, *others)]
    texts = [request.prompt + output for request, output in zip((first, *others), expected, strict=True)]
    server = Server(Decoder(model), BUDGET, max_step_tokens=72, draft=fallible_drafts(texts))
    server.model = CheckedDecoder(server)
    leave_pages(server.pool, HYBRID.index("full"), 8)
    held = server.pool.usage().used_pages

    server.serve(first)
    next_turn = Request(first.tokens + random_tokens(1, seed=15), 1)
    expected.append(eager_output(model, next_turn))
    server.serve(next_turn)
    assert server.pool.usage().hit_tokens == len(first.tokens) - 1
    server.serve(*others)

    assert [request.output for request in (first, *others, next_turn)] == expected
    assert server.pool.usage().hit_tokens == len(first.tokens) - 1 + 2 * CHECKPOINT_TOKENS  # none across salts
    assert all(server.counts[event] > 0 for event in ("accepted drafts", "rejected drafts", "preemptions"))
    assert server.pool.usage().used_pages == held


def check_a_long_prompt_is_computed_once(device, kinds):
    model = tiny_hybrid(kinds).to(device)
    server = Server(Decoder(model), BUDGET, max_step_tokens=384)
    first, second = (Request(random_tokens(1000, seed=5), 1) for _ in range(2))
    server.serve(first)
    assert server.counts.pop("computed tokens") == 1000
    server.model = CheckedDecoder(server)
    server.serve(second)
    assert 0 < server.counts["computed tokens"] <= (CHECKPOINT_TOKENS if "kda" in kinds else PAGE)
    assert second.output == first.output


def prefilled(decoder, texts):
    """A cache that holds the texts, and the text of each of its sequences."""
    pool = kernelgen.KvPool(decoder.cache_layers, decoder.device, budget_bytes=BUDGET)
    sizes = {"max_sequences": 4, "max_length": 128, "max_step_tokens": 128, "max_draft_tokens": 8}
    cache = kernelgen.KvCache(pool, **sizes, write_indices=True)
    texts = {cache.add(): text for text in texts}
    with cache.step({sequence: len(text) for sequence, text in texts.items()}):
        decoder(cache, torch.tensor([token for text in texts.values() for token in text], device=decoder.device))
    return cache, texts


def branch_to(node, parents):
    return [] if node < 0 else [*branch_to(parents[node], parents), node]


def not_captured(function):
    function()
    return function


def check_drafts(device, kinds, capture=not_captured):
    """Verifies and partly keeps drafts for several steps: trees, or chains if a layer is recurrent.

    `capture` turns a function into one that replays its work, as a graph does. It is called in an empty step.
    """
    trees = "kda" not in kinds
    decoder = Decoder(tiny_hybrid(kinds).to(device), trees=trees)
    cache, texts = prefilled(decoder, [random_tokens(WINDOW + 5, seed=6), random_tokens(PAGE - 2, seed=7)])
    first = next(iter(texts))
    texts[cache.fork(first)] = list(texts[first])
    padding = {"padded_tokens": 24, "padded_sequences": 4}
    tokens = torch.zeros(padding["padded_tokens"], dtype=torch.long, device=device)

    def forward():
        return decoder(cache, tokens, drafts=True)

    with cache.step({}, drafts=True, **padding):
        replay = capture(forward)

    # Each token's parent, and the last token to keep.
    if trees:
        shapes = [([-1, 0, 0, 1, 2, 2, 4], 6), ([-1, 0, 0, 0, 3], 4), ([-1, 0, 1], 1), ([-1, 0, 0, 2, 1, 3], 5)]
    else:
        shapes = [(list(range(-1, count - 1)), last) for count, last in ((7, 3), (3, 2), (5, 0), (1, 0))]
    for step in range(len(shapes)):
        drafts = {sequence: shapes[(step + row) % len(shapes)] for row, sequence in enumerate(texts)}
        new = random_tokens(len(tokens), seed=10 + step)
        tokens.copy_(torch.tensor(new))
        extensions = {sequence: parents if trees else len(parents) for sequence, (parents, _) in drafts.items()}
        with cache.step(extensions, drafts=True, **padding):
            hidden, start, keep = replay(), 0, {}
            for sequence, (parents, last) in drafts.items():
                for leaf in set(range(len(parents))) - set(parents):
                    rows = [start + node for node in branch_to(leaf, parents)]
                    assert_near_eager(decoder.model, texts[sequence] + [new[row] for row in rows], hidden[rows])
                branch = branch_to(last, parents)
                keep[sequence] = branch if trees else len(branch)
                texts[sequence] += [new[start + node] for node in branch]
                start += len(parents)
            cache.commit(keep)
        assert [cache.length(sequence) for sequence in texts] == [len(text) for text in texts.values()]
