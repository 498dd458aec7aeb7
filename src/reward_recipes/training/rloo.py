"""`method: rloo`: REINFORCE with a leave-one-out baseline, on TRL's RLOOTrainer and our scorer."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers.trainer_utils import EvalLoopOutput
from trl import RLOOConfig, RLOOTrainer

from reward_recipes.errors import UserError
from reward_recipes.inference.http import is_address
from reward_recipes.inference.rewards import Rewards
from reward_recipes.modeling.encoding import encode
from reward_recipes.modeling.examples import Split
from reward_recipes.modeling.loading import without_zero3
from reward_recipes.modeling.scores import Conversation
from reward_recipes.modeling.source import Notes, Source
from reward_recipes.outputs import write_lines
from reward_recipes.recipe.inputs import Inputs
from reward_recipes.recipe.plan import Plan
from reward_recipes.recipe.schema import Recipe
from reward_recipes.training.safety import SafeRun

MISSING_EOS_PENALTY, MOST_IDLE_STEPS = 1.0, 5
# Left unset, these would come from the model's generation_config.json, and the samples would not be the policy's.
PLAIN_SAMPLING = {"min_p": 0.0, "typical_p": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1}

# TRL says that it ignores them, and then loads the reference with them.
logging.getLogger("trl.trainer.rloo_trainer").addFilter(lambda record: "model_init_kwargs" not in record.getMessage())


def rloo_faults(plan: Plan) -> Iterator[str]:
    size, samples, ranks = plan.recipe.global_batch_size, plan.recipe.setting("num_generations"), plan.hardware.ranks
    if size * samples % ranks:
        yield f"{size} prompts × {samples} samples do not divide among {ranks} ranks. Change `global_batch_size`."
    if plan.inputs and (prompts := len(plan.inputs.splits["train"].examples)) < size:
        yield f"There are {prompts} prompts to train on, which is less than a step. Lower `global_batch_size`."


def rloo_arguments(plan: Plan, source: Source) -> dict[str, Any]:
    """A step samples once, for `global_batch_size` prompts, in the largest equal micro-batches that fit the budget."""
    most = plan.row_tokens(plan.choice[1]) // plan.longest_example
    size = max(size for size in range(1, most + 1) if plan.rank_share % size == 0)
    reference = {"revision": source.revision, "device_map": None, "use_kernels": "USE_HUB_KERNELS" in os.environ}
    return {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": plan.rank_share // size,
        "per_device_eval_batch_size": plan.recipe.setting("num_generations_eval")
        or plan.recipe.setting("num_generations"),
        "pad_to_multiple_of": None,
        "trust_remote_code": plan.recipe.trust_remote_code,
        "model_init_kwargs": reference,
    }


class RlooTrainer(SafeRun, RLOOTrainer):
    def __init__(self, model: Any, args: RLOOConfig, recipe: Recipe, inputs: Inputs, notes: Notes, budget: int) -> None:
        self.inputs, self.budget, self.idle_steps = inputs, budget, 0
        if len(set(gather_object([args.per_device_train_batch_size]))) > 1:
            raise UserError("The ranks' cards differ, and so would their batches. Set `micro_batch_tokens`.")
        name = str(recipe.reward_model)
        options = {"device": str(args.device), "trust_remote_code": recipe.trust_remote_code}
        with without_zero3():  # each rank scores alone, with a whole copy
            self.scorer = Rewards(name, {} if is_address(name) else options).load()
        train, validation = (self._dataset(inputs.splits[split]) for split in ("train", "validation"))
        data = {"train_dataset": train, "eval_dataset": validation, "processing_class": inputs.tokenizer}
        super().__init__(model, args, recipe, notes, reward_funcs=self.reward, **data)
        for key, value in () if self.use_vllm else PLAIN_SAMPLING.items():
            if getattr(self.generation_config, key) is None:
                setattr(self.generation_config, key, value)

    def reward(self, prompts: list[Any], completion_ids: list[list[int]], **trl: Any) -> list[float | None]:
        """What TRL calls. A completion without a reward has no gradient, and no part in its neighbours' baseline."""
        rows = self._judged(prompts, completion_ids)
        for row in rows:
            trl["log_metric"]("score", row["score"])
            trl["log_metric"]("scored_truncated", float(row["truncated"]))
        return [None if row["cut_off"] and self.mask_truncated_completions else row["reward"] for row in rows]

    def _judged(self, prompts: Sequence[Conversation], completions: Sequence[list[int]]) -> list[dict[str, Any]]:
        """Scored as messages, so the reward model reads its own template, which closes even an unfinished answer."""
        texts = [self.processing_class.decode(ids, skip_special_tokens=True) for ids in completions]
        answers = [{"role": "assistant", "content": text} for text in texts]
        scores = self.scorer.score_in_detail(
            [[*prompt, answer] for prompt, answer in zip(prompts, answers, strict=True)]
        )
        penalty = MISSING_EOS_PENALTY if self.recipe.missing_eos_penalty is None else self.recipe.missing_eos_penalty
        rows = []
        for prompt, ids, text, score in zip(prompts, completions, texts, scores, strict=True):
            cut_off = ids[-1] not in self.eos_token_ids
            reward = score.reward - penalty * (cut_off and not self.mask_truncated_completions)
            facts = {"score": score.reward, "length": len(ids), "cut_off": cut_off, "truncated": score.truncated}
            rows.append({"prompt": prompt, "response": text, "reward": reward, **facts})
        return rows

    def _dataset(self, split: Split) -> Dataset:
        """Of numbers, because Arrow would give each message the keys of all the others."""
        numbers = Dataset.from_dict({"number": [example.prompt for example in split.examples]})
        prompts = self.inputs.prompts
        return numbers.with_transform(lambda rows: {"prompt": [prompts[number] for number in rows["number"]]})

    def _tokenize_prompts(self, prompts: list[Conversation]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [ids.tolist() for ids in encode(self.processing_class, prompts, generation_prompt=True)], None, {}

    def _get_train_sampler(self, dataset: Dataset | None = None) -> Any:
        self.sampler = super()._get_train_sampler(dataset)
        return self.sampler

    def _run_epoch(self, model: Any, epoch: int, **others: Any) -> None:
        if self.shuffle_dataset:  # otherwise a resumed run would go through the first epoch's order again
            self.sampler.generator.manual_seed(self.args.seed + epoch)
        super()._run_epoch(model, epoch, **others)

    def _calculate_rewards(self, *arguments: Any) -> torch.Tensor:
        rewards = super()._calculate_rewards(*arguments)  # of every rank
        compared = (~rewards.isnan()).view(-1, self.num_generations).sum(dim=1).max() > 1
        self.idle_steps = 0 if compared else self.idle_steps + 1
        if self.idle_steps >= min(MOST_IDLE_STEPS, self.state.max_steps):
            raise UserError(
                f"For {self.idle_steps} steps no prompt had two finished completions, so nothing is being learnt. "
                "Raise `max_completion_length`, or remove `mask_truncated_completions`."
            )
        return rewards

    def training_step(self, *arguments: Any) -> torch.Tensor:
        loss = super().training_step(*arguments)
        self.check_loss(loss)
        return loss

    def get_eval_dataloader(self, eval_dataset: Any = None) -> list[list[int]]:
        """This rank's batches of prompt numbers. Every rank has as many, though the last may be empty."""
        held_out, ranks = self.inputs.splits["validation"].examples, self.args.world_size
        numbers = [example.prompt for example in held_out for _ in range(self.num_generations_eval)]
        size = self.args.generation_batch_size
        return [
            numbers[start : start + size][self.args.process_index :: ranks] for start in range(0, len(numbers), size)
        ]

    @torch.no_grad()
    def evaluation_loop(self, dataloader: list[list[int]], *_: Any, **__: Any) -> EvalLoopOutput:
        """Answers each held-out prompt from the same seed every time, and keeps the answers for reading."""
        self.model_wrapped.eval()
        self.callback_handler.eval_dataloader, args = dataloader, self.args
        answered: list[tuple[int, dict[str, Any]]] = []
        with torch.random.fork_rng([] if args.use_cpu else [args.device]):
            torch.manual_seed(args.seed + args.process_index)
            for numbers in dataloader:
                prompts = [self.inputs.prompts[number] for number in numbers or [0]]
                completions = self._generate_single_turn(*self._tokenize_prompts(prompts), 1)
                answered += zip(numbers, self._judged(prompts, completions), strict=False)
                self.callback_handler.on_prediction_step(args, self.state, self.control)
        rows = [row for _, row in sorted(gather_object(answered), key=lambda item: item[0])]
        if args.should_save:
            write_lines(Path(args.output_dir) / "completions" / f"step-{self.state.global_step}.jsonl", rows)
        names = ("reward", "score", "length", "cut_off", "truncated")
        return EvalLoopOutput(
            None, None, {f"eval_{name}": fmean(row[name] for row in rows) for name in names}, len(rows)
        )
