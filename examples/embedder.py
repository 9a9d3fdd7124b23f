"""The sentence model that the embedding service and the embedding job share."""

import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256


def model_file(folder, name):
    return str(folder / name) if folder else hf_hub_download(MODEL, name)


class Tokenizer:
    def __init__(self, folder=None):
        file = model_file(folder, "tokenizer.json")
        self.tokenizer = tokenizers.Tokenizer.from_file(file).compile()

    def tokenize(self, text):
        cut = tokenizers.Truncation(MAX_TOKENS)
        ids = self.tokenizer.encode(text, padding=None, truncation=cut).ids
        return {"input_ids": ids, "attention_mask": np.ones(len(ids), "int64")}


class Embedder(Tokenizer):
    def __init__(self, folder=None):
        super().__init__(folder)
        options = onnxruntime.SessionOptions()
        # Spinning between runs would take the cores that the event loop needs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(model_file(folder, "onnx/model.onnx"), options)

    def __call__(self, batch):
        """Return the normalised mean of each row's token vectors. The padding's mask is 0."""
        inputs = {**batch, "token_type_ids": np.zeros_like(batch["input_ids"])}
        tokens = self.session.run(None, inputs)[0]
        sums = np.einsum("btd,bt->bd", tokens, batch["attention_mask"].astype("float32"))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def bucket(row):
    """Return the power of two that a row's length is rounded up to, which is at least 16."""
    return max(16, 1 << (len(row["input_ids"]) - 1).bit_length())
