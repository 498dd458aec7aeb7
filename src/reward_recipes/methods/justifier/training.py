"""The justifier's recipe and trainer.

Every pair is asked in both orders, and in each it is asked twice: for the verdict alone, which is what the fast mode
and validation read, and for an explanation first, where there is one. On the packed path the two share their tokens.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import add_fused_lm_head

from reward_recipes.chat.messages import Conversation, with_response
from reward_recipes.data.prepared import open_split
from reward_recipes.methods.justifier.judging import JudgeInput, explanations, log_odds_of, verdict
from reward_recipes.methods.recipes import JustifierRecipe
from reward_recipes.packing.row import FUSED_OUTPUTS, FinalStates, ResponseLogprobs, send
from reward_recipes.planning.plan import Plan
from reward_recipes.scoring.protocols import Judgement
from reward_recipes.tokens.cache import TokenizedRow, tokenized_rows
from reward_recipes.tokens.encoding import encode, response_start
from reward_recipes.tokens.examples import Inputs, Split, TokenizedExample, describe_row, with_tuples
from reward_recipes.tokens.prefixes import Ids, common_prefix
from reward_recipes.training.method import Method, prepared_splits
from reward_recipes.training.saving.run_folder import Run
from reward_recipes.training.steps import MicroBatch
from reward_recipes.training.trainer import Outputs, PackedTrainer
from reward_recipes.training.validation import Outcomes


@dataclass(frozen=True, eq=False)
class JudgedPair(TokenizedExample):
    """Its sequences are questions with their answers, and its `target` has the weight of each one's loss.

    The first `labelled` answers name the chosen response. If the pair's probability is below 1, each order's opposite
    verdict follows. In validation, the last four sequences are the two orders' verdict prefixes, which have no loss.
    """

    starts: tuple[int, ...] = ()
    labelled: int = 0
    explained: int = 0  # the number of orders with an explanation


def _judged(examples: Sequence[TokenizedExample]) -> list[JudgedPair]:
    return [example for example in examples if isinstance(example, JudgedPair)]


class JustifierTrainer(PackedTrainer, SFTTrainer):
    """A step's loss is the mean over its target tokens, as in TRL."""

    def __init__(self, model: Any, args: SFTConfig, run: Run) -> None:
        self.logprobs = ResponseLogprobs(model, args.device)
        super().__init__(model, args, run)
        add_fused_lm_head(model.get_base_model() if self.recipe.use_peft else model, outputs=FUSED_OUTPUTS)
        explains = any(pair.explained for pair in _judged(self.inputs.splits["train"].examples))
        self.metadata = replace(self.metadata, judge="explains" if explains else "verdicts")

    def outputs(self, model: Any, examples: MicroBatch) -> torch.Tensor:
        """Return each sequence's log-probability and its number of correctly predicted tokens: (sequences, 2)."""
        sequences = [ids for example in examples for ids in example.sequences]
        starts = [start for pair in _judged(examples) for start in pair.starts] or [examples[0].start]
        sums = self.logprobs.sums(model, sequences, starts, self.packed)
        return torch.stack([sums.logprob, sums.correct_tokens], dim=1)

    def final_states(self, model: Any, sequences: Sequence[Ids], packed: bool) -> FinalStates:
        return self.logprobs.last_states(model, sequences, packed)

    def losses(self, examples: MicroBatch, outputs: torch.Tensor) -> torch.Tensor:
        pairs = _judged(examples)
        weights = torch.tensor([weight for pair in pairs for weight in self._weights(pair)])
        losses = -send(weights, outputs.device) * outputs[:, 0]
        return torch.stack([part.sum() for part in losses.split([len(pair.sequences) for pair in pairs])])

    def _weights(self, pair: JudgedPair) -> Sequence[float]:
        if self.inputs.rules.weighs_judged_pairs:
            return pair.target
        return [float(number < pair.labelled) for number in range(len(pair.sequences))]

    def loss_divisor(self, examples: Sequence[TokenizedExample]) -> int:
        return sum(len(pair.sequences[n]) - pair.starts[n] for pair in _judged(examples) for n in range(pair.labelled))

    def outcomes(self, outputs: Outputs) -> Outcomes:
        return Outcomes(list(outputs), [judgement.gap > 0 for judgement in _judgements(outputs)])

    def summarise(self, outputs: Outputs, validating: bool) -> dict[str, float]:
        pairs = _judged(list(outputs))
        correct_tokens = sum(outputs[pair][: pair.labelled, 1].sum().item() for pair in pairs)
        metrics = {"mean_token_accuracy": correct_tokens / self.loss_divisor(pairs)}
        if validating:
            metrics["order_agreement"] = fmean(len(set(each.verdicts)) == 1 for each in _judgements(outputs))
        return metrics


