"""The justifier's recipe and trainer.

Every pair is asked in both orders, and in each it is asked twice: for the verdict alone, which is what the fast mode
and validation read, and for an explanation first, where there is one. On the packed path the two share their tokens.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import add_fused_lm_head

from reward_recipes.chat.messages import (
    length_of,
    with_response,
)
from reward_recipes.data.prepared import open_split
from reward_recipes.methods.justifier.judging import Justifier
from reward_recipes.methods.justifier.questions import JudgeInput, explanations, leads_of, verdict
from reward_recipes.packing.check import FinalStates
from reward_recipes.packing.logprobs import FUSED_OUTPUTS, ResponseLogprobs
from reward_recipes.planning.plan import Plan
from reward_recipes.recipe.keys import key
from reward_recipes.recipe.recipe import Recipe, Workload
from reward_recipes.scoring.protocols import Judgement
from reward_recipes.tokens.cache import TokenizedRow, tokenized_rows
from reward_recipes.tokens.encoding import encode, response_start
from reward_recipes.tokens.examples import Inputs, Split, TokenizedExample, groups_of, with_tuples
from reward_recipes.tokens.prefixes import Ids, common_prefix
from reward_recipes.training.method import Method, prepared_manifest, prepared_splits
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs, PackedTrainer


@dataclass(frozen=True, eq=False)
class JudgedPair(TokenizedExample):
    """Its first `trained` sequences are questions with their targets. In validation, each order's probes follow."""

    starts: tuple[int, ...] = ()
    trained: int = 0
    explained: int = 0  # the number of orders with an explanation


@dataclass(frozen=True)
class JustifierRecipe(Recipe):
    method: str = "justifier"
    verdict_only: bool = key(False, "Train on the verdicts alone, without the justifications")

    trl_config = SFTConfig
    trains_policy = True
    unused_keys = ("router_aux_loss_coef", "head_init_std")
    refused_keys = {
        "The justifier builds and packs its own text, with the loss on the target alone. Remove it.": (
            "dataset_text_field dataset_kwargs truncation_mode shuffle_dataset packing_strategy padding_free "
            "eval_packing completion_only_loss assistant_only_loss"
        )
    }

    @property
    def workload(self) -> Workload:
        return replace(super().workload, sequences_per_example=2 if self.packs or self.verdict_only else 4)


def _judged(examples: Sequence[TokenizedExample]) -> list[JudgedPair]:
    return [example for example in examples if isinstance(example, JudgedPair)]


