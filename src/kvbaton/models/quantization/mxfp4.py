"""`quant_method` mxfp4, as transformers writes it. Only experts are quantised."""

from kvbaton.models.fields import Settings
from kvbaton.models.quantization.fields import unconverted_modules
from kvbaton.models.quantization.rules import Quantization, Rule, within
from kvbaton.models.quantization.scheme import Layout, mxfp4


def read(settings: Settings) -> Quantization:
    experts = Rule(within(["experts"]), mxfp4(Layout.MXFP4_BLOCKS))
    return Quantization((Rule(unconverted_modules(settings), None), experts))
