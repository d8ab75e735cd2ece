"""Positions a second in training an MTP head of 10M parameters, one step deep."""

import tempfile

import specdec
from drafters import MtpDrafter
from experiments.benchmarks.common import load, make_parser
from specdec import read_prompts


def main() -> None:
    parser = make_parser(__doc__, "360M", "q8")
    parser.add_argument("--epochs", type=float, default=4)
    args = parser.parse_args()
    target, prompts = load(args), [conversation.turns[0] for conversation in read_prompts()]
    with tempfile.TemporaryDirectory() as folder:  # the heads are thrown away
        for byte_products in (True, False):
            report = specdec.train(
                MtpDrafter(recipe={"intermediate_size": 2048, "depth": 1}),
                target,
                prompts,
                f"{folder}/{byte_products}",
                max_tokens=192,
                answers=f"{folder}/answers",
                epochs=args.epochs,
                evaluations=1,
                held_out=1,
                byte_products=byte_products,
            )
            print(
                f"byte_products={byte_products}: {report.parameters:,} parameters, "
                f"{report.steps} steps, {report.anchors / report.seconds:,.0f} positions a second"
            )


if __name__ == "__main__":
    main()
