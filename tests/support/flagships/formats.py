"""The quantisation settings that several publishers share."""

FP8_BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
MODELOPT_FP8 = {"quant_algo": "FP8"}
MODELOPT_NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}
MODELOPT_FP8_KV = {
    "quant_method": "modelopt",
    "kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"},
}


def in_layers(prefix, layers, *modules):
    """Lists the modules of each of these layers by their full names, as publishers do."""
    return [f"{prefix}.layers.{layer}.{module}" for layer in layers for module in modules]
