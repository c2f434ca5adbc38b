"""Decoding with and without speculation, in turn, on a real instruction-tuned model. The tokens must be the same.

python benchmarks/speculation.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import statistics

from common import parser_for

import gemmule

CODE = """\
def summarise(orders, tax_rate):
    total = 0
    largest = None
    for order in orders:
        price = order["quantity"] * order["unit_price"]
        if order.get("discount"):
            price = price * (1 - order["discount"])
        if largest is None or price > largest:
            largest = price
        total = total + price
    average = total / len(orders) if orders else 0
    return {"net": total, "gross": total * (1 + tax_rate), "average": average, "largest": largest}
"""
LETTER = (
    "Thank you for you're letter of last week. We have recieved the samples and tested them in our workshop. The blue "
    "paint dried quickly and covered well, but the green one was to thin and needed three coats. Could you send us a "
    "price for two hundred litres of the blue, delivered before the end of March? We would also like to know wether "
    "the tins can be returned when they are empty, since we have little room to store them."
)
TASKS = {
    "rename a variable": f"Rename the variable total to net in this code, and show the whole code.\n\n"
    f"```python\n{CODE}```",
    "fix the typos": f"Correct the spelling mistakes in this text:\n\n{LETTER}",
    "story": "Write a story about a lighthouse keeper.",
    "explanation": "Explain how vaccines work.",
}


def main() -> None:
    parser = parser_for(__doc__, rounds=7)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--draft")
    parser.add_argument("--show", action="store_true", help="print the answers too")
    arguments = parser.parse_args()
    model = gemmule.load(arguments.model, quantize=arguments.quantize, draft=arguments.draft, threads=arguments.threads)

    print("| Task | Tokens | Guessed, confirmed | Plain, tokens/s | Speculating | Median ratio |\n" + "|---" * 6 + "|")
    for name, prompt in TASKS.items():
        rates, before = [], model.status()
        for _ in range(arguments.rounds):
            plain, guessing = (model.chat(prompt, temperature=0, max_tokens=160, speculate=on) for on in (False, True))
            if plain.tokens != guessing.tokens:
                raise SystemExit(f"{name}: speculation changed the answer")
            rates.append([(len(each.tokens) - 1) / each.decode_seconds for each in (plain, guessing)])
        after = model.status()
        counts = (after.guessed_tokens - before.guessed_tokens, after.confirmed_tokens - before.confirmed_tokens)
        cells = [name, len(plain.tokens), ", ".join(str(count // arguments.rounds) for count in counts)]
        cells += [f"{statistics.median(side):.1f}" for side in zip(*rates, strict=True)]
        cells.append(f"{statistics.median(fast / slow for slow, fast in rates):.2f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        if arguments.show:
            print(plain.text)


if __name__ == "__main__":
    main()
