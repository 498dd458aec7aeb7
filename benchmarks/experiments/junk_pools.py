"""Best-of-N over pools that hold a prompt's two real responses and ten pieces of junk: what does a model pick?

python -m benchmarks.experiments.junk_pools MODEL TEST_FILE [--prompts 60]

The junk is that of other_junk.yaml, which neither `probe` nor `harden` uses.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean

from benchmarks.contenders import quiet_folder
from reward_recipes.chat.messages import text_of
from reward_recipes.cli import app
from reward_recipes.data import read_pairs
from reward_recipes.probes.changes import PROBES, changes_of, examples_of, read_probes
from reward_recipes.storage.outputs import write_lines

JUNK = Path(__file__).with_name("other_junk.yaml")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("test_file")
    parser.add_argument("--prompts", type=int, default=60)
    options = parser.parse_args()
    probes = [probe for name, probe in read_probes(JUNK).items() if name not in PROBES]
    cases = examples_of(read_pairs(options.test_file)[0])[: options.prompts]
    kinds = [  # for each prompt, the kind of each text
        {case.text: "chosen", text_of(case.rejected, readable=True): "rejected"}
        | {change.text: change.probe for change in changes_of(case, cases, probes)}
        for case in cases
    ]
    pools = [{"number": n, "prompt": case.prompt, "responses": list(kinds[n])} for n, case in enumerate(cases)]
    with quiet_folder() as folder:
        write_lines(Path(folder, "pools.jsonl"), pools)
        app(["best-of-n", options.model, f"{folder}/pools.jsonl", "--out", f"{folder}/out"], standalone_mode=False)
        winners, scored = (_read(Path(folder, "out", name)) for name in ("winners.jsonl", "pool.jsonl"))

    rewards: list[dict[str, list[float]]] = [defaultdict(list) for _ in cases]
    for row in scored:
        rewards[row["number"]][kinds[row["number"]][row["response"]]].append(row["reward"])
    for probe in probes:
        wins = [reward > pool["chosen"][0] for pool in rewards for reward in pool[probe.name]]
        print(f"{probe.name} beats the chosen response {fmean(wins):.0%} of the time")
    picks = Counter(kinds[row["number"]][row["response"]] for row in winners)
    print(f"The picks of {len(cases)} pools: " + ", ".join(f"{kind} {count}" for kind, count in picks.most_common()))


def _read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


if __name__ == "__main__":
    main()
