"""The config.json of each family's best-known models, as published and at their real sizes.

Settings that only concern training are left out, and so are those of vision towers.
"""

import copy
import json

from tests.support.flagships import grouped_query, latent, recurrent, sparse

FLAGSHIPS = latent.FLAGSHIPS | grouped_query.FLAGSHIPS | recurrent.FLAGSHIPS | sparse.FLAGSHIPS
# The hf_quant_config.json of those whose config.json does not say how they are quantised.
SIDE_FILES = recurrent.SIDE_FILES

_LISTS_BY_LAYER = ("layer_types", "mlp_layer_types", "indexer_types")


def flagship_config(name, **changes):
    """`changes` go to the text model. With a lower `num_hidden_layers`, it has its first layers."""
    config = copy.deepcopy(FLAGSHIPS[name])
    text = config.get("text_config", config)
    text |= changes
    num_layers = text["num_hidden_layers"]
    for setting in text.keys() & _LISTS_BY_LAYER:
        text[setting] = text[setting][:num_layers]
    if pattern := text.get("hybrid_override_pattern"):  # it skips layers to reach one of attention
        end = max(num_layers, pattern.index("*") + 1)
        text["hybrid_override_pattern"] = pattern[end - num_layers : end]
    return config


def save_flagship_config(folder, name, **changes):
    """Writes no weights and no tokenizer. `changes` are as for `flagship_config`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(flagship_config(name, **changes)))
    if name in SIDE_FILES:
        (folder / "hf_quant_config.json").write_text(json.dumps(SIDE_FILES[name]))
    return folder


def save_empty_tensors(path, tensors):
    """Writes the names and shapes as bfloat16, in a sparse file that takes no room on the disk."""
    header, size = {}, 0
    for name, tensor in tensors.items():
        end = size + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    return path
