"""The packed path against padded batches, and its bf16 kernel against SDPA."""

import tempfile
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import contenders
from benchmarks.contenders import LOSS_TOLERANCE, ON_GPU, Job, check_agreement, check_norms, ours, plan_of, trainer_of
from reward_recipes.hardware import GIB
from reward_recipes.packing import attention
from reward_recipes.packing.check import switch_to_packed
from reward_recipes.packing.row import head_outputs, pack


def packed_and_padded(job: Job, tolerance: float) -> str:
    """In fp32 the two may differ by `tolerance`, and in bf16 about as much as padded bf16 does from fp32."""
    found = {}
    for bf16 in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            plan = plan_of(contenders.recipe_for(job, folder, bf16=bf16))
            trainer = trainer_of(plan)
        model, device = trainer.model.train(), trainer.args.device
        examples = trainer.inputs.splits["train"].examples[:4]
        sequences = [ids for example in examples for ids in example.sequences]
        for packed in (False, True):
            if packed:
                switch_to_packed(model)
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
        summary = (
            f"{name}, distance from padded fp32: packed fp32 {fp32:.1e}, "
            f"packed bf16 {packed_bf16:.1e}, padded bf16 {padded:.1e}"
        )
        print(summary)
        if not (fp32 < tolerance and packed_bf16 < 3 * padded):
            raise SystemExit("The packed path does not agree with padded batches.")
    return summary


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


def kernels(job: Job) -> str:
    windows()
    whole = ours(job)
    with patch.object(attention, "fits_one_kernel", return_value=False):
        segments = ours(job)
    check_agreement("SDPA by segment", segments.losses, whole.losses, LOSS_TOLERANCE)
    return f"an epoch: variable-length kernel {whole.seconds:.2f} s, SDPA by segment {segments.seconds:.2f} s"


def offload(job: Job) -> str:
    """Layer inputs on the host must give the same gradients, and should cost next to no time."""
    on_gpu = ours(job)
    on_host = ours(job, activation_checkpointing_kwargs={"offload": True}, micro_batch_tokens=16384)
    check_agreement("Offloading", on_host.losses, on_gpu.losses, LOSS_TOLERANCE)
    distance = check_norms("offloading", on_host, on_gpu)
    return (
        f"{on_host.seconds / on_gpu.seconds:.2f} times the time, {on_host.peak / GIB:.1f} GiB for "
        f"{on_gpu.peak / GIB:.1f}; gradient norms within {distance:.1e}"
    )
