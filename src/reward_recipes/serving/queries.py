"""OpenRLHF's queries back to conversations, so that they get the reward that /score gives.

A query is the policy's prompt and response, decoded together. The prompt is in the policy's chat template, and its
start may have been cut. `prompts` holds it whole, which also shows where the response begins.
"""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from reward_recipes.chat.spellings import Message
from reward_recipes.errors import UserError
from reward_recipes.serving.template_parts import (
    TemplateParts,
    any_padding,
    parts_of,
    well_known_templates,
    without_stop,
)

_SHORTEST_OVERLAP = 8  # characters of a cut prompt, which must be left for it to be recognised
_TEMPLATED = re.compile(r"<[|｜]|[|｜]>|<\w+_of_\w+>|\[/?INST\]|^\W*(assistant|response)\W*\Z", re.I | re.M)


@dataclass(frozen=True)
class Query:
    prompt: list[Message]
    response: Message
    is_finished: bool  # whether the policy ended its turn
    markers: list[str]  # the tokens that divide turns in the policy's template
    is_foreign: bool  # whether that template is not the reward model's


class QueryReader:
    def __init__(self, tokenizer: Any, policy_tokenizer: Any = None) -> None:
        """Without the policy's tokenizer, a query may be in the reward model's template or in a well-known one."""
        self.reward_templates = parts_of(tokenizer)
        self.templates = (
            parts_of(policy_tokenizer) if policy_tokenizer else [*self.reward_templates, *well_known_templates()]
        )
        if not self.templates:
            raise UserError("--policy-template writes nothing between turns, so its text cannot be read back.")
        tokenizers = [each for each in (tokenizer, policy_tokenizer) if each]
        self.stops = [each.eos_token for each in tokenizers if each.eos_token]
        self.padding = any_padding(tokenizers)

    def read(self, query: str, prompt: str | None) -> Query:
        leading_padding = re.compile(rf"\A{self.padding}+")
        query = leading_padding.sub("", query)
        prompt = prompt and leading_padding.sub("", prompt)
        generated = _after_prompt(query, prompt) if prompt else None
        if prompt and generated is not None:
            if reading := self._best([(template, prompt, generated) for template in self.templates]):
                return reading
            if not _TEMPLATED.search(prompt):  # a base model was given the user's words alone
                text, is_finished = without_stop(generated, self.stops, self.padding)
                response = {"role": "assistant", "content": text}
                return Query([{"role": "user", "content": prompt}], response, is_finished, [], is_foreign=True)
        if reading := self._best(self._splits_at_a_header(query, prompt or "")):
            return reading
        raise UserError(
            f"its messages cannot be recovered. It begins {query[:60]!r}. Send its whole prompt in `prompts`, and "
            "name the policy to the server: `reward-recipes serve MODEL --policy-template POLICY`."
        )

    def _splits_at_a_header(self, query: str, prompt: str) -> list[tuple[TemplateParts, str, str]]:
        """Split a query at the header that ends its prompt. If nothing shows which that is, take the last."""
        counts = [len(template.header_ends(prompt)) for template in self.templates]
        # Other clients send the user's words alone, which stand between two of the template's tokens.
        question = prompt.strip() and re.search(rf"[>\]](\w+\n)?\s*{re.escape(prompt.strip())}\s*[<\[]", query)
        splits = []
        for template, count in zip(self.templates, counts, strict=True):
            ends = template.header_ends(query)
            if any(counts):
                ends = ends[:count] if len(ends) >= count else []
            elif question and question.end() <= max(ends, default=0):
                ends = [min(end for end in ends if end >= question.end())]
            if ends:
                splits.append((template, query[: ends[-1]], query[ends[-1] :]))
        return splits

    def _best(self, splits: list[tuple[TemplateParts, str, str]]) -> Query | None:
        """Read by the template that accounts for the most text. A default system message is then not the user's."""
        readings = []
        for template, prompt_text, generated in splits:
            prompt = template.read_prompt(prompt_text)
            is_foreign = template not in self.reward_templates
            if prompt is None:
                continue
            text = "".join(message["content"] for message in prompt)
            # Such tokens are left by a kind of turn that the template lacks. The model's own template writes them back.
            if is_foreign and any(marker in text for marker in template.markers):
                continue
            response, is_finished = template.read_response(generated, self.padding)
            query = Query(prompt, response, is_finished, template.markers, is_foreign)
            readings.append((len(text) + len(response["content"]), query))
        return min(readings, key=lambda reading: reading[0])[1] if readings else None


def _after_prompt(query: str, prompt: str) -> str | None:
    """Return what follows the prompt, or the end of it, with which the query begins."""
    query = query.lstrip("\N{REPLACEMENT CHARACTER}")  # the cut may have split a character
    for spelling in (prompt, unicodedata.normalize("NFC", prompt)):  # some tokenizers normalise
        tail = spelling[-_SHORTEST_OVERLAP:]
        end = len(spelling)
        while (start := query.rfind(tail, 0, end)) >= 0:
            end = start + len(tail)
            if spelling.endswith(query[:end]):
                return query[end:]
            end -= 1
    return None
