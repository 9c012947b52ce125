"""The miniature's stand-in for a text encoder: one token for each of four kinds of word."""

import re

import torch

SLOTS = {
    "colour": ("red", "orange", "yellow", "green", "blue", "purple", "pink", "white"),
    "thing": ("house", "tree", "ball", "pyramid", "mushroom", "boat"),
    "ground": ("grass", "sand", "snow", "water"),
    "sky": ("noon", "sunset", "night"),
}
WORDS = tuple(word for words in SLOTS.values() for word in words)
WIDTH = 32


def embed(text: str) -> torch.Tensor:
    """One-hot tokens, `[slots, WIDTH]`.

    A slot that the text leaves open is zero, and the model chooses.
    """
    typed = re.findall(r"[a-z]+", text.lower())
    tokens = torch.zeros(len(SLOTS), WIDTH)
    for slot, words in enumerate(SLOTS.values()):
        word = next((word for word in typed if word in words), None)
        if word is not None:
            tokens[slot, WORDS.index(word)] = 4.0
    return tokens
