"""RLOO against REINFORCE written out, with a reward model whose template is not the policy's."""

import shutil
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from grids import exhaustive
from ranks import forked
from runs import (
    ADAM,
    LORA,
    ROOT,
    assert_same_weights,
    launcher,
    logged,
    plan_of,
    read_lines,
    weights,
    with_preamble,
    write_rows,
)
from servers import in_thread
from tiny import plain_rewards, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from reward_recipes import RewardModel
from reward_recipes.backends.sharding import restoring_process_state
from reward_recipes.chat.messages import TURN_MARKERS
from reward_recipes.methods import method_for
from reward_recipes.methods.rloo import RlooTrainer
from reward_recipes.serving.app import Limits, Service, build_app
from reward_recipes.training.arguments import start_backend
from reward_recipes.training.saving import run_folder

OTHER_TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}<|end|>\n{% endfor %}"
RECORD_SAMPLES = """
import json
from reward_recipes.methods.rloo import RlooTrainer
real = RlooTrainer.reward
def reward(self, prompts, completion_ids, **others):
    with open(f"{self.args.output_dir}.rank{self.args.process_index}", "a") as file:
        print(json.dumps([prompts, completion_ids]), file=file)
    return real(self, prompts, completion_ids, **others)
RlooTrainer.reward = reward
"""
ENDS = list(range(1, 56))


@pytest.fixture(scope="module")
def rloo(tmp_path_factory):
    policy = tiny_model(tmp_path_factory.mktemp("policy"))
    # About half of the samples end in time. The `min_p` would make a prompt's samples all the same.
    GenerationConfig(eos_token_id=ENDS, do_sample=True, min_p=1.0).save_pretrained(policy)
    judge = tiny_model(tmp_path_factory.mktemp("judge"), head=True, seed=3, template=OTHER_TEMPLATE)
    keys = {"method": "rloo", "model_name_or_path": policy, "reward_model": judge, "max_completion_length": 6}
    return keys | {"global_batch_size": 3, "learning_rate": 0.05, "beta": 0.2, "num_generations_eval": 1}


@pytest.fixture
def sampled(monkeypatch):
    """The prompts and completions of each training step."""
    steps, real = [], RlooTrainer.reward

    def reward(self, prompts, completion_ids, **others):
        steps.append((prompts, completion_ids))
        return real(self, prompts, completion_ids, **others)

    monkeypatch.setattr(RlooTrainer, "reward", reward)
    return steps


