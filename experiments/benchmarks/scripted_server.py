"""A server whose model plays an agent's part, for `clients.py`. Only its logits are scripted: the
template, the grammars, the parsing and the HTTP are the real ones."""

import argparse
import re
import signal
import tempfile
from pathlib import Path

import mlx.core as mx

import specdec
from experiments.benchmarks.common import smollm2
from specdec.chat.calls.syntax import Call
from specdec.chat.channels import Place
from specdec.chat.dialect import dialect_of
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.serving.server import Address, Server

TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>\n"
    "{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


class Agent:
    """A logits processor for one request at a time. It opens each box that a result names."""

    def __init__(self, target: specdec.Target) -> None:
        self._tokenizer, self._end = target.tokenizer, min(target.end_tokens)
        self._dialect = dialect_of(target.tokenizer)
        self._length, self._unsaid = 0, iter([0])

    def __call__(self, tokens: mx.array, logits: mx.array) -> mx.array:
        if len(tokens) != self._length + 1:
            reply = self._reply(self._tokenizer.decode(tokens.tolist()))
            self._unsaid = iter(self._tokenizer.encode(reply))
        self._length = len(tokens)
        return logits + 100 * (mx.arange(logits.shape[1]) == next(self._unsaid, self._end))

    def _reply(self, prompt: str) -> str:
        channels, start = self._dialect.channels, ""
        if channels and channels.place_after(prompt) is Place.REASONING:
            start = f"One box at a time.\n{channels.reasoning_end}\n\n"
        if prize := re.search(r"It holds (\w+)", prompt):
            return f"{start}I found {prize[1]}."
        number = int(re.findall(r"[Oo]pen box (\d+)", prompt)[-1])
        return start + self._dialect.syntaxes[0].write([Call("open_box", {"number": number})])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--template", type=Path, help="a chat template to use in place of ours")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in find_checkpoint(smollm2("135M")).folder.iterdir():
            (folder / file.name).symlink_to(file)
        template = args.template.read_text() if args.template else TEMPLATE
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        (folder / "chat_template.jinja").write_text(template)
        target = specdec.load_target(folder, weights="q8", threads=1)
        engine = specdec.Engine(target, prefix_cache=specdec.PrefixCache(target))
        address = Address("127.0.0.1", 0, None, False)
        defaults = specdec.Request([], 256, logits_processors=[Agent(target)])
        server = Server(engine, address, defaults, queue=8, grace_seconds=0)
        signal.signal(signal.SIGTERM, lambda *_: server.stop())
        print(f"Serving at {address.url}/v1", flush=True)
        server.run()


if __name__ == "__main__":
    main()
