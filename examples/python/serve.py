"""Continuous batching on a KvCache, with prefix reuse, chunked prefill, speculation and preemption.

    python examples/python/serve.py --model HuggingFaceTB/SmolLM2-135M-Instruct "One, two, three. One, two,"

It runs on a GPU if there is one, and otherwise on the simulator. serve_model.py has the model's forward pass.
"""

import argparse
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from serve_model import Decoder

import kernelgen


@dataclass(eq=False)
class Request:
    prompt: list[int]
    new_tokens: int
    salt: bytes = b""  # such as a tenant's name. Requests with different salts share nothing
    output: list[int] = field(default_factory=list)
    sequence: int = -1  # its number in the cache, while it runs
    saved: bytearray | None = None  # its cache in host memory, while it is preempted

    def __post_init__(self) -> None:
        if not self.prompt or self.new_tokens < 1:
            raise ValueError("a request needs a prompt, and at least one new token")

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output


def prompt_lookup(tokens: list[int]) -> list[int]:
    """Drafts what followed the last two tokens when they last occurred."""
    starts = reversed(range(len(tokens) - 2))
    return next((tokens[start + 2 :] for start in starts if tokens[start : start + 2] == tokens[-2:]), [])


@dataclass
class Server:
    """Decodes greedily. The oldest request goes first, and the newest is preempted first."""

    model: Decoder
    budget_bytes: int
    max_sequences: int = 8
    max_length: int = 2048
    max_step_tokens: int = 256
    max_draft_tokens: int = 4  # with the token that the drafts follow
    draft: Callable[[list[int]], list[int]] = prompt_lookup

    def __post_init__(self) -> None:
        self.pool = kernelgen.KvPool(self.model.cache_layers, self.model.device, budget_bytes=self.budget_bytes)
        self.cache = kernelgen.KvCache(
            self.pool,
            max_sequences=self.max_sequences,
            max_length=self.max_length,
            max_step_tokens=self.max_step_tokens,
            max_draft_tokens=self.max_draft_tokens,
            write_indices=True,
        )
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.full = False  # no request is admitted until one finishes
        self.counts: Counter[str] = Counter()

    def serve(self, *requests: Request) -> None:
        """A real server would add to `waiting` between steps."""
        self.waiting += requests
        while self.waiting or self.running:
            self.admit()
            while len(self.running) > 1 and not self.fits():
                self.preempt()
            self.step()

    def plan(self) -> tuple[dict[Request, list[int]], bool]:
        """Each request's tokens in the next step, and whether it is a step of drafts."""
        batch = {request: request.tokens[self.cache.length(request.sequence) :] for request in self.running}
        drafts = all(len(tokens) == 1 for tokens in batch.values())
        room = self.max_step_tokens - len(batch)  # each gets one token, so a long prompt never stalls a decode
        for request, tokens in batch.items():
            if drafts:
                tokens += self.draft(request.tokens)
                del tokens[min(self.max_draft_tokens, request.new_tokens - len(request.output)) :]
            del tokens[1 + room :]
            room -= len(tokens) - 1
        return batch, drafts

    def fits(self) -> bool:
        batch, drafts = self.plan()
        return self.cache.fits(extensions(batch), drafts=drafts)

    def admit(self) -> None:
        """Starts or resumes the oldest waiting request, if the next step still fits with it."""
        if self.full or not self.waiting or len(self.running) == self.max_sequences:
            return
        request = self.waiting[0]
        try:
            if request.saved is None:  # it starts with the longest cached prefix of its prompt
                request.sequence = self.cache.add(request.prompt, salt=request.salt)
            else:
                request.sequence = self.cache.restore(request.saved)
        except kernelgen.OutOfMemoryError:
            if not self.running:
                raise
            self.full = True
            return
        self.running.append(request)
        if len(self.running) > 1 and not self.fits():
            self.cache.remove(self.running.pop().sequence)
            self.full = True
        else:
            self.waiting.popleft().saved = None

    def preempt(self) -> None:
        request = self.running.pop()
        request.saved = self.cache.save(request.sequence)
        self.cache.remove(request.sequence)
        self.waiting.appendleft(request)
        self.full = True
        self.counts["preemptions"] += 1

    def step(self) -> None:
        batch, drafts = self.plan()
        for request, tokens in batch.items():
            # With its ids, an answer is cached too, for the next turn of a chat.
            self.cache.set_tokens(request.sequence, tokens, start=self.cache.length(request.sequence))
        packed = torch.tensor([token for tokens in batch.values() for token in tokens], device=self.model.device)
        with self.cache.step(extensions(batch), drafts=drafts):
            hidden = self.model(self.cache, packed, drafts).split([len(tokens) for tokens in batch.values()])
            keep = {}
            for (request, tokens), rows in zip(batch.items(), hidden, strict=True):
                if drafts:
                    keep[request.sequence] = self.verify(request, tokens, self.model.predict(rows))
                elif self.cache.length(request.sequence) + len(tokens) == len(request.tokens):
                    request.output += self.model.predict(rows[-1:])
            self.cache.commit(keep)
        self.counts["computed tokens"] += len(packed)
        for request in batch:
            if len(request.output) == request.new_tokens:
                self.cache.remove(request.sequence)  # its pages stay cached until their memory is needed
                self.running.remove(request)
                self.full = False

    def verify(self, request: Request, tokens: list[int], predicted: list[int]) -> int:
        """Accepts drafts for as long as the model predicts them. Returns how many of the step's tokens to keep."""
        kept = 1
        while kept < len(tokens) and tokens[kept] == predicted[kept - 1]:
            kept += 1
        request.output += predicted[:kept]
        self.counts.update({"accepted drafts": kept - 1, "rejected drafts": len(tokens) - kept})
        return kept


def extensions(batch: dict[Request, list[int]]) -> dict[int, int]:
    return {request.sequence: len(tokens) for request, tokens in batch.items()}


def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description="Continues each prompt greedily.")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama's name or folder")
    parser.add_argument("--new-tokens", type=int, default=12)
    parser.add_argument("--budget-mib", type=int, default=256, help="for the KV cache")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    server = Server(Decoder(model.to("cuda" if torch.cuda.is_available() else "cpu")), options.budget_mib << 20)
    requests = [Request(tokenizer.encode(prompt), options.new_tokens) for prompt in options.prompts]
    server.serve(*requests)
    for request in requests:
        print(repr(tokenizer.decode(request.tokens)))
    print({"reused tokens": server.pool.usage().hit_tokens, **server.counts})


if __name__ == "__main__":
    main()
