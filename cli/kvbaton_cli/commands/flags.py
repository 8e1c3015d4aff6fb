"""The flags that several commands share. Each flag also reads KVBATON_<FLAG>."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

import typer

from kvbaton import host
from kvbaton.models.options import ModelOptions
from kvbaton.targets import Targets
from kvbaton.worker.settings import WorkerSettings
from kvbaton_cli.commands.flag_kinds import (
    check_quantization,
    flag,
    json_flag,
    parser_flag,
    read_origins,
    tokens_flag,
)
from kvbaton_cli.commands.list_flags import read_values
from kvbaton_cli.commands.model_argument import MODEL_VARIABLE
from kvbaton_cli.runtime import logs
from kvbaton_router.settings import RouterSettings
from kvbaton_router.store.settings import DAY_S, StoreSettings
from kvbaton_router.supervision.placement import Placement
from kvbaton_router.text.tool_formats.registry import REASONING_PARSERS, TOOL_PARSERS

Dtype = Literal["auto", "bfloat16", "float16", "float32"]

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        envvar=MODEL_VARIABLE,
        help=f"A Hugging Face name or a folder. Default: {MODEL_VARIABLE}.",
    ),
]
Host = Annotated[str, flag("host", "The address to listen on.", metavar="ADDRESS")]
AdminPort = Annotated[
    int,
    flag(
        "admin-port", "The port for metrics and administration.", min=0, max=65535, metavar="PORT"
    ),
]
ApiPort = Annotated[
    int, flag("port", "The router's port for the API.", min=0, max=65535, metavar="PORT")
]
RouterAdminPort = Annotated[
    int, flag("admin-port", "The router's admin port.", min=0, max=65535, metavar="PORT")
]
ControlPort = Annotated[
    int, flag("port", "The port that routers connect to.", min=0, max=65535, metavar="PORT")
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    flag("log-level", "The lowest level that is logged."),
]
LogFormat = Annotated[
    Literal["text", "json"],
    flag("log-format", "The log's format; json writes one object on each line."),
]
FirstTokenTarget = Annotated[
    float,
    flag(
        "first-token-target",
        "The target for the time to the first token (TTFT).",
        min=0.001,
        metavar="SECONDS",
    ),
]
TokenGapTarget = Annotated[
    float,
    flag(
        "token-gap-target",
        "The target for the longest pause between two tokens (inter-token latency).",
        min=0.001,
        metavar="SECONDS",
    ),
]
Device = Annotated[
    Literal["auto", "cpu", "cuda"],
    flag("device", "What to compute on; auto takes a GPU if there is one."),
]


@dataclass(frozen=True)
class CommonFlags:
    """The flags of both routers and workers. A field's name is its variable's, so it is public."""

    revision: Annotated[
        str | None,
        flag(
            "revision",
            "The model's branch, tag or commit on the hub.",
            metavar="REVISION",
            show_default="main",
        ),
    ] = None
    served_model_name: Annotated[
        list[str] | None,
        flag(
            "served-model-name",
            "The model's names in the API. Replies carry the first.",
            show_default="MODEL",
            callback=read_values,
            metavar="NAME",
        ),
    ] = None
    max_model_len: Annotated[
        int | None,
        tokens_flag(
            "max-model-len",
            "The longest prompt and output together, as in 8192 or 32k.",
            minimum=2,
            show_default="the model's context length",
        ),
    ] = None
    hf_overrides: Annotated[
        str | None,
        json_flag("hf-overrides", "Values that replace those of the model's config.json."),
    ] = None
    lora_modules: Annotated[
        list[str] | None,
        flag(
            "lora-modules",
            "LoRA adapters in peft's format. A request names one as its model.",
            callback=read_values,
            metavar="NAME=PATH",
        ),
    ] = None
    drain_timeout: Annotated[
        float,
        flag(
            "drain-timeout",
            "How long open streams may take to finish or move when a process stops.",
            min=0,
            metavar="SECONDS",
        ),
    ] = WorkerSettings.drain_timeout_s
    first_token_target: FirstTokenTarget = Targets.first_token_s
    token_gap_target: TokenGapTarget = Targets.token_gap_s
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"

    @property
    def log_settings(self) -> logs.Settings:
        return logs.Settings(self.log_level, self.log_format)


@dataclass(frozen=True)
class WorkerFlags:
    kv_cache_tokens: Annotated[
        int | None,
        tokens_flag(
            "kv-cache-tokens",
            "The size of each worker's KV cache.",
            minimum=1,
            show_default="what fits, and on a CPU at most 32768 or one whole context",
        ),
    ] = None
    kv_host_gib: Annotated[
        float,
        flag(
            "kv-host-gib",
            "Host memory in which each worker keeps KV beyond its KV cache.",
            vllm_name="kv-offloading-size",
            min=0,
            max=10**5,
            metavar="GIB",
        ),
    ] = 0
    kv_offload_dir: Annotated[
        str | None,
        flag(
            "kv-offload-dir",
            "A folder in which workers keep KV, also across restarts. They may share it.",
            metavar="DIR",
        ),
    ] = None
    kv_offload_gib: Annotated[
        float,
        flag(
            "kv-offload-gib",
            "The size limit of that folder, for all workers together.",
            min=1e-6,
            max=10**7,
            metavar="GIB",
        ),
    ] = 16
    max_batch_tokens: Annotated[
        int | None,
        tokens_flag(
            "max-batch-tokens",
            "The most tokens that a worker computes in one forward pass.",
            vllm_name="max-num-batched-tokens",
            minimum=1,
            show_default="4096 on a GPU, 512 on a CPU",
        ),
    ] = None
    max_num_seqs: Annotated[
        int,
        flag("max-num-seqs", "The most sequences that each worker runs at once.", min=1, max=4096),
    ] = ModelOptions.max_num_seqs
    threads: Annotated[
        int | None,
        flag(
            "threads",
            "A fixed number of CPU threads for each rank.",
            min=1,
            max=1024,
            show_default="its share of the cores, and under serve the idle ones too",
        ),
    ] = None
    cores: Annotated[
        int | None,
        flag(
            "cores",
            "The CPU cores to divide among the ranks.",
            min=1,
            show_default="all of the host's",
        ),
    ] = None
    tensor_parallel_size: Annotated[
        int | None,
        flag(
            "tensor-parallel-size",
            "The ranks (GPUs or CPU processes) that each worker splits the model over.",
            min=1,
            max=256,
            show_default="1",
        ),
    ] = None
    prefill_tp: Annotated[
        int | None,
        flag(
            "prefill-tp",
            "The ranks of each prefill worker.",
            min=1,
            max=256,
            show_default="--tensor-parallel-size",
        ),
    ] = None
    decode_tp: Annotated[
        int | None,
        flag(
            "decode-tp",
            "The ranks of each decode or mixed worker.",
            min=1,
            max=256,
            show_default="--tensor-parallel-size",
        ),
    ] = None
    ray_address: Annotated[
        str | None,
        flag(
            "ray-address",
            "A Ray cluster, over whose hosts a worker's ranks are spread.",
            metavar="HOST:PORT",
        ),
    ] = None
    device: Device = "auto"
    gpu_memory_utilization: Annotated[
        float,
        flag(
            "gpu-memory-utilization",
            "The share of each GPU's memory that the workers use, from 0 to 1.",
            min=0,
            max=1,
            metavar="SHARE",
        ),
    ] = 0.9
    numerics: Annotated[
        Literal["exact", "fast"],
        flag(
            "numerics",
            "With fast, a GPU uses cuBLAS, and tokens can vary with the batch and with faults.",
        ),
    ] = "exact"
    dtype: Annotated[
        Dtype, flag("dtype", "The type of the weights; auto takes the checkpoint's.")
    ] = "auto"
    kv_dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32", "fp8"],
        flag(
            "kv-dtype",
            "The type of the KV cache; auto is float16 for 16-bit weights, and fp8 halves that.",
            vllm_name="kv-cache-dtype",
        ),
    ] = "auto"
    activation_dtype: Annotated[
        Dtype,
        flag(
            "activation-dtype",
            "The input type of matrix multiplications; auto follows the weights.",
        ),
    ] = "auto"
    quantization: Annotated[
        str,
        flag(
            "quantization",
            "With int8, 16-bit weights are rounded to 8 bits. A quantised checkpoint needs no "
            "flag.",
            callback=check_quantization,
            metavar="{none,int8}",
        ),
    ] = "none"
    enable_expert_parallel: Annotated[
        bool,
        flag(
            "enable-expert-parallel",
            "Give each rank whole experts, and not a slice of every expert.",
            switch=True,
        ),
    ] = False
    enable_lora: Annotated[
        bool,
        flag(
            "enable-lora",
            "Set memory aside for adapters. A worker on a GPU serves none without this or "
            "--lora-modules.",
            switch=True,
        ),
    ] = False
    max_loras: Annotated[
        int, flag("max-loras", "The most adapters that each worker holds at once.", min=1, max=256)
    ] = ModelOptions.max_loras
    max_lora_rank: Annotated[
        int,
        flag(
            "max-lora-rank",
            "The LoRA rank that the adapters' memory is sized for.",
            min=1,
            max=1024,
        ),
    ] = ModelOptions.max_lora_rank
    lora_cache_mib: Annotated[
        int | None,
        flag(
            "lora-cache-mib",
            "Each rank's memory for adapters.",
            min=1,
            max=60_000,
            show_default="room for --max-loras adapters of --max-lora-rank",
            metavar="MIB",
        ),
    ] = None
    speculative_tokens: Annotated[
        int,
        flag(
            "speculative-tokens",
            "Draft tokens for each step of speculative decoding by n-gram lookup, up to 15.",
            min=0,
            max=15,
        ),
    ] = 0
    kernels: Annotated[
        Literal["auto", "avx512", "avx2", "portable", "reference"],
        flag("kernels", "The CPU's instruction set; reference is plain torch, which is slow."),
    ] = "auto"
    overlap: Annotated[
        bool, flag("overlap", "Schedule each step while the one before it runs.", switch=True)
    ] = True
    require_rdma: Annotated[
        bool, flag("require-rdma", "Refuse to serve unless KV can travel by RDMA.", switch=True)
    ] = False
    stall_timeout: Annotated[
        float,
        flag(
            "stall-timeout",
            "How long a step may make no progress before its worker counts as stalled.",
            min=1,
            metavar="SECONDS",
        ),
    ] = WorkerSettings.stall_timeout_s
    transfer_timeout: Annotated[
        float,
        flag(
            "transfer-timeout",
            "How long a KV transfer may take before the KV is recomputed.",
            min=0.1,
            metavar="SECONDS",
        ),
    ] = WorkerSettings.transfer_timeout_s
    lease_timeout: Annotated[
        float,
        flag(
            "lease-timeout",
            "How long a stream waits for its handoff before it goes on where it is.",
            min=0.1,
            metavar="SECONDS",
        ),
    ] = WorkerSettings.lease_timeout_s

    def num_ranks(self, role: str) -> int:
        of_role = self.prefill_tp if role == "prefill" else self.decode_tp
        return of_role or self.tensor_parallel_size or 1

    def threads_per_rank(self, num_ranks: int) -> int:
        """The threads of each of `num_ranks` ranks that share this host's cores."""
        return self.threads or max(1, (self.cores or host.cores()) // num_ranks)

    @property
    def wants_gpu(self) -> bool:
        if self.device == "auto":
            return self.kernels == "auto" and host.has_gpu()  # other kernels are for CPUs
        return self.device == "cuda"

    def for_fleet_of(self, router: "RouterFlags") -> "WorkerFlags":
        """The flags of that router's workers, which need memory for the adapters of its file."""
        return replace(self, enable_lora=True) if router.adapters else self

    def model_options(self, common: CommonFlags) -> ModelOptions:
        return ModelOptions(
            dtype=self.dtype,
            kv_dtype=self.kv_dtype,
            activation_dtype=self.activation_dtype,
            quantization=self.quantization,
            kv_cache_tokens=self.kv_cache_tokens,
            max_model_len=common.max_model_len,
            hf_overrides=common.hf_overrides,
            max_batch_tokens=self.max_batch_tokens,
            max_num_seqs=self.max_num_seqs,
            kernels=self.kernels,
            device=self.device,
            numerics=self.numerics,
            enable_expert_parallel=self.enable_expert_parallel,
            gpu_memory_utilization=self.gpu_memory_utilization,
            enable_lora=self.enable_lora or bool(common.lora_modules),
            max_loras=self.max_loras,
            max_lora_rank=self.max_lora_rank,
            lora_cache_mib=self.lora_cache_mib,
        )


@dataclass(frozen=True)
class RouterFlags:
    placement: Annotated[
        Placement,
        flag(
            "placement",
            "With split, every request moves from a prefill to a decode worker; with adaptive, "
            "only those that gain by it.",
        ),
    ] = Placement.ADAPTIVE
    chat_template: Annotated[
        str | None,
        flag(
            "chat-template",
            "A Jinja chat template, or a file that holds one.",
            metavar="TEMPLATE",
            show_default="the model's",
        ),
    ] = None
    tool_call_parser: Annotated[
        str, parser_flag("tool-call-parser", "writes tool calls", TOOL_PARSERS)
    ] = "auto"
    reasoning_parser: Annotated[
        str, parser_flag("reasoning-parser", "marks its reasoning", REASONING_PARSERS)
    ] = "auto"
    default_chat_template_kwargs: Annotated[
        str | None,
        json_flag("default-chat-template-kwargs", "Defaults for a request's chat_template_kwargs."),
    ] = None
    generation_config: Annotated[
        str,
        flag(
            "generation-config",
            "Where sampling defaults come from: auto for the model's, vllm for none, or a folder.",
            metavar="SOURCE",
        ),
    ] = "auto"
    override_generation_config: Annotated[
        str | None,
        json_flag(
            "override-generation-config",
            "Sampling defaults that replace those of --generation-config.",
        ),
    ] = None
    enable_prefix_caching: Annotated[
        bool, flag("enable-prefix-caching", "Let requests reuse each other's KV.", switch=True)
    ] = True
    prefix_fetch: Annotated[
        bool,
        flag("prefix-fetch", "Let workers fetch cached prefixes from each other.", switch=True),
    ] = True
    audit_rate: Annotated[
        float,
        flag(
            "audit-rate",
            "The share of requests, from 0 to 1, that are computed twice to find corrupted KV.",
            min=0,
            max=1,
            metavar="SHARE",
        ),
    ] = 0
    return_tokens_as_token_ids: Annotated[
        bool,
        flag(
            "return-tokens-as-token-ids", "Name the tokens in logprobs by their ids.", switch=True
        ),
    ] = False
    enable_force_include_usage: Annotated[
        bool,
        flag(
            "enable-force-include-usage", "Put the usage in every chunk of a stream.", switch=True
        ),
    ] = False
    metrics_on_api_port: Annotated[
        bool,
        flag(
            "metrics-on-api-port",
            "Serve vLLM's metrics on the API's port too, with no key.",
            switch=True,
        ),
    ] = False
    root_path: Annotated[
        str | None,
        flag("root-path", "A prefix that a proxy leaves on the API's paths.", metavar="PATH"),
    ] = None
    api_key: Annotated[
        list[str] | None,
        flag(
            "api-key",
            "A request needs one of these keys as its bearer token.",
            callback=read_values,
            metavar="KEY",
        ),
    ] = field(default=None, repr=False)
    tenants: Annotated[
        str | None,
        flag(
            "tenants",
            "A YAML file of tenants, each with its keys and limits. Edits apply without a restart.",
            metavar="FILE",
        ),
    ] = None
    adapters: Annotated[
        str | None,
        flag(
            "adapters",
            "A YAML file of LoRA adapters. Edits apply without a restart.",
            metavar="FILE",
        ),
    ] = None
    store: Annotated[
        str | None,
        flag(
            "store",
            "The database for stored responses, as sqlite:///FILE or "
            "postgresql://USER@HOST/DATABASE.",
            metavar="URL",
            show_default="under serve a private one in memory, and otherwise none",
        ),
    ] = field(default=None, repr=False)
    store_retention_days: Annotated[
        float,
        flag(
            "store-retention-days",
            "How long a response is kept.",
            min=1e-6,
            max=36500,
            metavar="DAYS",
        ),
    ] = StoreSettings.retention_s / DAY_S
    store_max_response_mib: Annotated[
        int,
        flag(
            "store-max-response-mib",
            "The largest response that is stored.",
            min=1,
            max=256,
            metavar="MIB",
        ),
    ] = StoreSettings.max_response_bytes >> 20
    store_max_tenant_mib: Annotated[
        int | None,
        flag(
            "store-max-tenant-mib",
            "The most that each tenant may store.",
            min=1,
            show_default="no limit",
            metavar="MIB",
        ),
    ] = None
    allowed_origins: Annotated[
        list[str] | None,
        flag(
            "allowed-origins",
            "Origins whose web pages may call the API (CORS), or * for all.",
            callback=read_origins,
            metavar="ORIGIN",
        ),
    ] = None
    timeout_keep_alive: Annotated[
        float,
        flag(
            "timeout-keep-alive",
            "How long an idle HTTP connection stays open.",
            min=0,
            max=10**6,
            metavar="SECONDS",
        ),
    ] = RouterSettings.keep_alive_s
    otlp_endpoint: Annotated[
        str | None,
        flag(
            "otlp-endpoint",
            "Send traces to this OpenTelemetry collector, over HTTP.",
            metavar="URL",
        ),
    ] = None
    max_sequences: Annotated[
        int,
        flag(
            "max-sequences",
            "The most running and queued sequences of a router. Further requests get status 429.",
            min=1,
        ),
    ] = RouterSettings.max_sequences
    max_queue_wait: Annotated[
        float,
        flag(
            "max-queue-wait",
            "A request that would queue for longer gets status 429.",
            min=0,
            metavar="SECONDS",
        ),
    ] = RouterSettings.max_queue_wait_s
    worker_timeout: Annotated[
        float,
        flag(
            "worker-timeout",
            "How long a stream waits for a worker when none is left.",
            min=0,
            metavar="SECONDS",
        ),
    ] = RouterSettings.worker_timeout_s
