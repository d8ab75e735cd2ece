"""Time to the first token of a second turn, with and without prefix reuse."""

from functools import partial
from itertools import cycle

import specdec
from experiments.benchmarks.common import interleaved, load, make_parser
from specdec import read_prompts


def main() -> None:
    parser = make_parser(__doc__, "1.7B", "q4")
    parser.add_argument("--history", type=int, default=1500, help="tokens, the answer included")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    target, answer = load(args), 32
    text, questions = "", cycle(conversation.turns[0] for conversation in read_prompts())
    while len(target.encode(text + "?")) < args.history - answer:
        text += next(questions) + "\n"
    chat = [{"role": "user", "content": text + "Which of these is the hardest?"}]
    first = specdec.generate(target, chat, max_tokens=answer)
    follow_up = [
        *chat,
        {"role": "assistant", "content": first.text},
        {
            "role": "user",
            "content": "Thank you. And which of them would you answer first, and why?",
        },
    ]
    results: dict[bool, specdec.Generation] = {}

    def first_token(reuses: bool) -> float:
        prefixes = specdec.PrefixCache(target) if reuses else None
        if reuses:
            specdec.generate(target, chat, max_tokens=answer, prefix_cache=prefixes)
        results[reuses] = specdec.generate(target, follow_up, max_tokens=32, prefix_cache=prefixes)
        return results[reuses].first_token_seconds

    ms = interleaved(
        {reuses: partial(first_token, reuses) for reuses in (False, True)}, args.repeats
    )
    cold, warm = results[False], results[True]
    print(
        f"{warm.cached_tokens:,} of the second prompt's {len(warm.prompt_tokens):,} tokens reused"
    )
    print(f"First token: {ms[False]:,.0f} ms cold, {ms[True]:,.0f} ms: {ms[False] / ms[True]:.1f}x")
    print(f"The same tokens: {cold.tokens == warm.tokens}")


if __name__ == "__main__":
    main()
