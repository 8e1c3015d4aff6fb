"""The supported models. Each file here is named after a `model_type`, and defines its FAMILY."""

import importlib
import pkgutil
import re

from kvbaton.models.family import Family
from kvbaton.models.fields import Settings, field

FAMILIES: dict[str, Family] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
}
_USUAL_TYPES = {
    other: name for name, family in FAMILIES.items() for other in family.other_model_types
}


def find_family(settings: Settings) -> Family:
    """Goes by `model_type`, as transformers does, if `architectures` names a supported model."""
    class_names = field(settings, "architectures", list[str], [])
    model_type = field(settings, "model_type", str, "")
    model_type = _USUAL_TYPES.get(model_type, model_type)
    # The first Llamas say LLaMAForCausalLM. A base model, such as LlamaModel, may have a head too.
    lowered = [re.sub("Model$", "ForCausalLM", name).lower() for name in class_names]
    matches = [family for family in FAMILIES.values() if family.class_name.lower() in lowered]
    if model_type in FAMILIES and (matches or not class_names):
        return FAMILIES[model_type]
    if matches and model_type:
        raise ValueError(f"model_type {model_type} does not go with {matches[0].class_name}")
    if matches:
        return matches[0]
    found = ", ".join(class_names) or model_type or "(none)"
    supported = ", ".join(family.class_name for family in FAMILIES.values())
    raise ValueError(f"the architecture {found} is not supported; these are: {supported}")
