"""Small chat templates that write calls as each family's own does, on a tokenizer of bytes."""

import json
import random
import re
import tempfile
from functools import cache
from pathlib import Path

from mlx_lm.tokenizer_utils import load
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from specdec.chat.writing import write_chat

END = "<|stop|>"
VALUE = "{{ v if v is string else v | tojson }}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, w in v | items %}{{ k }}:{{ value(w) }}{{ "," if not loop.last }}{% endfor %}}'
    '{% elif v is iterable %}[{% for w in v %}{{ value(w) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'


def each(text, between=""):
    separator = f"{{{{ {between!r} if not loop.last }}}}"
    return "{% for k, v in f.arguments | items %}" + text + separator + "{% endfor %}"


def calls(text, between="", before="", after=""):
    separator = f"{{{{ {between!r} if not loop.last }}}}"
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + text + separator + "{% endfor %}"
    return before + loop + after


CALLS = {
    "hermes": calls(f"<tool_call>\n{AS_JSON}\n</tool_call>", "\n"),
    "qwen": calls(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each("<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\n",
    ),
    "glm": calls(
        "<tool_call>{{ f.name }}"
        + each("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
        + "</tool_call>"
    ),
    "minimax": calls(
        '<invoke name="{{ f.name }}">\n'
        + each('<parameter name="{{ k }}">' + VALUE + "</parameter>\n")
        + "</invoke>",
        "\n",
        "<minimax:tool_call>\n",
        "{{ '\n' }}</minimax:tool_call>",
    ),
    "gemma": GEMMA_VALUE
    + calls("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
    "python": calls(
        "{{ f.name }}(" + each("{{ k }}={{ '%r' | format(v) }}", ", ") + ")",
        ", ",
        "<|tool_call_start|>[",
        "]<|tool_call_end|>",
    ),
    "mistral": calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral list": calls(AS_JSON, ", ", "[TOOL_CALLS][", "]"),
    "kimi": calls(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ f.arguments | tojson }}<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "llama": "{# <|start_header_id|> #}" + calls(AS_JSON.replace('"arguments"', '"parameters"')),
    "harmony": calls(
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
        "{{ f.arguments | tojson }}",
        "<|end|><|start|>assistant",
    ),
}
SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[[A-Z_]+\]|</?(?:think|tool_call|arg_key|arg_value)>')


def chat_template(family):
    return (
        ("" if family == "harmony" else "{# <think></think> #}")
        + "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: "
        + ("{{ m.content }}{% if m.tool_calls %}" + CALLS[family] + "{% endif %}" + END)
        + "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )


class Speaker:
    """All that chats and grammars need of a target."""

    name = "speaker"

    def __init__(self, template, has_markers=True):
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        markers = sorted({END, *SPECIAL.findall(template * has_markers)})
        backend.add_special_tokens([marker for marker in markers if not marker.endswith("think>")])
        backend.add_tokens([marker for marker in markers if marker.endswith("think>")])
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            backend.save(str(folder / "tokenizer.json"))
            text = json.dumps(config | {"chat_template": template})
            (folder / "tokenizer_config.json").write_text(text)
            self.tokenizer = load(folder)
        self.vocab_size = backend.get_vocab_size()
        self.end_tokens = frozenset([backend.token_to_id(END)])


@cache
def speaker(family, has_markers=True):
    return Speaker(chat_template(family), has_markers)


SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"anyOf": [{"type": "integer", "minimum": -9, "maximum": 9}, {"type": "null"}]},
        "exact": {"type": ["boolean", "null"]},
        "names": {"type": "array", "items": {"type": "string", "maxLength": 60}, "maxItems": 2},
        "place": {"$ref": "#/$defs/place"},
        "text": {"type": "string", "maxLength": 60},
        "unit": {"enum": ["1", "cm"]},
    },
    "required": ["text"],
    "additionalProperties": False,
    "$defs": {
        "place": {
            "type": "object",
            "properties": {"depth": {"enum": [1, 2.5]}},
            "additionalProperties": False,
        }
    },
}
NAMES = ("save", "look_up")
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]
WORDS = [
    "a",
    "12",
    "true",
    "null",
    " ",
    "\n",
    "é😀",
    '"',
    "'",
    "\\",
    "\\n",
    "{}",
    "[1]",
    "<b>",
    "`",
]
TAGS = ["</parameter>", "<parameter=count>", "</function>", "<tool_call>", "</tool_call>", ")]"]
TAGS += ["</think>", "</arg_value>", "<arg_key>", "</invoke>", '<|"|>', "[TOOL_CALLS]", END]


def random_calls(seed, words, count):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices(words, k=rng.randint(0, 3)))

    def arguments():
        values = {
            "count": rng.choice([None, 0, -3]),
            "exact": rng.choice([None, True, False]),
            "names": [text() for _ in range(rng.randint(0, 2))],
            "place": {"depth": rng.choice([1, 2.5])},
            "text": text(),
            "unit": rng.choice(["1", "cm"]),
        }
        return {key: value for key, value in values.items() if key == "text" or rng.random() < 0.5}

    return [(rng.choice(NAMES), arguments()) for _ in range(count)]


def calling(named):
    """The assistant's message with these calls, as a client sends it, and their results."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in named]
    made = [{"id": f"call_{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in made]
    return [{"role": "assistant", "content": "", "tool_calls": made}, *results]


def written(family, calls):
    """The calls as the family's template writes them."""
    chat = [{"role": "user", "content": "Go"}, *calling(calls)]
    text = write_chat(speaker(family).tokenizer, chat, {"tools": TOOLS})
    return text.partition("assistant: ")[2].partition(END)[0]
