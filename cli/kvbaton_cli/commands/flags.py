"""Flags that several commands share, as dataclasses. Each flag also reads KVBATON_<FLAG>."""

import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

from kvbaton import host
from kvbaton.models.memory_plan import ModelOptions
from kvbaton.targets import Targets
from kvbaton.worker.settings import WorkerSettings
from kvbaton_cli.commands.rows import MODEL_VARIABLE
from kvbaton_cli.runtime import logs
from kvbaton_router.settings import RouterSettings
from kvbaton_router.supervision.placement import Placement

Dtype = Literal["auto", "bfloat16", "float16", "float32"]


def flag(name: str, description: str, **options: Any) -> Any:
    spelling = f"--{name}/--no-{name}" if options.pop("switch", False) else f"--{name}"
    return typer.Option(spelling, envvar=variable(name), help=description, **options)


def variable(name: str) -> str:
    return "KVBATON_" + name.upper().replace("-", "_")


def _split(text: str) -> list[str]:
    """Without white space, and without the byte order mark that some editors put in a file."""
    lines = (line.removeprefix("\ufeff").strip() for line in text.split("\n"))
    return [line for line in lines if line]


def _lines(ctx: typer.Context, param: typer.CallbackParam, value: list[str] | None) -> list[str]:
    """The values of a list flag. A secret made from a file has one on each line."""
    given = value or []
    source = ctx.get_parameter_source(str(param.name))
    if source and source.name == "ENVIRONMENT":  # Typer has split it at spaces too
        given = [os.environ[str(param.envvar)]]
    lines = [line for each in given for line in _split(each)]
    if any(given) and not lines:  # a blank key must not open the API to everyone
        raise typer.BadParameter("it holds only white space")
    return list(dict.fromkeys(lines))


def _origins(ctx: typer.Context, param: typer.CallbackParam, value: list[str] | None) -> list[str]:
    """In the form that browsers send, since origins are compared as text."""
    origins = [line.lower().removesuffix("/") for line in _lines(ctx, param, value)]
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*,\s]+", origin):
            raise typer.BadParameter(f"{origin!r} is neither * nor like https://example.com:8443")
    return origins


def _first_line(value: str | None) -> str | None:
    return value and next(iter(_split(value)), "")


def client_flag(name: str, description: str, **options: Any) -> Any:
    """For a client, whose variable may hold the server's several values. It takes the first."""
    return flag(name, description, callback=_first_line, **options)


Model = Annotated[
    str, typer.Argument(envvar=MODEL_VARIABLE, help="A Hugging Face name or a folder.")
]
Host = Annotated[str, flag("host", "The address to listen on.")]
AdminPort = Annotated[int, flag("admin-port", "The port for metrics and admin.", min=0, max=65535)]
ApiPort = Annotated[int, flag("port", "The port for the API.", min=0, max=65535)]
RouterAdminPort = Annotated[int, flag("admin-port", "The router's admin port.", min=0, max=65535)]
ControlPort = Annotated[int, flag("port", "The port that routers dial.", min=0, max=65535)]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"], flag("log-level", "The least level logged.")
]
LogFormat = Annotated[Literal["text", "json"], flag("log-format", "json gives one object a line.")]
FirstTokenTarget = Annotated[
    float, flag("first-token-target", "Seconds within which a reply should begin.", min=0.001)
]
TokenGapTarget = Annotated[
    float, flag("token-gap-target", "Seconds that a stream should pause at most.", min=0.001)
]
Device = Annotated[
    Literal["auto", "cpu", "cuda"], flag("device", "What to compute on; auto prefers a GPU.")
]


