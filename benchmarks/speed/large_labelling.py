"""The time of a vote through the labelling page's server, with nine pairs in ten already voted on by that person.

    python -m benchmarks.speed.large_labelling

The target is 50 ms, at 5,000 pairs and at 50,000. The first request of a server's life counts the votes, and is apart.
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from fastapi.testclient import TestClient

from reward_recipes.collection.ballots import Ballots
from reward_recipes.collection.page import build_app
from reward_recipes.collection.pairs import Pair

ANSWER = (
    "It **depends**. Here is one paragraph of the answer, which goes on for a while.\n\n- a point\n- another\n\n" * 8
)


def measure(count: int, votes: int) -> None:
    pairs = [
        Pair([{"role": "user", "content": f"Question {n}"}], [ANSWER, f"No. {ANSWER}"], [{}, {}]) for n in range(count)
    ]
    with tempfile.TemporaryDirectory() as folder:
        (ballots := Ballots(Path(folder), create=True)).offer(pairs, votes, 0.05)
        marks = [(pair.id, number, json.dumps({"strength": 1})) for number, pair in enumerate(pairs[: count * 9 // 10])]
        with ballots.database.transaction() as sql:
            sql.executemany("INSERT INTO marks VALUES (?, 'one', 'voted', ?, ?)", marks)
        client = TestClient(build_app(Ballots(Path(folder)), "127.0.0.1", None), "http://127.0.0.1")
        route, fields, times = "next", dict[str, object](), []
        for _ in range(101):
            start = time.perf_counter()
            view = client.post(f"/api/{route}", json={"name": "one", **fields}).raise_for_status().json()
            times.append(1000 * (time.perf_counter() - start))
            route, fields = "vote", {"pair": view["pair"]["id"], "strength": 1}
    figures = f"median {median(times[1:]):.1f} ms, slowest {max(times[1:]):.1f} ms; first request {times[0]:.0f} ms"
    print(f"{count:>6,} pairs, {votes} votes each: {figures}")


if __name__ == "__main__":
    for size in (5_000, 50_000):
        for wanted in (1, 3):
            measure(size, wanted)
