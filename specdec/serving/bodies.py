"""The bodies that the server takes.

A setting that is not named here is refused, since it might be meant to change the answer. Client
libraries leave notes of their own in messages and tools, and those are passed over.
"""

import json
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from specdec.chat.forms import FIELD_PATTERNS
from specdec.serving.errors import Refusal

MAX_SEQUENCES = 128  # a request has its prompts times its n
MAX_MESSAGES = 4096  # each may have as many parts or calls
MAX_TOOLS, MAX_VARIABLES = 256, 64
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_TOP_LOGPROBS = 20
MAX_SCHEMA_BYTES = 64 << 10
MAX_SEPARATORS = 2_000_000  # commas and opening brackets, which bound the objects in a body

# These are for a provider's billing, logs and queues, and change no token.
LABELS = {
    "metadata",
    "prediction",
    "priority",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "service_tier",
    "store",
}


def only(*values: object) -> AfterValidator:
    """For an option that is supported only where it changes nothing."""

    def check(value: object) -> object:
        if value not in values:
            raise ValueError(f"only {' or '.join(map(json.dumps, values))} is supported")
        return value

    return AfterValidator(check)


def _check_data_url(url: str) -> str:
    if not url.startswith("data:"):
        raise ValueError("no file or address is ever read, so it must be a data: URL")
    return url


def _check_size(schema: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(schema)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it must be under {MAX_SCHEMA_BYTES >> 10} kB")
    return schema


def lenient(schema: dict[str, Any]) -> dict[str, Any]:
    """Has llguidance pass over the keywords that it cannot enforce."""
    given = schema.get("x-guidance")
    options = given if isinstance(given, dict) else {}
    return schema | {"x-guidance": {"lenient": True} | options}


def _check_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if taken := variables.keys() & {"images", "messages", "tools"}:
        raise ValueError(f"{min(taken)} is no variable of the template")
    if len(variables) > MAX_VARIABLES or any(len(name) > 64 for name in variables):
        raise ValueError(f"it may have {MAX_VARIABLES} names, of up to 64 characters each")
    return variables


Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # an error for each item would fill the memory
Few = Annotated[list[Item], Field(fail_fast=True, max_length=MAX_MESSAGES)]
Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    ignored: ClassVar[set[str]] = set()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = ((k, v) for k, v in given.items() if v is not None and k not in cls.ignored)
        if cls.model_config["extra"] == "forbid":  # one unknown key is enough for the error
            return dict(islice(kept, len(cls.model_fields) + 1))
        return dict(kept)


class OpenFields(Fields):
    """Other keys are dropped, so they never reach the template."""

    model_config = ConfigDict(extra="ignore")


class TextPart(OpenFields):
    type: Literal["text"]
    text: str


class ImageUrl(OpenFields):
    url: Annotated[str, AfterValidator(_check_data_url)]


class ImagePart(OpenFields):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(OpenFields):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(OpenFields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(OpenFields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Few[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Few[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str = Field("", exclude=True)
    # To pass over these would hide a part of the chat from the model.
    audio: Annotated[Any, only(None)] = None
    function_call: Annotated[Any, only(None)] = None
    images: Annotated[Any, only([])] = Field(None, exclude=True)

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if not self.tool_calls:  # some templates only ask whether the key is there
            message.pop("tool_calls", None)
        return message | {"content": message["content"] or self.refusal}


class Function(OpenFields):
    name: Annotated[str, Field(pattern=f"^{FIELD_PATTERNS['name']}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)


class Tool(OpenFields):
    type: Literal["function"]
    function: Function


class FunctionName(OpenFields):
    name: str


class NamedChoice(OpenFields):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    definition: Annotated[dict[str, Any], AfterValidator(_check_size)] = Field(alias="schema")
    strict: bool = True  # if not, keywords that cannot be enforced are passed over


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema and "type": "json_schema" go together')
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if (given := self.json_schema) is not None:
            return given.definition if given.strict else lenient(given.definition)
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(OpenFields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Fields):
    """What both routes take. None stands for the server's own setting."""

    ignored = LABELS

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_SEQUENCES)] = 1
    seed: int | None = None
    stop: Stop | Annotated[Many[Stop], Field(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: Annotated[Any, only({})] = None
    # Requests share a prefix only if they agree in all of these.
    cache_salt: str = ""
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    user: str = ""

    @property
    def identity(self) -> list[str]:
        return [self.cache_salt, self.prompt_cache_key, self.safety_identifier, self.user]

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        if sum(map(data.count, b",[{")) > MAX_SEPARATORS:
            raise Refusal(413, f"The body has over {MAX_SEPARATORS:,} values. Send fewer at once.")
        try:
            return cls.model_validate(from_json(data, allow_inf_nan=False))
        except ValidationError as error:
            raise _refusal(error) from None
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON: {error}. Fix it.") from None


class CompletionBody(Body):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    echo: bool = False
    logprobs: TopCount | None = None
    best_of: Annotated[int, only(1)] = 1
    suffix: Annotated[str, only("")] = ""

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and not isinstance(given[0], int)
        return list(given) if is_batch else [given]


class ChatBody(Body):
    messages: Annotated[Few[Message], Field(min_length=1)]
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(_check_variables)] = Field({})
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[Many[Tool], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    modalities: Annotated[Any, only(["text"])] = None
    verbosity: Annotated[str, only("medium")] = "medium"

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def image_urls(self) -> list[str]:
        lists = (m.content for m in self.messages if isinstance(m.content, list))
        parts = (part for parts in lists for part in parts)
        return [part.image_url.url for part in parts if isinstance(part, ImagePart)]


def _refusal(error: ValidationError) -> Refusal:
    """Of a union's faults, the deepest is that of the branch which was meant."""
    fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
    fields = (str(part) for part in fault["loc"])
    branches = ("str", "constrained-str", "NamedChoice")
    name = ".".join(part for part in fields if "[" not in part and part not in branches)[:100]
    if fault["type"] == "extra_forbidden":
        return Refusal(400, f"{name} is not supported. Leave it out.", name)
    cause = fault["msg"].removeprefix("Value error, ")[:200]
    return Refusal(400, f"Cannot use {name or 'the body'}: {cause}. Fix it.", name or None)
