"""`serve` under 32 clients that send one query a request, beside the same model scoring the same text offline."""

import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2

from benchmarks.contenders import ON_GPU, check_agreement, now
from reward_recipes import RewardModel
from reward_recipes.tokens.encoding import render

CLIENTS = 32


def compare(model: str, pairs: list[dict[str, Any]], repeats: int) -> str:
    """Twice as many requests as clients, so that they arrive as others leave."""
    conversations = [pair["prompt"] + pair[side] for pair in pairs[:CLIENTS] for side in ("chosen", "rejected")]
    scorer = RewardModel.load(model)
    bodies = [
        {"query": [render(scorer.tokenizer, each)], "prompts": [render(scorer.tokenizer, each[:-1], None, True)]}
        for each in conversations
    ]
    command = [sys.executable, "-m", "reward_recipes", "serve", model, "--port", "0", "--no-token"]
    times: dict[str, list[float]] = {"offline": [], "served": []}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as pool:
        try:
            assert server.stdout is not None
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://[\d.]+:\d+", line)))
            client = httpx2.Client(base_url=url, timeout=None, trust_env=False)
            for _ in range(repeats):
                start = now()
                expected = scorer.score(conversations)
                middle = now()
                replies = list(pool.map(lambda body: client.post("/get_reward", json=body).json(), bodies))
                times["offline"].append(middle - start)
                times["served"].append(now() - middle)
                rewards = [reply["rewards"][0] for reply in replies]
                distance = check_agreement("The server", rewards, expected, 0.5 if ON_GPU else 1e-4)
        finally:
            server.terminate()
    for side, each in times.items():
        print(f"{side}: {statistics.median(each):.1f} s ({min(each):.1f} to {max(each):.1f})")
    share = statistics.median(times["offline"]) / statistics.median(times["served"])
    summary = f"On {len(bodies)} conversations, the server has {share:.0%} of the offline throughput."
    print(f"{summary} The rewards agree to {distance:.1e}.", flush=True)
    return summary
