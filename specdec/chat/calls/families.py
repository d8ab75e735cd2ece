"""How each family of models writes a call."""

from dataclasses import replace

from specdec.chat.calls.literals import Json, Literals
from specdec.chat.calls.syntax import Syntax
from specdec.chat.calls.tags import Tags


def _key_value_tags(prefix: str, space: str) -> Syntax:
    opening = f"<{prefix}arg_key>{{key}}</{prefix}arg_key>{space}<{prefix}arg_value>"
    return Syntax(
        f"<{prefix}tool_call>{{calls}}</{prefix}tool_call>",
        f"{{name}}{space}{{arguments}}",
        Tags(opening, f"</{prefix}arg_value>", space),
        between_blocks=space,
    )


def _invoke_tags(block: str, prefix: str) -> Syntax:
    return Syntax(
        f"<{block}>\n{{calls}}\n</{block}>",
        f'<{prefix}invoke name="{{name}}">\n{{arguments}}</{prefix}invoke>',
        Tags(f'<{prefix}parameter name="{{key}}">', f"</{prefix}parameter>", "\n"),
        between_calls="\n",
    )


def _gemma(start: str, end: str, quote: str) -> Syntax:
    block = start + "{calls}" + end
    return Syntax(block, "call:{name}{{arguments}}", Literals(quote), between_blocks="")


HERMES = Syntax(
    "<tool_call>\n{calls}\n</tool_call>", "{arguments}", Json("arguments"), between_blocks="\n"
)
QWEN = Syntax(
    "<tool_call>\n{calls}\n</tool_call>",
    "<function={name}>\n{arguments}</function>",
    Tags("<parameter={key}>\n", "\n</parameter>", "\n"),
    between_blocks="\n",
)
KIMI_K2 = Syntax(
    "<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>",
    "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}"
    "<|tool_call_end|>",
    Json(),
    between_calls="",
    call_id="functions.{name}:{index}",
)
KIMI_K3 = Syntax(
    "<|open|>tools<|sep|>{calls}<|close|>tools<|sep|>",
    '<|open|>call tool="{name}" index="{index}"<|sep|>{arguments}<|close|>call<|sep|>',
    Tags('<|open|>argument key="{key}" type="{type}"<|sep|>', "<|close|>argument<|sep|>"),
    between_calls="",
)
KIMI_K3_JSON = '<|open|>json type="object"<|sep|>{arguments}<|close|>json<|sep|>'
MISTRAL = Syntax("[TOOL_CALLS]{calls}", "{name}[ARGS]{arguments}", Json(), between_blocks="")
MUSE = _invoke_tags("atem:function_calls", "atem:")
LLAMA = Syntax("{calls}", "{arguments}", Json("parameters"))
HARMONY_CALLS = [
    header + kind + "<|message|>{arguments}"
    for header in (
        "<|channel|>commentary to=functions.{name}",
        "<|channel|>analysis to=functions.{name}",
        "to=functions.{name}<|channel|>commentary",
    )
    for kind in (" <|constrain|>json", " <|constrain|> json", " {type}", "")
]

# By the name of mlx-lm's parser, where it has one. A model may write any syntax of its family.
FAMILIES: dict[str, list[Syntax]] = {
    "json_tools": [HERMES, replace(HERMES, block="<tool_call>{calls}</tool_call>")],
    "qwen3_coder": [
        QWEN,
        replace(QWEN, arguments=Tags("<parameter={key}>", "\n</parameter>", "\n")),
    ],
    "seed": [
        replace(
            QWEN,
            block="<seed:tool_call>\n{calls}\n</seed:tool_call>",
            arguments=Tags("<parameter={key}>", "</parameter>", "\n"),
        )
    ],
    "glm47": [_key_value_tags("", ""), _key_value_tags("", "\n"), HERMES],
    "laguna": [_key_value_tags("", "\n"), _key_value_tags("", "")],
    "longcat": [
        _key_value_tags("longcat_", "\n"),
        replace(HERMES, block="<longcat_tool_call>\n{calls}\n</longcat_tool_call>"),
    ],
    "gemma4": [_gemma("<|tool_call>", "<tool_call|>", '<|"|>')],
    "function_gemma": [_gemma("<start_function_call>", "<end_function_call>", "<escape>")],
    "pythonic": [
        Syntax(
            "<|tool_call_start|>[{calls}]<|tool_call_end|>",
            "{name}({arguments})",
            Literals(),
            between_calls=", ",
        )
    ],
    "mistral": [
        Syntax("[TOOL_CALLS][{calls}]", "{arguments}", Json("arguments"), between_calls=", "),
        MISTRAL,
        replace(MISTRAL, call="{name}[CALL_ID]{id}[ARGS]{arguments}"),
    ],
    "kimi_k2": [KIMI_K2, replace(KIMI_K2, call=KIMI_K2.call.replace("functions.", ""))],
    "kimi_k3": [
        KIMI_K3,
        replace(KIMI_K3, call=KIMI_K3.call.replace("{arguments}", KIMI_K3_JSON), arguments=Json()),
    ],
    "minimax_m2": [_invoke_tags("minimax:tool_call", "")],
    "muse_spark": [MUSE],
    "minicpm5": [
        Syntax(
            "{calls}",
            '<function name="{name}">{arguments}</function>',
            Tags('<param name="{key}">', "</param>", takes_cdata=True),
            between_blocks="\n",
        )
    ],
    "harmony": [Syntax("{calls}", call, Json()) for call in HARMONY_CALLS],
    "llama": [LLAMA, replace(LLAMA, block="<|python_tag|>{calls}")],
}
