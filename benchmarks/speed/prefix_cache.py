"""What the server's prefix cache saves, in CPU seconds and in computed tokens.

python -m benchmarks.speed.prefix_cache [MODEL]

The server runs in this process, and is asked over HTTP. The default model is SmolLM2-135M-Instruct, with one of its
logits as the reward. The texts are random words, since only their lengths matter.
"""

import argparse
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import uvicorn

from reward_recipes import RewardModel
from reward_recipes.rl.reward_client import RewardClient
from reward_recipes.serving import web
from reward_recipes.serving.app import Limits, Service, build_app

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["the", "ferry", "leaves", "at", "nine", "from", "north", "pier", "and", "takes", "an", "hour"]
Conversation = list[dict[str, Any]]


def exchange(rng: random.Random, prompt_words: int, response_words: int) -> Conversation:
    lengths = {"user": prompt_words, "assistant": response_words}
    return [{"role": role, "content": " ".join(rng.choices(WORDS, k=words))} for role, words in lengths.items()]


@contextmanager
def serving(model: RewardModel, cache_bytes: int | None) -> Iterator[RewardClient]:
    model.prefix_cache = None
    app = build_app(Service(model, Limits(cache_bytes=cache_bytes)), "127.0.0.1", None)
    with web.reserve("127.0.0.1", 0) as listener:
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield RewardClient(f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()


def measure(name: str, model: RewardModel, cache_bytes: int | None, requests: list[list[Conversation]]) -> np.ndarray:
    """Send the requests in turn to a server with an empty cache, print their cost, and return the rewards."""
    tokens: list[int] = []
    embeddings = model.model.get_input_embeddings()
    with (
        serving(model, cache_bytes) as client,
        embeddings.register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel())),
    ):
        start = time.process_time()
        rewards = [reward for request in requests for reward in client.score(request)]
        print(f"{name:52}{time.process_time() - start:7.1f} s{sum(tokens):9,} tokens", flush=True)
    return np.array(rewards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    name = parser.parse_args().model
    model = RewardModel.load(name, reward_logit=0 if name == DEFAULT_MODEL else None)
    rng = random.Random(0)

    prompt = exchange(rng, 1000, 0)[:1]
    samples = [prompt + exchange(rng, 0, 30)[1:] for _ in range(16)]
    one_at_a_time = [[sample] for sample in samples]
    together = measure("16 samples of one prompt, together", model, 0, [samples])
    measure("One at a time, without the cache", model, 0, one_at_a_time)
    cached = measure("One at a time, with the cache", model, None, one_at_a_time)
    print(f"The rewards agree to {np.abs(cached - together).max():.1e}.")

    turns = [message for _ in range(10) for message in exchange(rng, 60, 40)]
    growing = [[turns[:end]] for end in range(2, len(turns) + 1, 2)]
    measure("A transcript of 10 exchanges, once", model, 0, growing[-1:])
    uncached = measure("After each exchange, without the cache", model, 0, growing)
    cached = measure("After each exchange, with the cache", model, None, growing)
    print(f"The rewards agree to {np.abs(cached - uncached).max():.1e}.")

    with serving(model, 32 * 2**20) as client:
        for _ in range(3):
            for _ in range(10):
                client.score([exchange(rng, 150, 30)])
            resident = psutil.Process().memory_info().rss / 2**20
            print(f"After 10 more new prompts through a cache of 32 MiB, the process holds {resident:,.0f} MiB.")


if __name__ == "__main__":
    main()