def assert_is_reinforce(run, rloo, sampled, penalty):
    """Take the same steps on the same samples in plain PyTorch, and compare the weights."""
    model, start = (AutoModelForCausalLM.from_pretrained(rloo["model_name_or_path"]) for _ in range(2))
    tokenizer, optimiser = (
        AutoTokenizer.from_pretrained(rloo["model_name_or_path"]),
        torch.optim.SGD(model.parameters(), 0.05),
    )

    def log_p(policy, prompt, completion):
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"] + completion
        each = policy(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        return each[-len(completion) :].sum()

    mean_scores = []
    assert {ids[-1] in ENDS for _, completions in sampled for ids in completions} == {False, True}
    for prompts, completions in sampled:
        rows = list(zip(prompts, completions, strict=True))
        assert prompts == [prompt for prompt in prompts[::4] for _ in range(4)] and len(prompts) == 12
        answers = [
            [*p, {"role": "assistant", "content": tokenizer.decode(c, skip_special_tokens=True)}] for p, c in rows
        ]
        scores, cut = plain_rewards(rloo["reward_model"], answers), [ids[-1] not in ENDS for ids in completions]
        now = [log_p(model, *row) for row in rows]
        rewards = [
            scores[i] - (penalty or 0) * cut[i] - 0.2 * (now[i] - log_p(start, *rows[i])).item() for i in range(12)
        ]
        counted, loss = [i for i in range(12) if penalty or not cut[i]], 0
        for i in counted:
            if others := [rewards[j] for j in counted if j != i and j // 4 == i // 4]:
                loss -= (rewards[i] - fmean(others)) * now[i] / 12
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        mean_scores.append(fmean(scores))
    assert logged(run, "score") == pytest.approx(mean_scores, abs=1e-4)
    assert (model.lm_head.weight - start.lm_head.weight).abs().max() > 1e-3
    torch.testing.assert_close(weights(run), dict(model.state_dict()), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "keys, penalty",
    [
        ({}, 1.0),
        ({"missing_eos_penalty": 2.5, "micro_batch_tokens": 150}, 2.5),
        ({"mask_truncated_completions": True}, None),
    ],
)
@pytest.mark.slow
def test_two_steps_are_reinforce_with_a_leave_one_out_baseline(train, rloo, sampled, keys, penalty):
    run = train(**rloo | keys, max_steps=2, eval_strategy="no")
    assert_is_reinforce(run, rloo, sampled, penalty)


@pytest.mark.parametrize(
    ("fault", "metric"), [({"losses": [TURN_MARKERS]}, "turn_markers"), ({"truncated": True}, "scored_truncated")]
)
def test_a_sample_that_was_not_read_whole_is_ranked_last_whatever_its_score(train, rloo, monkeypatch, fault, metric):
    """Each prompt's best-scored sample is taken for one that fakes a turn, or for one that was cut."""
    seen, score, calculate = [], RewardModel.score_in_detail, RlooTrainer._calculate_rewards

    def flag_the_best(self, *arguments):
        scores = score(self, *arguments)
        seen.append(torch.tensor([each.reward for each in scores]).view(-1, 4))
        best = (seen[0].argmax(dim=1) + torch.arange(0, len(scores), 4)).tolist()
        return [replace(each, **fault) if index in best else each for index, each in enumerate(scores)]

    monkeypatch.setattr(RewardModel, "score_in_detail", flag_the_best)
    monkeypatch.setattr(RlooTrainer, "_calculate_rewards", lambda *each: seen.append(calculate(*each)) or seen[-1])
    run = train(**rloo, max_steps=1, eval_strategy="no")
    lowest, order = seen[1].view(-1, 4).sort(dim=1)
    assert order[:, 0].tolist() == seen[0].argmax(dim=1).tolist()
    assert (lowest[:, 1] - lowest[:, 0]).tolist() == pytest.approx([1] * len(lowest), abs=1e-5)
    assert logged(run, metric) == [0.25]


def test_held_out_answers_are_kept_with_their_rewards(train, rloo):
    run = train(**rloo | ADAM | LORA | {"num_generations_eval": 2}, eval_on_start=True)
    for step, reward in zip((0, 2), logged(run, "eval_reward"), strict=True):
        rows = read_lines(run / "completions" / f"step-{step}.jsonl")
        scores = plain_rewards(
            rloo["reward_model"], [[*row["prompt"], {"role": "assistant", "content": row["response"]}] for row in rows]
        )
        assert len(rows) == 18 and reward == pytest.approx(
            fmean(scores) - fmean(row["cut_off"] for row in rows), abs=1e-4
        )
    assert logged(run, "kl")[0] == 0 != logged(run, "kl")[1]
    assert not (run / "ref").exists()


@pytest.mark.slow
def test_our_server_trains_as_the_local_model_does(cli, recipe, train, rloo):
    service = Service(RewardModel.load(rloo["reward_model"]), Limits(queue=5))
    with in_thread(build_app(service, "127.0.0.1", None)) as url:
        remote = train("remote", **rloo | {"reward_model": url}, max_steps=2)
    assert service.counts["scored"] == 2 * 12 + 9
    assert_same_weights(remote, train(**rloo, max_steps=2), 1e-5)
    assert "Check the server" in cli("train", recipe("late", **rloo | {"reward_model": url}), status=2)


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [{}, exhaustive(LORA)], ids=["full", "lora"])
def test_a_run_stopped_at_every_step_equals_one_that_was_not(tmp_path, cli, recipe, train, rloo, reward_model, tuning):
    keys = rloo | ADAM | tuning | {"num_train_epochs": 2, "micro_batch_tokens": 250}
    for _ in range(3):
        assert "Saved and stopped" in cli("train", recipe(**keys, time_limit="0.0001"))
    assert "reward_model" in cli("train", recipe(**keys | {"reward_model": reward_model}), status=2)
    assert_same_weights(train(**keys), train("straight", **keys), 1e-6)


def test_a_run_in_which_nothing_finishes_is_stopped(cli, recipe, rloo, language_model):
    keys = {"model_name_or_path": language_model, "mask_truncated_completions": True}
    assert "nothing is being learnt" in cli("train", recipe(**rloo | keys), status=2)


def test_a_file_of_prompts_is_accounted_for(tmp_path, cli, recipe, rloo, sampled):
    rows = [{"prompt": f"Question {number}"} for number in (*range(7), 0, 1)] + [{"prompt": "long " * 500}]
    printed = cli(
        "train", recipe(**rloo | {"global_batch_size": 4}, dataset=write_rows(tmp_path / "prompts.jsonl", rows))
    )
    assert "without room for a completion" in printed and "with a repeated prompt" in printed
    assert "each epoch leaves out 2" in printed
    (held_out,) = read_lines(tmp_path / "run" / "completions" / "step-1.jsonl")
    assert held_out["prompt"] not in sampled[0][0]


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"reward_model": None}, "needs `reward_model`"),
        ({"reward_model": "./absent"}, "no model folder"),
        ({"global_batch_size": 10}, "less than a step"),
        ({"num_generations": 1}, "greater than or equal to 2"),
        ({"max_completion_length": 512}, "no room for a prompt"),
        (LORA | {"lora_dropout": 0.1}, "by noise"),
        ({"loss": "scaled"}, "`loss` takes effect only"),
        ({"steps_per_generation": 2}, "global_batch_size"),
        ({"mask_truncated_completions": True, "missing_eos_penalty": 1}, "Keep one"),
    ],
)
def test_mistakes_are_found_before_loading(cli, recipe, rloo, keys, message):
    assert message in cli("train", recipe(**rloo | keys), status=2)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "zero3"])
