"""Random LoRA adapters, saved by peft, and loaded the way that a router and a worker do it."""

import io

import torch

from kvbaton.core.actions import LoadAdapter
from kvbaton.models.adapters.content import write_content
from kvbaton.models.adapters.peft_files import PeftAdapter
from kvbaton.models.adapters.targets import Targets
from tests.support.tiny_model import auto_model


def save_adapter(base, folder, *, seed=0, dtype=torch.float32, spread=0.1, **settings):
    """By default it updates every projection. Returns peft's model, in float32."""
    from peft import LoraConfig, get_peft_model

    model = auto_model().from_pretrained(base, dtype=torch.float32, experts_implementation="eager")
    names = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    cubes = [name for name, each in model.named_parameters() if each.dim() == 3]
    of_experts = [name for name in cubes if ".experts." in name]
    left_out = ("lm_head", "mixer.out_proj")  # peft refuses the second in Mamba
    targets = {"target_modules": [name for name in names if not name.endswith(left_out)]}
    if of_experts and "target_modules" not in settings:
        targets["target_parameters"] = of_experts
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "task_type": "CAUSAL_LM"} | targets | settings)
    model = get_peft_model(model, config)
    generator = torch.Generator().manual_seed(seed)
    factors = [each for name, each in model.named_parameters() if "lora_" in name]
    for factor in factors:  # values that are exact in every type
        values = spread * torch.randn(factor.shape, generator=generator)
        factor.data = values.bfloat16().half().to(dtype)
    model.save_pretrained(folder)
    return model.float().eval()


def content_of(folder, config):
    """Returns the adapter for records, and the bytes that a router would send."""
    targets, file = Targets(config.graph), io.BytesIO()
    interleaves = config.family.interleaves_experts
    updates = PeftAdapter(folder).updates(targets, interleaves_experts=interleaves)
    return write_content(updates, targets, file), bytearray(file.getvalue())


def install(model, *folders):
    """Puts the adapters into the first slots of one rank."""
    offset = 0
    for slot, folder in enumerate(folders):
        adapter, content = content_of(folder, model.config)
        model.adapters.install(LoadAdapter(adapter, slot, offset, 0), content)
        offset += adapter.num_values
    return model


class RankAdapters:
    """Lets the simulator load adapters into real ranks. `contents` has their bytes."""

    def __init__(self, models, contents):
        self._models, self._contents = models, contents

    def begin_load(self, load):
        pass

    def end_load(self, load):
        for model in self._models:
            model.adapters.install(load, self._contents[load.adapter])
