PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
export PATH := $(abspath $(BIN)):$(PATH)

# DeepSpeed and bitsandbytes are built for Linux.
EXTRAS ?= $(if $(filter Linux,$(shell uname)),dev$(,)deepspeed$(,)quantization,dev)
, := ,

SIZE ?= demo
SEED ?= 42
STAGES = $(BIN)/reward-recipes stages recipes/$(SIZE)_regression.yaml recipes/$(SIZE)_bt_from_regression.yaml \
	--out "$(or $(OUT),outputs/$(SIZE)_stages_seed$(SEED))" --seed $(SEED) \
	$(if $(MODEL),--model "$(MODEL)") $(if $(DATA),--data "$(DATA)") $(if $(EVAL),--eval-data "$(EVAL)") $(ARGS)

RESOLVE = echo 'trl[vllm]' | $(BIN)/uv pip compile -q --system-certs --python-platform x86_64-manylinux_2_34 -
OLDEST_TESTS = tests/methods/test_bradley_terry.py tests/scoring/test_text_to_reward.py tests/serving/test_serve.py \
	tests/packing/test_prefix_cache.py tests/rl/test_reward_function.py

.PHONY: help install demo sample prep stages head-to-head test test-all test-quick test-oldest resolve keys lint bench gpu-check

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@

install: $(READY) ## build .venv; every other target does so on first use

demo: sample ## train, score and evaluate a small model on the synthetic, model-labelled sample
	$(BIN)/accelerate launch recipes/demo.yaml
	$(BIN)/reward-recipes score outputs/demo recipes/demo_answers.jsonl --out outputs/demo_scores.jsonl --overwrite
	@cat outputs/demo_scores.jsonl
	$(BIN)/reward-recipes eval outputs/demo --data data/sample/pairs --out outputs/demo_eval --reuse --overwrite

sample: $(READY) ## prepare that sample into data/sample
	$(BIN)/python data_prep/helpsteer2.py sample --out data/sample

prep: $(READY) ## prepare HelpSteer2 into data/helpsteer2 [SOURCE=a file, or a copy of the repository]
	$(BIN)/python data_prep/helpsteer2.py $(if $(SOURCE),"$(SOURCE)") $(ARGS)

stages: $(if $(filter demo,$(SIZE)),sample,$(READY)) ## regression, Bradley-Terry, ExPO [SIZE=demo|oasst1|llama8b|llama70b]
	$(STAGES)

head-to-head: $(if $(filter demo,$(SIZE)),sample,$(READY)) ## the nine published variants [SIZE= MODEL= DATA= SEED= EVAL=]
	$(STAGES) --head-to-head

$(VENV)/transformers4: tests/transformers4.txt | $(READY)
	$(BIN)/python -m pip install --no-deps --upgrade --target $@ -r $<
	touch $@

# The tests load our reward client with verl's own code, which needs none of verl's dependencies for that.
$(VENV)/verl: | $(READY)
	$(BIN)/python -m pip install --no-deps --target $@ verl==0.9.1

test: $(READY) $(VENV)/transformers4 $(VENV)/verl ## run the tests
	$(BIN)/pytest -n 2 $(ARGS)

test-all: $(READY) $(VENV)/transformers4 $(VENV)/verl ## and the full grids and compiled runs too
	$(BIN)/pytest -n 2 -m "" $(ARGS)

test-quick: $(READY) ## run those that are not marked slow
	$(BIN)/pytest -n 2 -m "not slow and not exhaustive" $(ARGS)

# The floors come from pyproject.toml, so that the two cannot disagree.
FLOORS = $(shell sed -nE 's/^ *"(transformers|fastapi|starlette|prometheus-client)>=([0-9.]+).*/\1==\2/p' pyproject.toml)

$(VENV)/oldest: pyproject.toml | $(READY)
	rm -rf $@
	$(BIN)/python -m pip install --no-deps --target $@ $(FLOORS)

test-oldest: $(READY) $(VENV)/oldest ## train, score and serve on the oldest Transformers and FastAPI that we allow
	PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/pytest -n 2 $(OLDEST_TESTS) $(ARGS)

resolve: $(READY) ## check that installing us beside trl[vllm] gives the vLLM that TRL alone gets
	$(RESOLVE) | grep '^vllm==' > $(VENV)/vllm.txt
	$(RESOLVE) pyproject.toml | grep -Fxf $(VENV)/vllm.txt

keys: $(READY) ## write docs/keys.md from the recipes' fields
	$(BIN)/python tests/recipe/keys_page.py > docs/keys.md

lint: $(READY) ## ruff on all code, mypy on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# OpenRLHF packs with two pure-Python modules of flash-attn, whose __init__ alone needs CUDA.
$(VENV)/openrlhf: | $(READY)
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE $(BIN)/python -m pip install \
		--no-deps --no-build-isolation --target $@ openrlhf==0.11.2 pylatexenc==2.11 flash-attn==2.8.3.post2
	: > $@/flash_attn/__init__.py

bench: $(READY) $(VENV)/openrlhf ## speed beside stock TRL, OpenRLHF and plain Transformers [ARGS=--short]
	$(BIN)/python -m benchmarks.speed $(ARGS)

gpu-check: $(READY) ## agreement, speed and memory on a GPU, saved as one table [ARGS=--short]
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} $(BIN)/python -m benchmarks.gpu $(ARGS)
