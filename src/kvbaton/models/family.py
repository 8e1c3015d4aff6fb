"""What a file in `families/` provides."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvbaton.models.architecture import Architecture, ConfigReader
from kvbaton.models.fields import Settings
from kvbaton.models.layers import Builder


@dataclass(frozen=True, kw_only=True)
class Family:
    """The models of one `model_type`: how their config.json is read, and their forward pass.

    Whatever a family does not implement must be refused by name, never ignored, unless transformers
    ignores it too.
    """

    class_name: str  # as in config.json's `architectures`
    defaults: Settings  # for what config.json leaves out; they are those of transformers
    read_architecture: Callable[[ConfigReader], Architecture]
    forward: Callable[[Builder], None]
    other_model_types: tuple[str, ...] = ()  # under which the same models are published
    # JSON files beside config.json. Each is read as one setting with the file's name.
    other_files: tuple[str, ...] = ()
    # Rewrites settings that only this family spells so, or whose defaults depend on others.
    normalize: Callable[[Settings], Settings] = lambda settings: settings
    # Settings that other families may change, each with the only value that this one allows.
    fixed: Settings = field(default_factory=dict)
    ignored: tuple[str, ...] = ()  # settings that other families read, and this one does not
    has_partial_rope: bool = False  # whether `partial_rotary_factor` may be less than 1
    # In the tensors that fuse its experts, gate and up rows alternate, and a matrix that is not
    # packed is transposed.
    interleaves_experts: bool = False
    rope_type_aliases: dict[str, str] = field(default_factory=dict)  # from older names to today's
