"""`method: rloo`: REINFORCE with a leave-one-out baseline, on TRL's RLOOTrainer and our scorer."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset
from transformers.trainer_utils import EvalLoopOutput
from trl import RLOOConfig, RLOOTrainer
from typing_extensions import override

from reward_recipes.chat.messages import TURN_MARKERS, Conversation, prompt_key, with_response
from reward_recipes.clients.rewards import Rewards
from reward_recipes.compat import without_zero3
from reward_recipes.data.files.read import file_fingerprint
from reward_recipes.data.prepared import load_split, read_manifest
from reward_recipes.data.reading import read_prompts
from reward_recipes.errors import UserError
from reward_recipes.methods.recipes import RlooRecipe
from reward_recipes.models.loading import uses_hub_kernels
from reward_recipes.packing.budget import fill_batches
from reward_recipes.planning.plan import Plan
from reward_recipes.scoring.invalid import fill_invalid
from reward_recipes.scoring.protocols import LoadOptions
from reward_recipes.storage.outputs import as_code, write_lines
from reward_recipes.tokens.encoding import TemplateRefusal, encode
from reward_recipes.tokens.examples import Inputs, Split, TokenizedExample
from reward_recipes.tokens.omissions import dropped_parts
from reward_recipes.training.method import Method
from reward_recipes.training.saving.resumable import CheckpointingMixin
from reward_recipes.training.saving.run_folder import COMPLETIONS, EVERYTHING, Run

MISSING_EOS_PENALTY = 1.0
MAX_IDLE_STEPS = 5
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 256
# Left unset, these would come from the model's generation_config.json, and the samples would not be the policy's.
PLAIN_SAMPLING = {"min_p": 0.0, "typical_p": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1}

# TRL says that it ignores them, and then loads the reference with them.
logging.getLogger("trl.trainer.rloo_trainer").addFilter(lambda record: "model_init_kwargs" not in record.getMessage())


def _prompt_rows(path: Path) -> dict[str, list[dict[str, Any]]]:
    """Return the validation rows, then the training rows. A file is split by a hash, whatever the order of its rows."""
    if not path.is_file():
        return {name: load_split(path, name) for name in ("validation", "train")}
    rows: list[dict[str, Any]] = [row | {"prompt": prompt} for row, prompt in read_prompts(path)]
    keys = sorted({prompt_key(row["prompt"]) for row in rows})
    if len(keys) < 2:
        raise UserError(f"{path} has {len(keys)} different prompts. Give it two or more: one is held out.")
    count = min(max(round(HELD_OUT_SHARE * len(keys)), 1), MAX_HELD_OUT)
    held_out = set(keys[:count])
    validation = [row for row in rows if prompt_key(row["prompt"]) in held_out]
    return {"validation": validation, "train": [row for row in rows if prompt_key(row["prompt"]) not in held_out]}


class RlooTrainer(CheckpointingMixin, RLOOTrainer):
    recipe: RlooRecipe

    def __init__(self, model: Any, args: RLOOConfig, run: Run) -> None:
        if len(set(gather_object([args.per_device_train_batch_size]))) > 1:
            raise UserError("The ranks' cards differ, and so would their batches. Set `micro_batch_tokens`.")
        self.idle_steps = 0
        with without_zero3():  # each rank scores alone, with a full copy
            options = LoadOptions(device=str(args.device), trust_remote_code=run.plan.recipe.trust_remote_code)
            self.scorer = Rewards(run.plan.recipe.reward_model, options).load()
        data = {"train_dataset": _dataset(run.inputs, "train"), "eval_dataset": _dataset(run.inputs, "validation")}
        super().__init__(model, args, run, reward_funcs=self.reward, **data)
        for setting, value in PLAIN_SAMPLING.items():
            if not self.use_vllm and getattr(self.generation_config, setting) is None:
                setattr(self.generation_config, setting, value)

    def reward(self, prompts: list[Any], completion_ids: list[list[int]], **trl: Any) -> list[float | None]:
        """Return the rewards to TRL. A completion with None has no gradient, and no part in the others' baseline."""
        rewards: list[float | None] = []
        for row in self._score_completions(prompts, completion_ids):
            trl["log_metric"]("score", row["score"])
            trl["log_metric"]("scored_truncated", float(row["truncated"]))
            trl["log_metric"]("turn_markers", float(row["turn_markers"]))
            reward = row["reward"] if row["is_valid"] else -math.inf  # see `_calculate_rewards`
            rewards.append(None if row["cut_off"] and self.mask_truncated_completions else reward)
        return rewards

    def _score_completions(self, prompts: list[Any], completions: list[list[int]]) -> list[dict[str, Any]]:
        """Score them as messages, so that the reward model's own template closes even an unfinished answer."""
        texts = [self.processing_class.decode(ids, skip_special_tokens=True) for ids in completions]
        scores = self.scorer.score_in_detail(list(map(with_response, prompts, texts)))
        penalty = MISSING_EOS_PENALTY if self.recipe.missing_eos_penalty is None else self.recipe.missing_eos_penalty
        rows = []
        for prompt, ids, text, score in zip(prompts, completions, texts, scores, strict=True):
            cut_off = ids[-1] not in self.eos_token_ids
            reward = score.reward - penalty * (cut_off and not self.mask_truncated_completions)
            facts = {"score": score.reward, "length": len(ids), "cut_off": cut_off, "truncated": score.truncated}
            facts |= {"turn_markers": TURN_MARKERS in score.losses, "is_valid": score.is_valid}
            rows.append({"prompt": prompt, "response": text, "reward": reward, **facts})
        return rows

    @override
    def _tokenize_prompts(self, prompts: list[Conversation]) -> tuple[list[list[int]], None, dict[str, Any]]:
        """Encode as everything else here does. This can go once TRL takes prompts that are already tokenised."""
        return [ids.tolist() for ids in encode(self.processing_class, prompts, generation_prompt=True)], None, {}

    @override
    def _get_train_sampler(self, dataset: Dataset | None = None) -> Any:
        """Keep the sampler for `_run_epoch`, with which this can go."""
        self.sampler = super()._get_train_sampler(dataset)
        return self.sampler

    @override
    def _run_epoch(self, model: Any, epoch: int, **others: Any) -> None:
        """A resumed run would repeat the first epoch's order. This can go once TRL's sampler has `set_epoch`."""
        if self.shuffle_dataset:
            self.sampler.generator.manual_seed(self.args.seed + epoch)
        super()._run_epoch(model, epoch, **others)

    @override
    def _calculate_rewards(self, *arguments: Any) -> torch.Tensor:
        """Rank invalid samples last, and stop a run that learns nothing. This can go once a hook sees all rewards."""
        groups = super()._calculate_rewards(*arguments).view(-1, self.num_generations)  # of every rank
        rewards = groups.new_tensor([_with_invalid_last(group) for group in groups.tolist()]).view(-1, 1)
        compared = (~rewards.isnan()).view(-1, self.num_generations).sum(dim=1).max() > 1
        self.idle_steps = 0 if compared else self.idle_steps + 1
        if self.idle_steps >= min(MAX_IDLE_STEPS, self.state.max_steps):
            raise UserError(
                f"For {self.idle_steps} steps no prompt had two finished completions, so nothing is being learnt. "
                "Raise `max_completion_length`, or remove `mask_truncated_completions`."
            )
        return rewards

    @override
    def training_step(self, *arguments: Any) -> torch.Tensor:
        loss = super().training_step(*arguments)
        self.check_finite(bool(loss.isfinite()), "the loss")
        return loss

    @override
    def get_eval_dataloader(self, eval_dataset: Any = None) -> list[list[int]]:
        """Return this rank's batches of prompt numbers. Every rank has as many, though the last may be empty."""
        held_out, ranks = self.inputs.splits["validation"].examples, self.args.world_size
        numbers = [example.prompt for example in held_out for _ in range(self.num_generations_eval)]
        size = self.args.generation_batch_size
        return [batch[self.args.process_index :: ranks] for batch in fill_batches(numbers, lambda _: 1, size)]

    @override
    @torch.no_grad()
    def evaluation_loop(self, dataloader: list[list[int]], *_: Any, **__: Any) -> EvalLoopOutput:
        """Answer each held-out prompt from the same seed every time, and keep the answers for reading."""
        self.model_wrapped.eval()
        args = self.args
        answered: list[tuple[int, dict[str, Any]]] = []
        with torch.random.fork_rng([] if args.use_cpu else [args.device]):
            torch.manual_seed(args.seed + args.process_index)
            for numbers in dataloader:
                prompts = [self.inputs.prompts[number] for number in numbers or [0]]
                completions = self._generate_single_turn(*self._tokenize_prompts(prompts), 1)
                answered += zip(numbers, self._score_completions(prompts, completions), strict=False)
        rows = [row for _, row in sorted(gather_object(answered), key=lambda item: item[0])]
        valid = [row["reward"] if row["is_valid"] else None for row in rows]
        rewards = fill_invalid(valid, groups=["all"] * len(rows), floors=[self.scorer.low_reward] * len(rows))
        rows = [row | {"reward": reward} for row, reward in zip(rows, rewards, strict=True)]
        if args.should_save:
            write_lines(Path(args.output_dir) / COMPLETIONS / f"step-{self.state.global_step}.jsonl", rows)
        names = ("reward", "score", "length", "cut_off", "truncated", "turn_markers")
        metrics = {f"eval_{name}": fmean(row[name] for row in rows) for name in names}
        return EvalLoopOutput(None, None, metrics, len(rows))


