"""What a router is started with."""

import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.types import ASGIApp

from kvbaton.net.auth import Tokens
from kvbaton.targets import Targets
from kvbaton_router.store.settings import StoreSettings
from kvbaton_router.supervision.placement import Placement

# Of a tenant or an adapter. It goes into logs and labels, so it has no control characters.
Name = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,256}\Z")]
_Location = Annotated[str, Meta(pattern=r"^[^\x00\ud800-\udfff]{1,4096}\Z")]

Address = tuple[str, int]
# Where to find workers: a host, which may resolve to many, or a function that is polled for them.
WorkerName = Address | Callable[[], Awaitable[set[Address]]]


@dataclass(frozen=True, kw_only=True)
class RequestDefaults:
    """What holds for every request to a model, or for one that does not say otherwise."""

    generation_config: str = "auto"  # the checkpoint's; "vllm" for none; or a folder that has one
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    prefix_caching: bool = True
    tokens_as_token_ids: bool = False
    force_include_usage: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """One model, and where its workers are."""

    model: str
    revision: str | None = None
    served_model_name: str  # the one that replies carry
    model_aliases: Sequence[str] = ()  # other names that requests may use
    chat_template: str | Path | None = None  # a template, or its file
    max_model_len: int | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    hf_overrides: str | None = None  # a JSON object, as in `Checkpoint`
    defaults: RequestDefaults = field(default_factory=RequestDefaults)
    workers: Sequence[WorkerName] = ()


class AdapterSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """One adapter of --lora-modules or --adapters. The fields are those of vLLM's JSON form."""

    name: Name
    path: _Location  # a folder, or a name on the hub
    base_model_name: str | None = None  # needed only if the adapter's own config cannot tell
    revision: str | None = None


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    """Most fields are flags of `kvbaton router`, whose help explains them."""

    models: Sequence[ModelSettings]  # the first serves a request that names none
    lora_modules: Sequence[AdapterSettings] = ()
    adapters_file: Path | None = None
    tenants_file: Path | None = None
    store: StoreSettings | None = None
    cluster_tokens: Tokens
    api_key: list[str] | None  # a request needs any one of them
    allowed_origins: Sequence[str] = ()
    metrics_on_api_port: bool = False  # vLLM's series only, and with no key
    root_path: str = ""  # a prefix that a proxy may leave on every path
    # A proxy must be the one to close: Google's load balancer idles for 600 s, and Envoy for 3,600.
    keep_alive_s: float = 3620.0
    api: socket.socket  # already bound, as is the next
    admin: socket.socket
    otlp_endpoint: str | None = None  # the whole URL for traces
    pod_uid: str | None = None
    pod_name: str | None = None
    node_name: str | None = None
    routers: Sequence[Address] = ()  # the admin ports of all routers; a host may resolve to many
    placement: Placement = Placement.ADAPTIVE
    prefix_fetch: bool = True
    audit_rate: float = 0.0
    targets: Targets = field(default_factory=Targets)
    initial_workers: int = 1  # it is not ready until this many have joined
    max_sequences: int = 4096
    max_queue_wait_s: float = 60.0
    worker_timeout_s: float = 120.0
    drain_timeout_s: float = 600.0
    # The event loop calls each of these at most once.
    on_ready: Callable[[], None] = lambda: None
    on_app: Callable[[ASGIApp], None] = lambda _: None  # for Ray Serve, which serves the API too
