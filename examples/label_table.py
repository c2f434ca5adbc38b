"""Label a table's `review` column: python examples/label_table.py reviews.xlsx labelled.csv [MODEL]."""

import csv
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

# What all rows share comes first, and is computed once.
PROMPT = "Is this review positive or negative? Answer with one word.\n\nReview: {review}"

table, out, *source = sys.argv[1:]
model = source[0] if source else "HuggingFaceTB/SmolLM2-135M-Instruct"
job = ["batch", model, table, out, "--prompt", PROMPT, "--labels", "Positive,Negative"]
signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the job, which then saves what it has
if subprocess.run([sys.executable, "-m", "gemmule", *job]).returncode:
    sys.exit(1)  # it has said why

with Path(out).open(encoding="utf-8-sig", newline="") as file:
    rows = list(csv.DictReader(file))
for label, count in Counter(row["label"] for row in rows).most_common():
    print(f"{count} {label}")

print("The least certain, to check by eye:")
numbered = sorted(enumerate(rows, 1), key=lambda pair: abs(float(pair[1]["p_Positive"]) - 0.5))
for number, row in numbered[:3]:
    print(f"row {number}: {row['label']}, {float(row['p_' + row['label']]):.0%}")