class Rloo(Method):
    recipe: RlooRecipe
    trainer_class = RlooTrainer

    @property
    def description(self) -> str:
        return f"RLOO against {as_code(str(self.recipe.reward_model))}"

    def fingerprints(self) -> dict[str, str]:
        path = Path(self.recipe.dataset)
        dataset = file_fingerprint(path) if path.is_file() else read_manifest(path)["fingerprint"]
        EVERYTHING.check_inputs(Path(self.recipe.output_dir), [Path(str(self.recipe.reward_model))])
        rewards = Rewards(str(self.recipe.reward_model), LoadOptions(trust_remote_code=self.recipe.trust_remote_code))
        return {"dataset": dataset, "reward_model": rewards.identity}

    def load_data(self, tokenizer: Any, position_limit: float, principle: str | None) -> Inputs:
        """Take each prompt of a prepared folder or a file once. No prompt is in both splits."""
        path = Path(self.recipe.dataset)
        longest = min(self.recipe.max_length, position_limit) - self.recipe.max_completion_length
        prompts: list[Conversation] = []
        splits: dict[str, Split] = {}
        seen: dict[bytes, str] = {}
        for name, rows in _prompt_rows(path).items():
            where = f"The {name} split of {path}"
            if any(row.get("weight") not in (None, 1) for row in rows):
                raise UserError(f"{where} has weights, and RLOO counts every prompt once. Give it data without them.")
            examples = []
            dropped = Counter[str]()
            rows_without_part = Counter[str]()
            try:
                encoded = encode(tokenizer, [row["prompt"] for row in rows], generation_prompt=True)
            except TemplateRefusal as refusal:
                raise UserError(f"{where}, row {refusal.index + 1}: {refusal}") from None
            for row, ids in zip(rows, encoded, strict=True):
                prompt = prompt_key(row["prompt"])
                if prompt in seen:
                    dropped["with a repeated prompt" if seen[prompt] == name else "with a held-out prompt"] += 1
                elif row.get("tools"):
                    dropped["with tools"] += 1
                elif len(ids) > longest:
                    dropped["without room for a completion"] += 1
                else:
                    examples.append(TokenizedExample((ids,), (), len(prompts)))
                    prompts.append(row["prompt"])
                    seen[prompt] = name
                    unanswered = with_response(row["prompt"], "")
                    rows_without_part.update(dropped_parts(tokenizer, unanswered, None, markers=()))
            fix = "Add prompts, raise `max_length` or lower `max_completion_length`."
            splits[name] = Split(examples, dict(dropped), dict(rows_without_part)).not_empty(where, fix)
        return Inputs(tokenizer, dict(reversed(splits.items())), prompts)

    def launch_problems(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        if self.recipe.use_vllm and not find_spec("vllm"):
            yield '`use_vllm` needs vLLM: run `pip install "trl[vllm]"`, or remove the key.'
        size = self.recipe.global_batch_size
        samples = self.recipe.num_generations
        ranks = plan.hardware.ranks
        if size * samples % ranks:
            yield f"{size} prompts × {samples} samples do not divide among {ranks} ranks. Change `global_batch_size`."

    def notices(self, plan: Plan, inputs: Inputs) -> Iterator[str]:
        if left_over := len(inputs.splits["train"].examples) % self.recipe.global_batch_size:
            yield f"RLOO takes only full steps, so each epoch leaves out {left_over} of the prompts."

    def trainer_arguments(self, plan: Plan) -> dict[str, Any]:
        """Have a step sample once, for `global_batch_size` prompts, in the largest equal micro-batches that fit."""
        limit = plan.row_tokens // plan.longest_example
        size = max(size for size in range(1, limit + 1) if plan.rank_share % size == 0)
        reference = {"revision": plan.source.revision, "device_map": None, "use_kernels": uses_hub_kernels()}
        return {
            "per_device_train_batch_size": size,
            "gradient_accumulation_steps": plan.rank_share // size,
            "per_device_eval_batch_size": self.recipe.num_generations_eval or self.recipe.num_generations,
            "pad_to_multiple_of": None,
            "trust_remote_code": self.recipe.trust_remote_code,
            "model_init_kwargs": reference,
        }

    def headline(self, metrics: dict[str, float]) -> str:
        template = "reward {reward:.3f} (the model's score {score:.3f}), {length:.0f} tokens, {cut_off:.0%} cut off"
        return template.format(**metrics)


def _with_invalid_last(group: list[float]) -> list[float]:
    """Fill in one prompt's rewards, where -inf marks an invalid sample. NaN marks one that has no gradient."""
    rewards = [None if reward == -math.inf else reward for reward in group]
    is_masked = [math.isnan(reward) for reward in group]
    return fill_invalid(rewards, groups=is_masked, floors=[math.nan] * len(group))


def _dataset(inputs: Inputs, split: str) -> Dataset:
    """Store the prompts' numbers, because Arrow would give each message the keys of all the others."""
    numbers = Dataset.from_dict({"number": [example.prompt for example in inputs.splits[split].examples]})
    return numbers.with_transform(lambda rows: {"prompt": [inputs.prompts[number] for number in rows["number"]]})
