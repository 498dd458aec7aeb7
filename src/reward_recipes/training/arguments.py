"""Start the back end, and turn a plan into the arguments of TRL's trainer."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import trl
from transformers import Trainer, TrainingArguments, get_scheduler

from reward_recipes import distributed
from reward_recipes.backends.compact_adamw import CompactAdamW
from reward_recipes.errors import UserError
from reward_recipes.planning.duration import compiles
from reward_recipes.planning.plan import Plan
from reward_recipes.training.method import Method


def start_backend(method: Method, plan: Plan) -> tuple[TrainingArguments, Plan]:
    """Join the other ranks. Return the arguments, and the plan with the micro-batches that all ranks will use."""
    recipe = plan.recipe
    settings = {"ddp_find_unused_parameters": False, "ddp_timeout": plan.timeout} | recipe.passed_on
    settings |= {"output_dir": recipe.output_dir, "bf16": plan.precision.bf16, "logging_nan_inf_filter": False}
    settings |= method.trainer_arguments(plan)
    if recipe.uses_compact_adamw:
        del settings["optim"]  # Transformers does not know the name, so the trainer is given the class
    config_class = getattr(trl, recipe.trl_config)
    if hasattr(config_class, "disable_dropout"):
        settings["disable_dropout"] = False  # done as the model is built, sparing `lora_dropout`
    settings |= plan.backend.start(recipe, plan.hardware, plan.shape.hidden, plan.timeout)
    try:
        args = config_class(**settings)
        _try_optimiser(plan, args)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"Transformers refuses the recipe's settings: {error}") from None
    if getattr(args, "activation_offloading", False) and args.use_cpu:
        raise UserError("`activation_offloading` moves activations off a GPU, and there is none. Remove it.")
    if args.n_gpu > 1:
        raise UserError("One process sees several GPUs. Use `accelerate launch`, or set CUDA_VISIBLE_DEVICES.")

    plan = _agreed(plan)
    args.activation_checkpointing = args.gradient_checkpointing = plan.micro_batching.checkpointed_layers > 0
    # Reentrant checkpointing drops the gradient of what one layer hands to another on the side, like Gemma 4's keys.
    checkpointing = {"use_reentrant": False, "offload": False}  # speedups.py does that, without waiting
    args.activation_checkpointing_kwargs = (recipe.activation_checkpointing_kwargs or {}) | checkpointing
    _show_recipe_to_trackers(args, recipe.flat())
    return args, plan


def optimiser_for(plan: Plan, args: TrainingArguments) -> tuple[Any, dict[str, Any]]:
    """Return the optimiser's class, and its arguments apart from the parameters."""
    if not plan.recipe.uses_compact_adamw:
        return Trainer.get_optimizer_cls_and_kwargs(args)
    settings = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    return CompactAdamW, settings | {"fused": args.device.type == "cuda" or compiles(plan)}


def _try_optimiser(plan: Plan, args: TrainingArguments) -> None:
    """Build it on one parameter, so that a bad setting does not wait for the weights to load."""
    optimiser_class, settings = optimiser_for(plan, args)
    optimiser = optimiser_class([torch.nn.Parameter(torch.zeros(1, device=args.device))], **settings)
    get_scheduler(args.lr_scheduler_type, optimiser, 1, 1000, args.lr_scheduler_kwargs)


def _agreed(plan: Plan) -> Plan:
    """Ranks must cut a step alike, whatever their cards, so all take the first rank's micro-batches."""
    set_ups = set(distributed.gather(lambda: plan.set_up))
    if len(set_ups) > 1:
        raise UserError(
            f"The ranks' hardware differs, and they chose {' and '.join(sorted(set_ups))}. Set `accelerate_config`."
        )
    return replace(plan, micro_batching=distributed.on_first_rank(lambda: plan.micro_batching))


def _show_recipe_to_trackers(args: TrainingArguments, recipe_keys: dict[str, Any]) -> None:
    """W&B, MLflow and TensorBoard record `args.to_dict()`, in which a step is one batch and our keys are absent."""
    internal = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
    shown = {name: value for name, value in args.to_dict().items() if name not in internal}
    args.to_dict = partial(dict, shown | recipe_keys)
