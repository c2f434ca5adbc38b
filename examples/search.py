"""Search a folder of notes and photos: python examples/search.py FOLDER "a dog on the beach"."""

import sys
from pathlib import Path

import gemmule

folder, query = sys.argv[1:]
notes = [path for path in Path(folder).rglob("*") if path.suffix.lower() in (".md", ".txt")]
photos = [path for path in Path(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png")]
documents = [path.read_text("utf-8", "replace") for path in notes] + [{"image": path} for path in photos]

with gemmule.load("google/embeddinggemma-2", quantize="q8_0") as model:
    for index, score in model.rerank(query, documents, truncate=True)[:5]:
        print(f"{score:.2f}  {(notes + photos)[index]}")
