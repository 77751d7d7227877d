"""Usage: to_gguf.py HUB_NAME FILE

Writes SmolLM2 or SmolLM3 as 8-bit GGUF, for llama.cpp. conda-forge's package has no converter.
"""

import json
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from callboard.actors.models.local.weights import fetch_weights

Weights = NDArray[np.float32]

# By a model's `model_type`: llama.cpp's names for its architecture, and for how it splits text.
FAMILIES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "smollm3": (gguf.MODEL_ARCH.SMOLLM3, "llama-bpe"),
}


def read_tensors(path: Path) -> Iterator[tuple[str, Weights]]:
    """A safetensors file is the length of a JSON index, the index, and the data."""
    content = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    index = json.loads(content[8:start].tobytes())
    index.pop("__metadata__", None)
    for name, entry in index.items():
        if entry["dtype"] != "BF16":
            sys.exit(f"{name} is {entry['dtype']}, and only BF16 can be converted.")
        first, last = entry["data_offsets"]
        upper_halves = content[start + first : start + last].view("<u2").astype(np.uint32)
        yield name, (upper_halves << 16).view(np.float32).reshape(entry["shape"])


def pair_rows(weights: Weights, head_size: int) -> Weights:
    """Hugging Face rotates a head's row i with row i + half, and llama.cpp rotates neighbours."""
    half = head_size // 2
    within_head = [row for i in range(half) for row in (i, i + half)]
    return weights[[top + row for top in range(0, len(weights), head_size) for row in within_head]]


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, splitter: str) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    added = tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    tokens = sorted(ids, key=ids.get)
    types = {
        token["content"]: gguf.TokenType["CONTROL" if token["special"] else "USER_DEFINED"]
        for token in added
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types([types.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def convert(folder: Path, target: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    if config["model_type"] not in FAMILIES:
        sys.exit(f"This is a {config['model_type']} model. Choose a SmolLM2 or SmolLM3.")
    architecture, splitter = FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    add_shape(writer, config)
    add_tokenizer(writer, folder, splitter)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    shards = sorted(folder.glob("model*.safetensors"))
    for name, weights in chain.from_iterable(map(read_tensors, shards)):
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights = pair_rows(weights, config["hidden_size"] // config["num_attention_heads"])
        kinds = gguf.GGMLQuantizationType
        kind = kinds.Q8_0 if weights.ndim == 2 else kinds.F32
        new_name = names[name.removesuffix(".weight")] + ".weight"
        writer.add_tensor(new_name, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    source, target = sys.argv[1], Path(sys.argv[2])
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(f".{os.getpid()}.partial")
    try:
        convert(fetch_weights(source, print), partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