def test_two_ranks_take_the_steps_of_reinforce(tmp_path, recipe, rloo, config):
    """Each rank has six of a step's twelve samples, so the second prompt's baseline spans both."""
    keys = {"max_steps": 2, "micro_batch_tokens": 150, "accelerate_config": ROOT / f"accelerate_configs/{config}.yaml"}
    forked(*launcher("--multi_gpu", "--num_processes", 2), with_preamble(recipe(**rloo | keys), RECORD_SAMPLES))
    by_rank = zip(*(read_lines(tmp_path / f"run.rank{rank}") for rank in (0, 1)), strict=True)
    sampled = [(first[0] + second[0], first[1] + second[1]) for first, second in by_rank]
    assert_is_reinforce(tmp_path / "run", rloo, sampled, penalty=1.0)
    rows = read_lines(tmp_path / "run" / "completions" / "step-2.jsonl")
    answers = [[*row["prompt"], {"role": "assistant", "content": row["response"]}] for row in rows]
    assert [row["score"] for row in rows] == pytest.approx(plain_rewards(rloo["reward_model"], answers), abs=1e-4)
    assert len({str(row["prompt"]) for row in rows}) == 9


@pytest.mark.slow
def test_two_ranks_resume_in_the_middle_of_the_second_epoch(tmp_path, recipe, rloo):
    keys = rloo | ADAM | LORA | {"global_batch_size": 2, "num_train_epochs": 2, "save_steps": 5, "eval_strategy": "no"}
    ranks = launcher("--multi_gpu", "--num_processes", 2)
    forked(*ranks, recipe("straight", **keys))
    shutil.copytree(tmp_path / "straight" / "checkpoint-5", tmp_path / "run" / "checkpoint-5")
    run_folder.write_run(tmp_path / "run", run_folder.read_run(tmp_path / "straight") | {"finished": False})
    assert "Resuming from" in forked(*ranks, recipe(**keys))
    assert_same_weights(tmp_path / "run", tmp_path / "straight", 1e-6)


def test_vllm_keys_reach_trl_and_a_missing_vllm_is_refused(cli, recipe, rloo, monkeypatch):
    path = recipe(**rloo, use_vllm=True, vllm_mode="colocate", vllm_gpu_memory_utilization=0.25)
    monkeypatch.setattr("reward_recipes.methods.rloo.find_spec", lambda name: None)
    assert "`use_vllm` needs vLLM" in cli("train", path, status=2)

    monkeypatch.setattr("reward_recipes.methods.rloo.find_spec", lambda name: name)
    plan = plan_of(path)
    with restoring_process_state():
        args, _ = start_backend(method_for(plan.recipe), plan)
    assert (args.use_vllm, args.vllm_mode, args.vllm_gpu_memory_utilization) == (True, "colocate", 0.25)
