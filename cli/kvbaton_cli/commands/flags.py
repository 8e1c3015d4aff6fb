"""The flags that several commands share. Each flag also reads KVBATON_<FLAG>."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import typer

from kvbaton import host
from kvbaton.models.memory_plan import ModelOptions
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
from kvbaton_cli.commands.list_flags import MODEL_VARIABLE, read_values
from kvbaton_cli.runtime import logs
from kvbaton_router.settings import RouterSettings
from kvbaton_router.store.settings import DAY_S, StoreSettings
from kvbaton_router.supervision.placement import Placement
from kvbaton_router.text.tool_formats.registry import REASONING_PARSERS, TOOL_PARSERS

Dtype = Literal["auto", "bfloat16", "float16", "float32"]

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
    """The flags of both routers and workers. A field's name is its variable's, so it is public."""

    revision: Annotated[str | None, flag("revision", "A branch, tag or commit on the hub.")] = None
    served_model_name: Annotated[
        list[str] | None,
        flag(
            "served-model-name",
            "The model's names in the API. Replies carry the first.",
            show_default="MODEL",
            callback=read_values,
        ),
    ] = None
    max_model_len: Annotated[
        int | None, tokens_flag("max-model-len", "Lowers the model's context length.", minimum=2)
    ] = None
    hf_overrides: Annotated[
        str | None, json_flag("hf-overrides", "Values that replace those of config.json.")
    ] = None
    lora_modules: Annotated[
        list[str] | None,
        flag(
            "lora-modules",
            "NAME=PATH of peft adapters, which a request's model chooses.",
            callback=read_values,
        ),
    ] = None
    drain_timeout: Annotated[
        float, flag("drain-timeout", "Seconds that a drain may take.", min=0)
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
            "Tokens of KV that each worker holds.",
            minimum=1,
            show_default="what fits; on a CPU up to 32768, or the context if that is more",
        ),
    ] = None
    kv_host_gib: Annotated[
        float,
        flag(
            "kv-host-gib",
            "Host memory in which each worker keeps prefixes.",
            vllm_name="kv-offloading-size",
            min=0,
            max=10**5,
        ),
    ] = 0
    kv_offload_dir: Annotated[
        str | None,
        flag("kv-offload-dir", "A folder in which prefixes are kept. Workers may share it."),
    ] = None
    kv_offload_gib: Annotated[
        float,
        flag("kv-offload-gib", "The most that the folder holds.", min=1e-6, max=10**7),
    ] = 16
    max_batch_tokens: Annotated[
        int | None,
        tokens_flag(
            "max-batch-tokens",
            "The token budget of one step.",
            vllm_name="max-num-batched-tokens",
            minimum=1,
            show_default="512; on a GPU 4096",
        ),
    ] = None
    max_num_seqs: Annotated[
        int, flag("max-num-seqs", "Sequences that each worker runs at once.", min=1, max=4096)
    ] = ModelOptions.max_num_seqs
    threads: Annotated[
        int | None,
        flag(
            "threads",
            "CPU threads of a rank.",
            min=1,
            max=1024,
            show_default="its share of cores, and under serve the idle ones too",
        ),
    ] = None
    cores: Annotated[
        int | None,
        flag("cores", "CPU cores to divide among the ranks.", min=1, show_default="the host's"),
    ] = None
    tensor_parallel_size: Annotated[
        int | None,
        flag("tensor-parallel-size", "Ranks of each worker.", min=1, max=256, show_default="1"),
    ] = None
    prefill_tp: Annotated[
        int | None,
        flag("prefill-tp", "Ranks of each prefill worker instead.", min=1, max=256),
    ] = None
    decode_tp: Annotated[
        int | None,
        flag("decode-tp", "Ranks of each decode or mixed worker instead.", min=1, max=256),
    ] = None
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
        Literal["auto", "bfloat16", "float16", "float32", "fp8"],
        flag(
            "kv-dtype",
            "The KV cache's type; auto is float16 beside 16-bit weights.",
            vllm_name="kv-cache-dtype",
        ),
    ] = "auto"
    activation_dtype: Annotated[
        Dtype, flag("activation-dtype", "The type of matmul inputs; auto goes by the weights.")
    ] = "auto"
    quantization: Annotated[
        str,
        flag(
            "quantization",
            "int8 halves 16-bit weights. Quantised checkpoints need no flag.",
            callback=check_quantization,
            metavar="[none|int8]",
        ),
    ] = "none"
    enable_expert_parallel: Annotated[
        bool, flag("enable-expert-parallel", "Give each rank whole experts.", switch=True)
    ] = False
    enable_lora: Annotated[
        bool,
        flag(
            "enable-lora", "Set memory aside for adapters. A GPU takes none without.", switch=True
        ),
    ] = False
    max_loras: Annotated[
        int, flag("max-loras", "Adapters that each worker holds at once.", min=1, max=256)
    ] = ModelOptions.max_loras
    max_lora_rank: Annotated[
        int,
        flag("max-lora-rank", "The rank that memory is planned for.", min=1, max=1024),
    ] = ModelOptions.max_lora_rank
    lora_cache_mib: Annotated[
        int | None,
        flag(
            "lora-cache-mib",
            "Each rank's memory for adapters.",
            min=1,
            max=60_000,
            show_default="room for --max-loras of --max-lora-rank",
        ),
    ] = None
    speculative_tokens: Annotated[
        int,
        flag("speculative-tokens", "Draft tokens for each step, by n-gram lookup.", min=0, max=15),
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
        flag("placement", "split hands every request to decode; adaptive only where it pays."),
    ] = Placement.ADAPTIVE
    chat_template: Annotated[
        str | None, flag("chat-template", "A Jinja template, or its file, in place of the model's.")
    ] = None
    tool_call_parser: Annotated[
        str, parser_flag("tool-call-parser", "writes tool calls", TOOL_PARSERS)
    ] = "auto"
    reasoning_parser: Annotated[
        str, parser_flag("reasoning-parser", "marks its reasoning", REASONING_PARSERS)
    ] = "auto"
    default_chat_template_kwargs: Annotated[
        str | None,
        json_flag("default-chat-template-kwargs", "Defaults for chat_template_kwargs."),
    ] = None
    generation_config: Annotated[
        str,
        flag("generation-config", "Sampling defaults: the model's, none with vllm, or a folder's."),
    ] = "auto"
    override_generation_config: Annotated[
        str | None,
        json_flag("override-generation-config", "Sampling defaults that prevail over those."),
    ] = None
    enable_prefix_caching: Annotated[
        bool, flag("enable-prefix-caching", "Let requests reuse each other's KV.", switch=True)
    ] = True
    prefix_fetch: Annotated[
        bool, flag("prefix-fetch", "Let workers fetch prefixes from each other.", switch=True)
    ] = True
    audit_rate: Annotated[
        float,
        flag("audit-rate", "The share of requests that are computed twice.", min=0, max=1),
    ] = 0
    return_tokens_as_token_ids: Annotated[
        bool, flag("return-tokens-as-token-ids", "Logprobs name tokens by their ids.", switch=True)
    ] = False
    enable_force_include_usage: Annotated[
        bool, flag("enable-force-include-usage", "Every chunk has the usage.", switch=True)
    ] = False
    metrics_on_api_port: Annotated[
        bool,
        flag("metrics-on-api-port", "Serve vLLM's metrics there too, with no key.", switch=True),
    ] = False
    root_path: Annotated[
        str | None, flag("root-path", "A prefix that the API's paths may have, behind a proxy.")
    ] = None
    api_key: Annotated[
        list[str] | None, flag("api-key", "The bearer tokens for the API.", callback=read_values)
    ] = None
    tenants: Annotated[
        str | None,
        flag("tenants", "A YAML file of tenants, with keys and limits. Changes apply at once."),
    ] = None
    adapters: Annotated[
        str | None, flag("adapters", "A YAML file of peft adapters. Changes apply at once.")
    ] = None
    store: Annotated[
        str | None,
        flag(
            "store",
            "The database for stored responses: sqlite:///FILE or postgresql://...",
            metavar="URL",
            show_default="none; under serve a private one in memory",
        ),
    ] = field(default=None, repr=False)
    store_retention_days: Annotated[
        float, flag("store-retention-days", "Days that a response is kept.", min=1e-6, max=36500)
    ] = StoreSettings.retention_s / DAY_S
    store_max_response_mib: Annotated[
        int, flag("store-max-response-mib", "The largest response that is stored.", min=1, max=256)
    ] = StoreSettings.max_response_bytes >> 20
    store_max_tenant_mib: Annotated[
        int | None,
        flag("store-max-tenant-mib", "What each tenant may store.", min=1, show_default="no limit"),
    ] = None
    allowed_origins: Annotated[
        list[str] | None,
        flag(
            "allowed-origins", "Origins whose pages may call the API, or *.", callback=read_origins
        ),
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
