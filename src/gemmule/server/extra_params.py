"""What llama-server and vLLM take beside OpenAI's fields. Clients that were written for them send it anywhere."""

from typing import Any, ClassVar, Literal

from pydantic import field_validator

from gemmule.chat.relaxing import not_strict
from gemmule.server.protocol import Items, Unsupported, Whole
from gemmule.server.sampling_params import MISSING_SAMPLERS, UNLIMITED, SamplingParams

SamplerName = Literal[
    "penalties", "top_k", "top_p", "min_p", "temperature", "dry", "xtc", "typ_p", "typical_p", "top_n_sigma", "tfs_z"
]
# What turns a sampler off. The others of those names do nothing until a field that is refused turns them on.
_OFF: dict[str, dict[str, float]] = {
    "penalties": {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "temperature": {"temperature": 1},
}


class ExtraParams(SamplingParams):
    json_schema: dict[str, Any] | None = None
    n_predict: Whole | None = None  # below 0 it is unlimited
    samplers: Items[SamplerName] | None = None

    unsupported: ClassVar[Unsupported] = MISSING_SAMPLERS | {
        # llama-server's
        **dict.fromkeys(("lora", "grammar_lazy", "n_probs", "post_sampling_probs", "generation_prompt"), ()),
        **dict.fromkeys(("reasoning_budget_message", "chat_template"), ()),
        **dict.fromkeys(("n_indent", "t_max_predict_ms"), (-1,)),
        "n_cmpl": (1,),
        "reasoning_format": ("auto", "deepseek"),
        # vLLM's
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
        **dict.fromkeys(("min_tokens", "stop_token_ids", "allowed_token_ids", "bad_words", "use_beam_search"), ()),
        **dict.fromkeys(("include_stop_str_in_output", "truncate_prompt_tokens", "documents"), ()),
    }

    @field_validator("logit_bias", mode="before", check_fields=False)
    @classmethod
    def _from_pairs(cls, given: Any) -> Any:
        """llama-server has [[id, bias]] too, where false bans the token."""
        if not (isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given)):
            return given
        return {str(token): -1e30 if bias is False else bias for token, bias in given}

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling()
        if self.json_schema is not None:
            sampling["json_schema"] = not_strict(self.json_schema)
        if self.n_predict is not None:
            sampling["max_tokens"] = UNLIMITED if self.n_predict < 0 else self.n_predict
        for name, off in _OFF.items():
            if self.samplers is not None and name not in self.samplers:
                sampling |= off
        return sampling
