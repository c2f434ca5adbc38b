"""Gemma 3's vocabulary, by the ids of its tokenizer.json. Gemma 4 keeps its ordinary pieces."""

from gemmule.tokenizer.base import PublishedVocabulary

FIXED = (range(5), range(105, 255999))
ORDINARY = {
    "Unbelievably photosynthesis works": (2805, 8145, 20873, 2579, 93036, 4146),  # the order of merges
    "a\n\n\n    b\t\tc": (236746, 109, 140, 236763, 255969, 236755),
    "東京𓀀": (31414, 478, 385, 366, 366),  # a character in bytes
}
_WHOLE = {
    "<table><tr><td>1</td>": (168, 173, 175, 236770, 183),
    "<start_of_turn>user\n": (105, 2364, 107),
}
VOCABULARY = PublishedVocabulary(ORDINARY | _WHOLE, FIXED)
