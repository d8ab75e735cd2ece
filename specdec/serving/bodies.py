"""The bodies that the server takes. A field that is not named here is refused."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from specdec.serving.errors import Refusal

MAX_SEQUENCES = 128  # of one request: its prompts times its n
MAX_MESSAGES, MAX_TOOLS = 4096, 256
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256
MAX_TOP_LOGPROBS = 20
MAX_SCHEMA_BYTES = 64 << 10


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


def _check_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if taken := variables.keys() & {"images", "messages", "tools"}:
        raise ValueError(f"{min(taken)} is no variable of the template")
    return variables


Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        is_object = isinstance(given, dict)
        return {k: v for k, v in given.items() if v is not None} if is_object else given


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    url: Annotated[str, AfterValidator(_check_data_url)]
    detail: Annotated[str, only("auto")] = "auto"


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] = ""
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    annotations: Annotated[list[Any], only([])] = Field([], exclude=True)

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True)
        if self.reasoning is not None:  # most templates know it by the other name
            message.setdefault("reasoning_content", self.reasoning)
        return message | ({"role": "system"} if self.role == "developer" else {})


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Annotated[bool, only(False)] = Field(False, exclude=True)


class Tool(Fields):
    type: Literal["function"]
    function: Function


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    definition: Annotated[dict[str, Any], AfterValidator(_check_size)] = Field(alias="schema")
    strict: bool = True  # it is always obeyed strictly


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
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Fields):
    """What both routes take. None stands for the server's own setting."""

    model: str | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_SEQUENCES)] = 1
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # a label, which asks for nothing
    frequency_penalty: Annotated[float, only(0)] = 0
    presence_penalty: Annotated[float, only(0)] = 0
    logit_bias: Annotated[dict[str, float], only({})] = Field({})

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        try:
            return cls.model_validate(from_json(data, allow_inf_nan=False))
        except ValidationError as error:
            raise _refusal(error) from None
        except ValueError as error:
            raise Refusal(400, f"The body is not JSON: {error}. Fix it.") from None


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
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
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(_check_variables)] = Field({})
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: Annotated[Any, only("auto", "none")] = "auto"
    parallel_tool_calls: bool = True
    store: Annotated[bool, only(False)] = False

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        tools = self.tools if self.tool_choice == "auto" else []
        return [tool.model_dump(exclude_none=True) for tool in tools]

    @property
    def has_images(self) -> bool:
        lists = (m.content for m in self.messages if isinstance(m.content, list))
        return any(isinstance(part, ImagePart) for parts in lists for part in parts)


def _refusal(error: ValidationError) -> Refusal:
    """Of a union's faults, the deepest is that of the branch which was meant."""
    fault = max(error.errors(include_input=False), key=lambda own: len(own["loc"]))
    fields = (str(part) for part in fault["loc"])
    name = ".".join(part for part in fields if "[" not in part and part != "str")[:100]
    if fault["type"] == "extra_forbidden":
        return Refusal(400, f"{name} is not supported. Leave it out.", name)
    cause = fault["msg"].removeprefix("Value error, ")[:200]
    return Refusal(400, f"Cannot use {name or 'the body'}: {cause}. Fix it.", name or None)
