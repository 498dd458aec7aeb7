"""Samples from a Transformers model in this process."""

import gc
from collections.abc import Sequence

import torch
from transformers import GenerationConfig
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from reward_recipes.chat.messages import Conversation
from reward_recipes.clients.generator import Generator, Reply
from reward_recipes.errors import UserError
from reward_recipes.models.loading import load_policy
from reward_recipes.models.source import find_model
from reward_recipes.scoring.config import ScorerConfig
from reward_recipes.tokens.encoding import encode, position_limit
from reward_recipes.tokens.prefixes import Ids


class LocalModel:
    def __init__(self, generator: Generator, config: ScorerConfig | None = None) -> None:
        gc.collect()  # the model before this one, whose layers refer to each other
        try:
            config = config or ScorerConfig.from_options(find_model(generator.model))
            source = config.source
            self.model = load_policy(source, config.dtype, config.quantization, **config.placement).eval()
        except UserError as error:
            fix = "A generator takes no options for loading: if it needs one, put it behind a server, and give its url."
            raise UserError(f"{error} {fix}") from None
        self.tokenizer = config.tokenizer
        self.sampling = generator.sampling
        self.positions = position_limit(source.config, self.tokenizer) or torch.inf
        configured = self.model.generation_config.eos_token_id
        ends = [self.tokenizer.eos_token_id, get_chat_template_end_of_turn_token_id(self.tokenizer)]
        ends += configured if isinstance(configured, list) else [configured]
        self.ends = [end for end in ends if end is not None]
        # Its own settings would fill in whatever ours leave open, and narrow the distribution unseen.
        (self.model.get_base_model() if source.adapter else self.model).generation_config = GenerationConfig()

    def encode(self, messages: Conversation) -> Ids | None:
        """Return the prompt's token ids, or None if it leaves no room for `max_tokens`."""
        (ids,) = encode(self.tokenizer, [messages], generation_prompt=True)
        return ids if len(ids) + self.sampling["max_tokens"] <= self.positions else None

    @torch.no_grad()
    def replies(self, prompts: Sequence[Ids], seed: int) -> list[Reply]:
        width = max(map(len, prompts))
        temperature = self.sampling["temperature"]
        sampling = {"temperature": temperature, "top_p": self.sampling["top_p"], "top_k": 0}
        config = GenerationConfig(
            max_new_tokens=self.sampling["max_tokens"],
            do_sample=temperature > 0,
            eos_token_id=self.ends,
            pad_token_id=self.ends[0],
            use_cache=True,
            **(sampling if temperature else {}),
        )
        rows = torch.tensor([[self.ends[0]] * (width - len(ids)) + ids.tolist() for ids in prompts])
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts])
        torch.manual_seed(seed)
        device = self.model.device
        written = self.model.generate(rows.to(device), attention_mask=mask.to(device), generation_config=config)
        replies = []
        for ids, tokens in zip(prompts, written[:, width:].tolist(), strict=True):
            end = next((place for place, token in enumerate(tokens) if token in self.ends), None)
            text = self.tokenizer.decode(tokens[:end], skip_special_tokens=True)
            replies.append(Reply(text, end is not None, len(ids), len(tokens) if end is None else end + 1))
        return replies
