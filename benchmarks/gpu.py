"""The GPU check: agreement, speed beside stock TRL, utilisation, planned against measured memory, ZeRO-3 and QLoRA.

python -m benchmarks.gpu [--only agreement kernels 1B 8B extras] [--compile]

It downloads nothing. Without a GPU it runs in miniature, which tests the check itself and measures nothing of use.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import contenders, synthetic
from benchmarks.contenders import ON_GPU, Job, Result, check_agreement, isolated, now, ours, stock
from reward_recipes.hardware import GIB
from reward_recipes.modeling import attention
from reward_recipes.modeling.batches import head_outputs, pack
from reward_recipes.training.checks import check_before_loading
from reward_recipes.training.run import build_trainer, trainer_arguments

PARTS = ("agreement", "kernels", "1B", "8B", "extras")
BATCH, STEPS = (64, 2) if ON_GPU else (8, 1)
H100_PEAK = 989e12  # NVIDIA's figure for dense bf16 on the SXM card
LOSS_TOLERANCE = 0.1 if ON_GPU else 1e-4


def agreement(job: Job) -> None:
    """Packed against padded. In bf16 the two may differ only as much as padded bf16 does from fp32."""
    found = {}
    for bf16 in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            plan = check_before_loading(contenders.recipe_for(job, folder, bf16=bf16), "the check")
            trainer = build_trainer(plan, trainer_arguments(plan))
        model, device = trainer.model.train(), trainer.args.device
        examples = trainer.inputs.splits["train"].examples[:4]
        sequences = [ids for example in examples for ids in example.sequences]
        for packed in (False, True):
            model.set_attn_implementation(attention.PACKED if packed else "sdpa")
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                rewards = head_outputs(model, sequences, packed=packed, pad_id=0, device=device)
            slopes = torch.autograd.grad(trainer.losses(examples, rewards).mean(), list(model.parameters()))
            found[bf16, packed] = rewards.detach(), torch.cat([slope.flatten() for slope in slopes])
        del trainer, model, slopes
    for index, name in enumerate(("rewards", "gradients")):
        exact = found[False, False][index]
        fp32, padded, packed_bf16 = (
            float((found[key][index] - exact).norm() / exact.norm())
            for key in ((False, True), (True, False), (True, True))
        )
        print(
            f"{name}, distance from padded fp32: packed fp32 {fp32:.1e}, "
            f"packed bf16 {packed_bf16:.1e}, padded bf16 {padded:.1e}"
        )
        if not (fp32 < 1e-4 and packed_bf16 < 3 * padded):
            raise SystemExit("The packed path does not agree with padded batches.")


def windows() -> None:
    """The bf16 kernel against fp32 SDPA, forward and backward, with the sliding windows that Llama lacks."""
    device, ids = torch.device("cuda" if ON_GPU else "cpu"), np.arange(2000, dtype=np.int32)
    inputs, _ = pack([ids[:800], np.r_[ids[:300], ids[900:940]], np.r_[ids[:30], ids[1000:1700]]], device)
    states = [torch.randn(1, heads, inputs["input_ids"].shape[1], 128, device=device).bfloat16() for heads in (4, 2, 2)]
    for window in (None, 3, 100):
        found = []
        for dtype in (torch.float32, torch.bfloat16):
            query, key, value = (each.to(dtype).requires_grad_() for each in states)
            mask = attention.LocalMask(window) if window else None
            module, layout = torch.nn.Identity(), inputs["layout"]
            output = attention.packed_attention(module, query, key, value, mask, layout=layout)[0].float()
            found.append([output, *torch.autograd.grad(output.square().sum(), (query, key, value))])
        distance = max(((exact - rough).norm() / exact.norm()).item() for exact, rough in zip(*found, strict=True))
        print(f"window {window}: bf16 attention and its gradients are within {distance:.1e} of fp32")
        if not distance < 0.03:
            raise SystemExit("The bf16 kernel does not agree with SDPA.")


def kernels(job: Job) -> None:
    windows()
    whole = ours(job)
    with patch.object(attention, "fits_one_kernel", return_value=False):
        segments = ours(job)
    check_agreement("SDPA by segment", segments.losses, whole.losses, LOSS_TOLERANCE)
    print(f"an epoch: variable-length kernel {whole.seconds:.2f} s, SDPA by segment {segments.seconds:.2f} s")


def training(job: Job, compiled: bool) -> None:
    sizes = (4,) if job.lora else (4, 8)  # each run of the large model takes a minute
    runs: dict[str, Callable[[], Result]] = {
        "ours": partial(ours, job),
        "stock, batch 8": partial(stock, job),
        **{f"stock, grouped, batch {size}": partial(stock, job, size, grouped=True) for size in sizes},
        "ours, auto": partial(ours, replace(job, checkpointing="auto")),
    }
    if compiled:
        runs["ours, auto, compiled"] = partial(ours, replace(job, checkpointing="auto"), torch_compile=True)
    results: dict[str, Result] = {}
    print(f"{'':26}pairs/s  time/ours  needed  of measured peak  of H100 peak  allocated  reserved  planned")
    for name, run in runs.items():
        result = results[name] = run()
        reference = results["ours"]
        check_agreement(name, result.losses, reference.losses, LOSS_TOLERANCE)
        rate = reference.plan["flops"] / result.seconds
        print(
            f"{name:26}{reference.plan['pairs'] / result.seconds:7.1f}{result.seconds / reference.seconds:11.2f}"
            f"{reference.plan['needed'] / result.tokens:8.0%}{rate / _peak():18.1%}"
            f"{rate / H100_PEAK:14.1%}{_memory(result)}",
            flush=True,
        )


def extras(job: Job) -> None:
    job, plain = replace(job, warm_up=False), ours(replace(job, warm_up=False))
    variants: dict[str, tuple[str, dict]] = {
        "QLoRA": ("bitsandbytes", {"use_peft": True, "load_in_4bit": True, "use_bnb_nested_quant": True}),
        "ZeRO-3": ("deepspeed", {"accelerate_config": "accelerate_configs/zero3.yaml"}),
        "ZeRO-3, LoRA": ("deepspeed", {"accelerate_config": "accelerate_configs/zero3.yaml", "use_peft": True}),
    }
    print(f"{'':26}first loss  allocated  reserved  planned\n{'unsharded':26}{plain.losses[0]:10.4f}{_memory(plain)}")
    for name, (package, keys) in list(variants.items())[: None if ON_GPU else 2]:
        if not find_spec(package):
            print(f"{name:26}not run: {package} is not installed")
            continue
        result = isolated(ours, job, **keys) if package == "deepspeed" else ours(job, **keys)
        # Four bits change a random model's rewards too much for a close comparison.
        check_agreement(name, result.losses[:1], plain.losses[:1], 1.0 if name == "QLoRA" else LOSS_TOLERANCE)
        print(f"{name:26}{result.losses[0]:10.4f}{_memory(result)}", flush=True)


def _memory(result: Result) -> str:
    text = f"{result.peak / GIB:7.1f} GiB{result.reserved / GIB:10.1f}"
    if not result.plan:
        return text
    terms = result.plan["terms"]
    tensors = sum(size for term, size in terms.items() if not term.startswith("CUDA"))
    return f"{text}{sum(terms.values()) / GIB:9.1f} ({tensors / GIB:.1f} in tensors; {result.plan['choice']})"


_peak = cache(contenders.matrix_product_peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS if ON_GPU else [*PARTS[:3], "extras"])
    parser.add_argument("--compile", action="store_true", help="also time `torch_compile`, which adds two minutes")
    options, start = parser.parse_args(), now()
    checks = {"agreement": agreement, "kernels": kernels, "extras": extras}
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'No GPU: in miniature'}, torch {torch.__version__}")
    print(f"Measured matrix-product peak: {_peak() / 1e12:.3g} TFLOP/s")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pairs = synthetic.write_pairs(folder / "pairs", BATCH * STEPS, 1.0 if ON_GPU else 0.05)
        model = cache(lambda shape: synthetic.write_model(folder / shape, shape if ON_GPU else "tiny"))
        for part in options.only:
            shape, lora = ("8B", True) if part == "8B" else ("1B", False)
            print(f"\n{part}: Llama {shape} shape, {'LoRA' if lora else 'every parameter'}", flush=True)
            check = checks.get(part, partial(training, compiled=options.compile))
            check(Job(model(shape), pairs, BATCH, lora, warm_up=ON_GPU))
    print(f"\nPassed in {now() - start:.0f} s.")


if __name__ == "__main__":
    main()
