"""The settings for one reply, as `generate`, `chat`, the demo page, the endpoint's handler and the server give them."""

from dataclasses import dataclass, field

MIN_TEMPERATURE = 1e-5  # logits divided by less would overflow
SEED_RANGE = 2**64  # PyTorch takes no larger seed

# A gate scales what one donor does in a fusion. This is one value for all gates, or values by the names of the seams,
# which join the donors to the host.
Gates = float | dict[str, float]


@dataclass(frozen=True)
class Sampling:
    """How long a reply may be, and how its tokens are chosen. A setting that is None is left to the model.

    `do_sample` and `temperature` are the exception. If both are None, the server follows the model's generation config,
    and `TextGenerator` is greedy. A temperature of 0 is always greedy.
    """

    max_new_tokens: int = 128
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: list[str] = field(default_factory=list)  # the reply ends before the first of these strings
    gates: Gates | None = None

    # These come from OpenAI's API, and only the server's jobs apply them.
    stop_token_ids: frozenset[int] = frozenset()  # the reply ends with any of these, as with the model's EOS
    logit_bias: dict[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_logprobs: int | None = None  # how many alternatives to list for each token. None asks for no log-probabilities
    prompt_logprobs: bool = False  # whether the prompt's tokens get log-probabilities too

    @property
    def has_penalties(self) -> bool:
        """Whether either of OpenAI's penalties for repeated tokens is set."""
        return bool(self.presence_penalty or self.frequency_penalty)

    def config_overrides(self) -> dict[str, float]:
        """The settings that were given and that `GenerationConfig` has under the same names."""
        settings = {
            "do_sample": self.do_sample,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "repetition_penalty": self.repetition_penalty,
        }
        return {name: value for name, value in settings.items() if value is not None}