class JustifierTrainer(PackedTrainer, SFTTrainer):
    """A step's loss is the mean over its target tokens, as in TRL."""

    def __init__(self, model: Any, args: SFTConfig, method: Method, plan: Plan, inputs: Inputs) -> None:
        self.reader = ResponseLogprobs(model, args.device)
        super().__init__(model, args, method, plan, inputs)
        add_fused_lm_head(model.get_base_model() if plan.recipe.use_peft else model, outputs=FUSED_OUTPUTS)
        explains = any(pair.explained for pair in _judged(self.inputs.splits["train"].examples))
        self.metadata = replace(self.metadata, judge="explains" if explains else "verdicts")

    def outputs(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        """Return each sequence's log-probability and its number of correctly predicted tokens: (sequences, 2)."""
        sequences = [ids for example in examples for ids in example.sequences]
        starts = [start for pair in _judged(examples) for start in pair.starts] or [examples[0].start]
        sums = self.reader.sums(model, sequences, starts, self.packed)
        return torch.stack([sums.logprob, sums.correct_tokens], dim=1)

    def final_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> FinalStates:
        return self.reader.last_states(model, sequences, packed)

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        pairs = zip(_judged(examples), outputs.split([len(pair.sequences) for pair in examples]), strict=True)
        return torch.stack([-rows[: pair.trained, 0].sum() for pair, rows in pairs])

    def loss_divisor(self, examples: Sequence[TokenizedExample]) -> int:
        return sum(len(pair.sequences[n]) - pair.starts[n] for pair in _judged(examples) for n in range(pair.trained))

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        pairs = _judged(list(outputs))
        correct_tokens = sum(outputs[pair][: pair.trained, 1].sum().item() for pair in pairs)
        metrics = {"mean_token_accuracy": correct_tokens / self.loss_divisor(pairs)}
        if validating:
            judged = [Judgement(leads_of(outputs[pair][pair.trained :, 0].tolist())) for pair in pairs]
            correct = [judgement.gap > 0 for judgement in judged]
            metrics["order_agreement"] = float(np.mean([len(set(judgement.verdicts)) == 1 for judgement in judged]))
            metrics |= {"accuracy": float(np.mean(correct)), **self.pair_metrics(pairs, correct)}
        return metrics


class JustifierMethod(Method):
    recipe: JustifierRecipe
    recipe_class = JustifierRecipe
    trainer_class = JustifierTrainer
    description = "the Pairwise Justifier's loss, to compare two responses"

    def fingerprints(self) -> dict[str, str]:
        return {"dataset": prepared_manifest(self.recipe, "dataset", "pairs")["fingerprint"]}

    def load_data(self, tokenizer: Any, position_limit: float) -> Inputs:
        splits = {}
        for name, rows, where in prepared_splits(self.recipe, "pairs"):
            tokenize = partial(map, partial(self._tokenized, tokenizer=tokenizer, with_probes=name == "validation"))
            tokenized = tokenized_rows(
                rows, tokenizer, tokenize, [self.recipe.method, self.recipe.verdict_only, name], where
            )
            pairs: list[TokenizedExample] = [
                JudgedPair(sequences, (), prompt=number, row=number, **with_tuples(facts))
                for number, (sequences, facts) in enumerate(tokenized)
            ]
            split = Split(pairs, {}, rows=rows).without(self._is_too_long, "over max_length")
            fix = f"Raise `max_length` from {self.recipe.max_length}: it has to hold both responses."
            splits[name] = split.not_empty(where, fix)
        return Inputs(tokenizer, splits)

    def _is_too_long(self, pair: TokenizedExample) -> bool:
        return max(map(len, pair.sequences)) > self.recipe.max_length

    def _tokenized(self, row: dict[str, Any], tokenizer: Any, with_probes: bool) -> TokenizedRow:
        orders = JudgeInput.of(row["prompt"], row["chosen"], row["rejected"], row.get("tools")).orders()
        reasons = {} if self.recipe.verdict_only else explanations(row)
        sequences, starts = [], []
        for winner, case in enumerate(orders, 1):
            ending = verdict(winner, row.get("strength"))
            targets = {False: ending} | ({True: f"{reasons[winner]}\n\n{ending}"} if winner in reasons else {})
            for explain, target in targets.items():
                sequences += encode(tokenizer, [with_response(case.question(explain), target)])
                starts.append(response_start(tokenizer, case.question(explain), None, sequences[-1:]))
        trained = len(sequences)
        for case in orders if with_probes else ():
            probes = case.probes(tokenizer)
            sequences += probes
            starts += [common_prefix(*probes)] * 2
        lengths = length_of(row["chosen"]), length_of(row["rejected"])
        facts: dict[str, Any] = {"strength": row.get("strength"), "lengths": lengths, "groups": groups_of(row)}
        return TokenizedRow(tuple(sequences), facts | {"starts": starts, "trained": trained, "explained": len(reasons)})

    def notices(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        if self.recipe.verdict_only:
            return
        orders = Counter(pair.explained for pair in _judged(inputs.splits["train"].examples))
        yield (
            f"Justifications: {orders[2]:,} pairs are explained in both orders, {orders[1]:,} in their own order only, "
            f"since their references cannot be turned round safely, and {orders[0]:,} train on their verdicts alone."
        )
        rows = open_split(Path(self.recipe.dataset), "train")
        unplaced = sum("justification" in row and "chosen_position" not in row for row in rows)
        if unplaced:
            yield (
                f"{unplaced:,} justifications are not used, because the data does not say which response was which. "
                "Prepare the source again with --overwrite, or give it a column `chosen_position` of 1 or 2."
            )

    @staticmethod
    def load_scorer(path: str | Path, **loading: Any) -> Justifier:
        return Justifier(path, **loading)
