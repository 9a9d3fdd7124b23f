"""The small GPT-2 that the streaming service runs, in numpy.

One call gives each text of a batch its next token. The new tokens of all the texts go through the
weights as the rows of one matrix, which is what makes a batch cheap. Only attention is done text by
text, over that text's own cache, so texts of any lengths share a batch without padding.
"""

import json
import math

import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download

MODEL = "distilbert/distilgpt2"
FILES = ("tokenizer.json", "model.safetensors")
LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
END_OF_TEXT = 50256
TOP_K = 40


class Generation:
    """One text that is being written, and all that the model has to remember of it."""

    def __init__(self, prompt_ids, seed=None):
        self.unread = list(prompt_ids)
        self.position = 0
        self.random = np.random.default_rng(seed)
        self.keys = [np.empty((HEADS, 0, HEAD_SIZE), "float32")] * LAYERS
        self.values = self.keys.copy()

    def attend(self, layer, rows):
        """Add the unread tokens to the cache, and let each look at the tokens up to itself."""
        queries, keys, values = rows.reshape(-1, 3, HEADS, HEAD_SIZE).transpose(1, 2, 0, 3)
        keys = self.keys[layer] = np.concatenate([self.keys[layer], keys], axis=1)
        values = self.values[layer] = np.concatenate([self.values[layer], values], axis=1)
        scores = queries @ keys.transpose(0, 2, 1) / math.sqrt(HEAD_SIZE)
        visible = np.tri(len(rows), keys.shape[1], self.position, dtype=bool)
        mixed = softmax(np.where(visible, scores, -np.inf)) @ values
        return mixed.transpose(1, 0, 2).reshape(len(rows), -1)

    def choose(self, logits):
        """Draw one of the likeliest tokens, which is then the only one that is unread."""
        likeliest = np.sort(np.argpartition(logits, -TOP_K)[-TOP_K:])
        token = int(self.random.choice(likeliest, p=softmax(logits[likeliest])))
        self.position += len(self.unread)
        self.unread = [token]
        return token


class LanguageModel:
    def __init__(self, folder=None):
        tokenizer, weights = (
            str(folder / name) if folder else hf_hub_download(MODEL, name) for name in FILES
        )
        self.tokenizer = tokenizers.Tokenizer.from_file(tokenizer).compile()
        self.weights = read_weights(weights)

    def __call__(self, generations):
        """Advance each generation by one token, and return those tokens."""
        ends = np.cumsum([len(each.unread) for each in generations])
        rows = np.concatenate([self.embed(each) for each in generations])
        for layer in range(LAYERS):
            name = f"h.{layer}"
            projected = self.linear(f"{name}.attn.c_attn", self.normalise(f"{name}.ln_1", rows))
            parts = zip(generations, np.split(projected, ends[:-1]), strict=True)
            attended = np.concatenate([each.attend(layer, part) for each, part in parts])
            rows += self.linear(f"{name}.attn.c_proj", attended)
            hidden = self.linear(f"{name}.mlp.c_fc", self.normalise(f"{name}.ln_2", rows))
            rows += self.linear(f"{name}.mlp.c_proj", gelu(hidden))
        logits = self.normalise("ln_f", rows[ends - 1]) @ self.weights["wte.weight"].T
        return [each.choose(row) for each, row in zip(generations, logits, strict=True)]

    def embed(self, generation):
        positions = generation.position + np.arange(len(generation.unread))
        return self.weights["wte.weight"][generation.unread] + self.weights["wpe.weight"][positions]

    def linear(self, name, rows):
        return rows @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def normalise(self, name, rows):
        centred = rows - rows.mean(axis=1, keepdims=True)
        scaled = centred / np.sqrt(rows.var(axis=1, keepdims=True) + 1e-5)
        return scaled * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


def softmax(scores):
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def read_weights(path):
    """Read a safetensors file of float32 arrays: a length, a JSON index, and then the data."""
    with open(path, "rb") as file:
        index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = np.fromfile(file, "uint8")
    index.pop("__metadata__", None)
    weights = {}
    for name, entry in index.items():
        start, end = entry["data_offsets"]
        array = data[start:end].view("<f4").reshape(entry["shape"])
        weights[name.removeprefix("transformer.")] = array
    return weights
