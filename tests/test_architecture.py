"""The rules of docs/developing.md that a program can check."""

import ast
import importlib
import inspect
import pkgutil
import re
from graphlib import TopologicalSorter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from runs import ROOT
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

import reward_recipes
from reward_recipes.evaluation.benchmarks import BENCHMARKS
from reward_recipes.methods import METHODS
from reward_recipes.models.lora import streamline_lora

PACKAGE = ROOT / "src" / "reward_recipes"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
# A module may import from its own layer and those before it. The longest prefix decides its layer.
LAYERS = [
    "errors",
    "distributed",
    "compat",
    "hardware",
    "storage",
    "chat",
    "stats",
    "probes",
    "data evaluation.rows evaluation.benchmarks",
    "models",
    "tokens",
    "packing",
    "scoring",
    "clients",
    "recipe",
    "backends",
    "export",
    "planning",
    "training",
    "methods",
    "scorers",
    "rl",
    "reports",
    "evaluation",
    "comparison",
    "serving",
    "collection",
    "best_of_n",
    "prep data.script",
    "stages",
    "plan",
    "launch",
    "hardening",
    "cli",
    "__init__",
    "__main__",
]

METHOD_CLASSES = {
    recipe.method: pkgutil.resolve_name(f"reward_recipes.methods.{name}") for recipe, name in METHODS.items()
}
PRIVATE_HOOKS = {
    "_prepare_dataset": "TRL's trainers cannot be told that their data is tokenised already",
    "_precompute_ref_logps": "DPO would compute its reference on padded batches",
    "_get_grad_norm": "No callback is given the gradient's norm before the step",
    "_load_from_checkpoint": "The Trainer skips tensors that a family renames as it saves",
    "_save": "No hook comes between gathering the weights and writing them",
    "_load_best_model": "The Trainer cannot track the best checkpoint without loading it",
    "_tokenize_prompts": "RLOO takes no tokenised prompts",
    "_get_train_sampler": "RLOO's sampler has no `set_epoch`, so a resumed run would repeat the first epoch's order",
    "_run_epoch": "The same, and the Trainer takes one more step when it resumes from its last",
    "_calculate_rewards": "No public hook sees the rewards of every rank",
}


# What compat.py uses. No other module may use a private name of another library.
PRIVATE_NAMES = """
_C _accelerator_setAllocatorSettings _dynamo _inductor _get_build_directory _linear_pointwise
_subclasses _parameters _buffers
_attn_implementation _can_set_attn_implementation _can_set_experts_implementation _from_config _grouped_mm
_gradient_checkpointing_func _hf_deepspeed_config_weak_ref _weight_conversions
_reset_state
_get_source
"""
# Python's own, which are public despite their spelling.
STANDARD_NAMES = {"_replace", "_asdict", "_fields", "_make", "_exit"}


def is_within(module, package):
    return module == package or module.startswith(f"{package}.")


def layer_of(module):
    prefixes = {prefix: number for number, layer in enumerate(LAYERS) for prefix in layer.split()}
    return prefixes[max((prefix for prefix in prefixes if is_within(module, prefix)), key=len)]


def imports(tree):
    """Our modules that it imports, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0)
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if is_within(name, "reward_recipes"):
                    name = name.partition(".")[2]
                    yield name if name in MODULES else name.rpartition(".")[0] or "__init__"


def test_imports_point_one_way():
    edges = {(module, imported) for module, tree in MODULES.items() for imported in imports(tree)}
    assert {(module, imported) for module, imported in edges if layer_of(imported) > layer_of(module)} == set()
    TopologicalSorter({module: set(imports(tree)) - {module} for module, tree in MODULES.items()}).prepare()  # no cycle


@pytest.mark.parametrize(("home", "names"), [("methods", METHOD_CLASSES), ("evaluation.benchmarks", BENCHMARKS)])
def test_only_its_home_knows_a_method_or_a_benchmark_by_name(home, names):
    own_modules = {(value if inspect.isclass(value) else type(value)).__module__ for value in names.values()}
    for module, tree in MODULES.items():
        if not is_within(module, home) and module.partition(".")[0] not in ("stages", "hardening", "cli", "__init__"):
            strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
            strings -= {"regression"} if module == "export.writing" else set()  # Transformers' `problem_type`
            strings -= {"dpo"} if module == "scoring.reward_model" else set()  # the flag --dpo
            strings -= {"binary", "harden"}  # also a kind of data, and a command
            assert not strings & names.keys(), module
            assert not {f"reward_recipes.{name}" for name in imports(tree)} & own_modules, module
    for template in PACKAGE.rglob("*.html"):
        assert not [name for name in names if f'"{name}"' in template.read_text()], template


def private_names(tree):
    """Names with a leading underscore that it imports, reads from another object, or looks up by a string."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            names.append(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names += [getattr(node, "module", ""), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr", "patch"):
            names += [argument.value for argument in node.args[:2] if isinstance(argument, ast.Constant)]
    return {part for name in names for part in name.split(".") if re.match(r"_[^_]", part)} - STANDARD_NAMES


def test_private_access_to_other_libraries_is_in_compat_and_is_listed():
    found = {module: names for module, tree in MODULES.items() if (names := private_names(tree))}
    assert found == {"compat": set(PRIVATE_NAMES.split())}


def trainer_classes():
    for module in pkgutil.walk_packages(reward_recipes.__path__, "reward_recipes."):
        if module.name.split(".")[1] in ("training", "methods"):
            for value in vars(importlib.import_module(module.name)).values():
                if (
                    inspect.isclass(value)
                    and value.__module__ == module.name
                    and issubclass(value, Trainer | TrainerCallback)
                ):
                    yield value


def test_every_override_is_marked_and_is_still_a_hook_that_upstream_calls():
    """Checked on the classes that are instantiated, since a mixin's hooks may be those of TRL's trainer beside it."""
    classes = list(trainer_classes())
    concrete = [cls for cls in classes if not any(other is not cls and issubclass(other, cls) for other in classes)]
    assert len(concrete) > len(METHODS)
    private = set()
    for cls in concrete:
        upstream = [base for base in cls.__mro__[:-1] if base not in classes]
        source = "".join(inspect.getsource(inspect.getmodule(base)) for base in {*upstream, Trainer})
        for name, function in (item for base in cls.__mro__ if base in classes for item in vars(base).items()):
            if inspect.isfunction(function) and not name.startswith("__"):
                is_marked = getattr(function, "__override__", False)
                assert is_marked == any(name in vars(base) for base in upstream), f"{cls.__name__}.{name}"
                assert not is_marked or f".{name}" in source, f"nothing upstream calls {name}"
                private |= {name} if is_marked and name.startswith("_") else set()
    assert private == PRIVATE_HOOKS.keys()


def test_our_lora_forward_is_pefts_with_the_adapter_on_off_merged_or_switched(language_model):
    def outputs(streamlined):
        torch.manual_seed(0)
        config = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(language_model), config)
        if streamlined:
            streamline_lora(model)
        ids = torch.tensor([[0, 50, 60]])
        logits = {"on": model(ids).logits}
        with model.disable_adapter():
            logits["off"] = model(ids).logits
        model.merge_adapter()
        logits["merged"] = model(ids).logits
        model.unmerge_adapter()
        model.add_adapter("other", config)
        model.set_adapter("other")
        return logits | {"switched": model(ids).logits}

    ours = outputs(streamlined=True)
    torch.testing.assert_close(ours, outputs(streamlined=False), atol=1e-5, rtol=1e-5)
    assert (ours["on"] - ours["off"]).abs().max() > 0.01