@dataclass(frozen=True)
class CommonFlags:
    revision: Annotated[str | None, flag("revision", "A branch, tag or commit on the hub.")] = None
    served_model_name: Annotated[
        list[str] | None,
        flag(
            "served-model-name",
            "The model's names in the API. Replies carry the first.",
            show_default="MODEL",
            callback=_lines,
        ),
    ] = None
    max_model_len: Annotated[
        int | None, flag("max-model-len", "Lowers the model's context length.", min=2)
    ] = None
    drain_timeout: Annotated[
        float, flag("drain-timeout", "Seconds that a drain may take.", min=0)
    ] = WorkerSettings.drain_timeout_s
    first_token_target: FirstTokenTarget = Targets.first_token_s
    token_gap_target: TokenGapTarget = Targets.token_gap_s
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"

    @property
    def logging(self) -> logs.Settings:
        return logs.Settings(self.log_level, self.log_format)


@dataclass(frozen=True)
class WorkerFlags:
    kv_cache_tokens: Annotated[
        int | None,
        flag(
            "kv-cache-tokens",
            "Tokens of KV that each worker holds.",
            min=1,
            show_default="what fits; on a CPU up to 32768, or the context if that is more",
        ),
    ] = None
    max_batch_tokens: Annotated[
        int | None,
        flag(
            "max-batch-tokens",
            "The token budget of one step.",
            min=1,
            show_default="512; on a GPU 4096",
        ),
    ] = None
    max_num_seqs: Annotated[
        int, flag("max-num-seqs", "Sequences that each worker runs at once.", min=1, max=4096)
    ] = ModelOptions.max_num_seqs
    threads: Annotated[
        int | None,
        flag(
            "threads", "CPU threads of a rank.", min=1, max=1024, show_default="its share of cores"
        ),
    ] = None
    cores: Annotated[
        int | None,
        flag("cores", "CPU cores to divide among the ranks.", min=1, show_default="the host's"),
    ] = None
    prefill_tp: Annotated[
        int, flag("prefill-tp", "Tensor-parallel ranks of each prefill worker.", min=1, max=256)
    ] = 1
    decode_tp: Annotated[
        int,
        flag("decode-tp", "Tensor-parallel ranks of each decode or mixed worker.", min=1, max=256),
    ] = 1
    ray_address: Annotated[
        str | None, flag("ray-address", "A Ray cluster, on whose hosts a worker's ranks then run.")
    ] = None
    device: Device = "auto"
    gpu_memory_utilization: Annotated[
        float,
        flag("gpu-memory-utilization", "The share of a GPU that its workers fill.", min=0, max=1),
    ] = 0.9
    numerics: Annotated[
        Literal["exact", "fast"],
        flag("numerics", "fast uses cuBLAS on a GPU: tokens then vary with the batch and faults."),
    ] = "exact"
    dtype: Annotated[Dtype, flag("dtype", "The weights' type; auto goes by the checkpoint.")] = (
        "auto"
    )
    kv_dtype: Annotated[
        Dtype, flag("kv-dtype", "The KV cache's type; auto is float16 beside 16-bit weights.")
    ] = "auto"
    activation_dtype: Annotated[
        Literal["auto", "bfloat16"],
        flag("activation-dtype", "The type of products' inputs; on a CPU, auto is float32."),
    ] = "auto"
    quantization: Annotated[
        Literal["none", "int8"], flag("quantization", "int8 halves the weights, on a CPU.")
    ] = "none"
    speculative_tokens: Annotated[
        int,
        flag("speculative-tokens", "Tokens to guess from a sequence's own past.", min=0, max=15),
    ] = 0
    kernels: Annotated[
        Literal["auto", "avx512", "avx2", "portable", "reference"],
        flag("kernels", "A CPU's instruction set, or the slow plain-torch reference."),
    ] = "auto"
    overlap: Annotated[
        bool, flag("overlap", "Plan each step while the one before it runs.", switch=True)
    ] = True
    require_rdma: Annotated[
        bool, flag("require-rdma", "Refuse to serve unless KV can come by RDMA.", switch=True)
    ] = False
    stall_timeout: Annotated[
        float, flag("stall-timeout", "Seconds without progress until a step is stalled.", min=1)
    ] = WorkerSettings.stall_timeout_s
    transfer_timeout: Annotated[
        float, flag("transfer-timeout", "Seconds until a KV read gives way to recompute.", min=0.1)
    ] = WorkerSettings.transfer_timeout_s
    lease_timeout: Annotated[
        float,
        flag("lease-timeout", "Seconds until a stream gives up a handoff and goes on.", min=0.1),
    ] = WorkerSettings.lease_timeout_s

    def ranks(self, role: str) -> int:
        return self.prefill_tp if role == "prefill" else self.decode_tp

    def threads_among(self, ranks: int) -> int:
        return self.threads or max(1, (self.cores or host.cores()) // ranks)

    @property
    def wants_gpu(self) -> bool:
        found = self.device == "auto" and self.kernels == "auto" and host.has_gpu()
        return found or self.device == "cuda"

    def model_options(self, common: CommonFlags) -> ModelOptions:
        return ModelOptions(
            dtype=self.dtype,
            kv_dtype=self.kv_dtype,
            activation_dtype=self.activation_dtype,
            quantization=self.quantization,
            kv_cache_tokens=self.kv_cache_tokens,
            max_model_len=common.max_model_len,
            max_batch_tokens=self.max_batch_tokens,
            max_num_seqs=self.max_num_seqs,
            kernels=self.kernels,
            device=self.device,
            numerics=self.numerics,
            gpu_memory_utilization=self.gpu_memory_utilization,
        )


@dataclass(frozen=True)
class RouterFlags:
    placement: Annotated[
        Placement,
        flag("placement", "split hands every request to decode; adaptive only where it pays."),
    ] = Placement.ADAPTIVE
    chat_template: Annotated[
        str | None, flag("chat-template", "A Jinja template, or its file, in place of the model's.")
    ] = None
    tool_call_parser: Annotated[
        Literal["auto", "hermes", "llama3_json", "mistral"],
        flag("tool-call-parser", "How the model writes tool calls; auto goes by its template."),
    ] = "auto"
    api_key: Annotated[
        list[str] | None, flag("api-key", "The bearer tokens for the API.", callback=_lines)
    ] = None
    allowed_origins: Annotated[
        list[str] | None,
        flag("allowed-origins", "Origins whose pages may call the API, or *.", callback=_origins),
    ] = None
    timeout_keep_alive: Annotated[
        float,
        flag("timeout-keep-alive", "Seconds until an idle connection is closed.", min=0, max=10**6),
    ] = RouterSettings.keep_alive_s
    otlp_endpoint: Annotated[
        str | None, flag("otlp-endpoint", "A collector's OTLP/HTTP address, which turns traces on.")
    ] = None
    max_sequences: Annotated[
        int, flag("max-sequences", "Running and queued sequences; more get 429.", min=1)
    ] = RouterSettings.max_sequences
    max_queue_wait: Annotated[
        float,
        flag("max-queue-wait", "A request that would queue for more seconds gets 429.", min=0),
    ] = RouterSettings.max_queue_wait_s
    worker_timeout: Annotated[
        float, flag("worker-timeout", "Seconds that a stream waits when no worker is left.", min=0)
    ] = RouterSettings.worker_timeout_s


def with_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Shows Typer the fields of each dataclass parameter, and hands the command the dataclass."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def wrapper(**values: Any) -> Any:
        for name, group in groups.items():
            values[name] = group(**{f.name: values.pop(f.name) for f in dataclasses.fields(group)})
        return command(**values)

    flat = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]
    wrapper.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in flat}
    return wrapper


def as_environment(*groups: Any) -> dict[str, str]:
    """How a child gets its flags: unlike its arguments, other users cannot read these."""
    values = {name: value for group in groups for name, value in dataclasses.asdict(group).items()}
    return {
        variable(name): "\n".join(value) if isinstance(value, list) else str(value)
        for name, value in values.items()
        if value is not None
    }