def _judgements(outputs: Outputs) -> list[Judgement]:
    return [Judgement(log_odds_of(rows[-4:, 0].tolist())) for rows in outputs.values()]


class JustifierMethod(Method):
    recipe: JustifierRecipe
    trainer_class = JustifierTrainer
    data_kind = "pairs"
    description = "the Pairwise Justifier's loss, to compare two responses"

    def load_data(self, tokenizer: Any, position_limit: float, principle: str | None) -> Inputs:
        max_length = self.recipe.max_length
        splits = {}
        for name, rows, where in prepared_splits(self.recipe, "pairs"):
            validates = name != "train"
            tokenize = partial(map, partial(self._tokenized, tokenizer=tokenizer, validates=validates))
            settings = [self.recipe.method, self.recipe.verdict_only, validates]
            split = Split([], {}, rows=rows)
            for number, (sequences, facts) in enumerate(tokenized_rows(rows, tokenizer, tokenize, settings, where)):
                split.examples.append(JudgedPair(sequences, prompt=number, row=number, **with_tuples(facts)))
            split = split.without(lambda pair: max(map(len, pair.sequences)) > max_length, "over max_length")
            splits[name] = split.not_empty(where, f"Raise `max_length` from {max_length}: it must hold both responses.")
        return Inputs(tokenizer, splits)

    def _tokenized(self, row: dict[str, Any], tokenizer: Any, validates: bool) -> TokenizedRow:
        orders = JudgeInput.of(row["prompt"], row["chosen"], row["rejected"], row.get("tools")).orders()
        reasons = {} if self.recipe.verdict_only else explanations(row)
        probability = row.get("probability", 1.0)
        weight = row.get("weight", 1.0)
        sequences: list[Ids] = []
        starts: list[int] = []
        weights: list[float] = []

        def add(question: Conversation, answer: str, share: float) -> None:
            sequences.extend(encode(tokenizer, [with_response(question, answer)]))
            starts.append(response_start(tokenizer, question, None, sequences[-1:]))
            weights.append(share * weight)

        for winner, shown in enumerate(orders, 1):
            ending = verdict(winner, row.get("strength"))
            add(shown.question(explain=False), ending, probability)
            if winner in reasons:
                add(shown.question(explain=True), f"{reasons[winner]}\n\n{ending}", probability)
        labelled = len(sequences)
        if probability < 1:
            for loser, shown in zip((2, 1), orders, strict=True):
                add(shown.question(explain=False), verdict(loser, row.get("strength")), 1 - probability)
        for shown in orders if validates else ():
            prefixes = shown.verdict_prefixes(tokenizer)
            sequences += prefixes
            starts += [common_prefix(*prefixes)] * 2
            weights += [0.0, 0.0]
        facts = describe_row(row, ("chosen", "rejected"))
        del facts["responses"]  # both are inside a question, so no other pair shares their tokens
        facts |= {"target": weights, "starts": starts, "labelled": labelled, "explained": len(reasons)}
        return TokenizedRow(tuple(sequences), facts)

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
