"""A local embedding model, by its name on the Hugging Face hub or from a folder. Every call here blocks."""

import os
from hashlib import file_digest
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from platformdirs import user_cache_dir

from acmi_bus.bus.memory.index.arrays import Floats
from acmi_bus.bus.memory.index.meaning import Calibration
from acmi_bus.bus.memory.index.model_choice import DEFAULT_MODEL

_QUANTIZED_FILE = "onnx/model_quantized.onnx"
_PLAIN_FILE = "onnx/model.onnx"
_FOLDER_FILES = (_QUANTIZED_FILE, _PLAIN_FILE, "model_quantized.onnx", "model.onnx")
# Small models read a few hundred tokens; the rest would only cost time in the tokenizer.
_READ_CHARACTERS = 4_000
_CALIBRATION = Calibration(worth=4.5, neighbor_share=0.3, english_only=True)
_UNRELATED = (
    "The cache is cleared after every deploy.",
    "Who approves a refund?",
    "She planted tomatoes behind the house.",
    "Use four spaces to indent.",
    "How long is the flight to Lisbon?",
)


class Embedder:
    def __init__(self, model: str) -> None:
        if not find_spec("fastembed"):
            raise ImportError("embeddings need an extra: in the clone, run `uv tool install '.[semantic]'`")
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType

        folder = Path(model).expanduser()
        local = folder.is_dir() or folder.is_absolute() or model.startswith(".")
        on_hub = _QUANTIZED_FILE if model == DEFAULT_MODEL else _PLAIN_FILE
        model_file = _model_file(folder) if local else on_hub
        # Processes share vectors by this name, so a folder is known by its weights and not by its path.
        self.name = _fingerprint(folder / model_file) if local else model
        supported = {known["model"].lower() for known in TextEmbedding.list_supported_models()}
        if self.name.lower() not in supported:
            source, pooling = ModelSource(hf=self.name), PoolingType.MEAN
            TextEmbedding.add_custom_model(self.name, pooling, True, source, 0, model_file=model_file)
        self._model = TextEmbedding(
            self.name,
            cache_dir=os.environ.get("FASTEMBED_CACHE_PATH") or user_cache_dir("acmi-bus", appauthor=False),
            threads=1,
            enable_cpu_mem_arena=False,
            specific_model_path=str(folder) if local else None,
        )
        probes = np.array([self.embed(text) for text in _UNRELATED])
        self.dimensions: int = probes.shape[1]
        self.calibration = _CALIBRATION
        if model != DEFAULT_MODEL:  # some models find any two texts 0.7 alike
            unrelated = float((probes @ probes.T)[np.triu_indices(len(probes), 1)].mean())
            self.calibration = _CALIBRATION._replace(
                unrelated=min(max(0, unrelated), 0.99), english_only=False
            )

    def embed(self, text: str) -> Floats:
        """A unit vector. One text at a time, since a quantized model's result depends on its batch."""
        vector = np.asarray(next(iter(self._model.embed([text[:_READ_CHARACTERS]]))), np.float32)
        return np.asarray(vector / (np.linalg.norm(vector) or 1), np.float32)


def _model_file(folder: Path) -> str:
    for name in _FOLDER_FILES:
        if (folder / name).is_file():
            return name
    raise FileNotFoundError(f"{folder} holds no model: expected one of {', '.join(_FOLDER_FILES)}")


def _fingerprint(path: Path) -> str:
    with path.open("rb") as weights:
        return f"folder/{file_digest(weights, 'sha256').hexdigest()[:16]}"
