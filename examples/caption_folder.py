"""Caption a folder of photos: python examples/caption_folder.py photos/ captions.csv [MODEL].

Stop it at any time. The same command goes on from there, and later captions only the photos that are new.
"""

import csv
import signal
import subprocess
import sys
from pathlib import Path

folder, out, *source = sys.argv[1:]
model = source[0] if source else "HuggingFaceTB/SmolVLM-256M-Instruct"
asking = ["--prompt", "Describe this image in one short sentence.", "--max-tokens", "40", "--temperature", "0"]
signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the job, which then saves what it has
job = subprocess.run([sys.executable, "-m", "gemmule", "batch", model, folder, out, *asking])

if Path(out).exists():  # a photo that cannot be opened costs no other
    with Path(out).open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            print(f"{row['image']}: {row['error'] or row['answer'].strip()}")
sys.exit(job.returncode)
