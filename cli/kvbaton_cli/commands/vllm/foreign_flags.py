"""The flags of vLLM that kvbaton does not have, and what it does when it is given one."""

from enum import Enum, auto
from typing import NamedTuple

from kvbaton_cli.commands.command_line import Takes


class Verdict(Enum):
    ALWAYS_ON = auto()  # accepted in silence
    NO_EFFECT = auto()  # accepted with a note, since replies are the same without it
    REFUSED = auto()  # an error, since going on would serve something else than was asked for


class ForeignFlag(NamedTuple):
    verdict: Verdict
    takes: Takes
    explanation: str  # why it has no effect, or what to use instead
    honoured_values: tuple[str, ...]  # with one of these it asks for what kvbaton does anyway


def _flags(
    verdict: Verdict, names: str, explanation: str = "", honoured: str = ""
) -> dict[str, ForeignFlag]:
    """A name ends in "=" if its flag takes a value, and in "+" if it takes several."""
    takes = {"=": Takes.ONE_UNLESS_FLAG, "+": Takes.SEVERAL}
    return {
        f"--{name.rstrip('=+')}": ForeignFlag(
            verdict, takes.get(name[-1], Takes.NOTHING), explanation, tuple(honoured.split())
        )
        for name in names.split()
    }


def _no_effect(names: str, reason: str, honoured: str = "") -> dict[str, ForeignFlag]:
    return _flags(Verdict.NO_EFFECT, names, reason, honoured)


def _refused(names: str, advice: str, honoured: str = "") -> dict[str, ForeignFlag]:
    return _flags(Verdict.REFUSED, names, advice, honoured)


FOREIGN_FLAGS: dict[str, ForeignFlag] = {
    **_flags(
        Verdict.ALWAYS_ON,
        """
        enable-auto-tool-choice enable-chunked-prefill enable-prefix-caching enable-reasoning
        enable-prompt-tokens-details enable-request-id-headers language-model-only
        disable-fastapi-docs disable-log-stats
        """,
    ),
    **_no_effect("trust-remote-code code-revision=", "kvbaton runs no code from a checkpoint"),
    **_no_effect(
        """
        enforce-eager compilation-config= optimization-level= cudagraph-capture-sizes+
        max-cudagraph-capture-size= cuda-graph-sizes+ max-seq-len-to-capture= performance-mode=
        attention-backend= attention-config= moe-backend= linear-backend= kernel-config=
        all2all-backend= enable-flashinfer-autotune disable-cascade-attn disable-custom-all-reduce
        enable-dbo enable-eplb eplb-config= fully-sharded-loras numa-bind
        mamba-backend= mamba-ssu-algorithm= gdn-prefill-backend=
        """,
        "kvbaton chooses its own kernels and CUDA graphs",
    ),
    **_no_effect(
        """
        long-prefill-token-threshold= max-num-partial-prefills= max-long-partial-prefills=
        num-scheduler-steps=
        """,
        "prefill chunks are sized by --token-gap-target and --max-num-batched-tokens",
    ),
    **_no_effect("scheduling-policy=", "a request's priority always counts", "priority"),
    **_no_effect("block-size=", "a block always holds 16 tokens", "16"),
    **_no_effect(
        """
        prefix-caching-hash-algo= disable-hybrid-kv-cache-manager mamba-cache-mode=
        mamba-block-size= enable-mamba-shared-prefix-checkpoint
        """,
        "the KV cache has one design",
    ),
    **_no_effect(
        "mamba-cache-dtype= mamba-ssm-cache-dtype=",
        "recurrent state is always float32",
        "auto float32",
    ),
    **_no_effect(
        "enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds=",
        "recurrent state is always float32",
    ),
    **_no_effect(
        "swap-space=",
        "a preempted sequence is not swapped out; --kv-host-gib keeps prefixes in host memory",
        "0",
    ),
    **_no_effect("max-cpu-loras=", "routers keep every adapter, and workers fetch them from there"),
    **_no_effect("seed=", "give each request its own seed, which then fixes its tokens"),
    **_no_effect("stream-interval=", "each token is sent at once", "1"),
    **_no_effect(
        "api-server-count= renderer-num-workers=", "for more, run several `kvbaton router`", "1"
    ),
    **_no_effect(
        """
        limit-mm-per-prompt= mm-encoder-tp-mode= mm-encoder-attn-backend= mm-processor-cache-gb=
        mm-processor-cache-type= mm-processor-kwargs= media-io-kwargs= allowed-local-media-path=
        skip-mm-profiling disable-chunked-mm-input
        """,
        "kvbaton serves only the text model, and refuses requests with images or audio",
    ),
    **_no_effect(
        "tokenizer-mode= config-format=",
        "kvbaton reads the files that transformers reads",
        "auto hf",
    ),
    **_no_effect(
        "safetensors-load-strategy= max-parallel-loading-workers= use-tqdm-on-load",
        "kvbaton has one loader",
    ),
    **_no_effect(
        "chat-template-content-format=", "a template gets each message as a string", "auto string"
    ),
    **_no_effect(
        "structured-outputs-config= guided-decoding-backend=",
        "llguidance enforces all structured outputs",
        "auto guidance",
    ),
    **_no_effect(
        """
        enable-log-requests enable-log-outputs max-log-len= disable-uvicorn-access-log
        uvicorn-log-level= disable-access-log-for-endpoints=
        """,
        "each request gets one log line, without its text; see --log-level",
    ),
    **_no_effect(
        "allowed-methods= allowed-headers=",
        "an origin in --allowed-origins may use every method and header",
        '["*"]',
    ),
    **_refused(
        "pipeline-parallel-size= decode-context-parallel-size= prefill-context-parallel-size=",
        "use --tensor-parallel-size, and --ray-address if the ranks span hosts",
        "1",
    ),
    **_refused("distributed-executor-backend=", "to run ranks on Ray, use --ray-address", "mp uni"),
    **_refused("nnodes=", "for ranks on several hosts, use --ray-address", "1"),
    **_refused(
        "node-rank= master-addr= master-port= headless",
        "for ranks on several hosts, use --ray-address",
    ),
    **_refused(
        """
        data-parallel-size-local= data-parallel-address= data-parallel-rpc-port=
        data-parallel-rank= data-parallel-start-rank= data-parallel-backend=
        data-parallel-hybrid-lb data-parallel-external-lb
        """,
        "run `kvbaton decode --role mixed` on each host, and one `kvbaton router` in front",
    ),
    **_refused(
        "data-parallel-size=",
        "start more workers: in the chart, raise the replicas of a role",
        "1",
    ),
    **_refused(
        "kv-transfer-config= kv-events-config=",
        "leave it out: prefill and decode workers exchange KV over NIXL by themselves. "
        "`serve --prefill N --decode M` sets their numbers. "
        "To offload KV, use --kv-host-gib or --kv-offload-dir",
    ),
    **_refused(
        "kv-cache-memory-bytes= num-gpu-blocks-override=",
        "use --kv-cache-tokens; `kvbaton plan` shows the memory that it takes",
    ),
    **_refused(
        "kv-offloading-backend=",
        "leave it out: --kv-host-gib keeps prefixes in host memory, and --kv-offload-dir on a disk",
        "native",
    ),
    **_refused(
        "cpu-offload-gb=",
        "the weights must fit: use a quantised checkpoint, or --tensor-parallel-size",
        "0",
    ),
    **_refused(
        "calculate-kv-scales", "leave it out: an fp8 cache uses the checkpoint's scales, or else 1"
    ),
    **_refused("quantization-config=", "serve a quantised checkpoint, or use --quantization int8"),
    **_refused(
        "load-format=",
        "leave it out, and give a folder or a hub name that has safetensors weights",
        "auto safetensors hf mistral fastsafetensors instanttensor runai_streamer",
    ),
    **_refused(
        "model-loader-extra-config=",
        "leave it out, and give a folder or a hub name that has safetensors weights",
    ),
    **_refused(
        "tokenizer= tokenizer-revision= hf-config-path= skip-tokenizer-init",
        "put the tokenizer and config.json in one folder with the weights, and serve that",
    ),
    **_refused(
        "runner= task= convert=",
        "kvbaton only generates text; keep vLLM for embeddings, scores and classes",
        "auto generate none",
    ),
    **_refused("model-impl=", "leave it out: docs/models.md lists the families", "auto vllm"),
    **_refused("disable-sliding-window", "use --max-model-len to keep sequences within the window"),
    **_refused(
        "spec-method= spec-model= speculative-model=",
        "use --speculative-tokens N, which drafts by n-gram lookup",
        "ngram",
    ),
    **_refused(
        "max-logprobs=",
        "leave it out: a request may have 20 top logprobs",
        " ".join(map(str, range(21))),
    ),
    **_refused(
        "logprobs-mode=", "leave it out: logprobs are those of the raw logits", "raw_logprobs"
    ),
    **_refused("response-role=", "leave it out: replies have the role assistant", "assistant"),
    **_refused(
        "max-num-queued-reqs= max-num-queued-tokens=", "use --max-sequences and --max-queue-wait"
    ),
    **_refused(
        "ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs= ssl-ciphers= enable-ssl-refresh",
        "end TLS in a proxy in front, such as the chart's Ingress",
    ),
    **_refused("uds= grpc grpc-port=", "use HTTP, with --host and --port"),
    **_refused(
        "allow-credentials", "leave it out, and let pages send the API key as a bearer token"
    ),
    **_refused(
        "otlp-traces-endpoint= collect-detailed-traces=",
        "use --otlp-endpoint, with the collector's HTTP port (4318)",
    ),
    **_refused(
        "middleware= logits-processors= worker-cls= worker-extension-cls= scheduler-cls=",
        "kvbaton loads no plug-ins; a proxy, logit_bias or a grammar may do the same",
    ),
    **_refused(
        "tool-parser-plugin= reasoning-parser-plugin=",
        "leave it out: --tool-call-parser and --reasoning-parser name the built-in formats",
        # The parsers that Nemotron's checkpoints bring along are built in.
        "nano_v3_reasoning_parser.py super_v3_reasoning_parser.py "
        "nemotron_toolcall_parser_no_streaming.py",
    ),
    **_refused("tool-server=", "let the client run the tools"),
    **_refused(
        "exclude-tools-when-tool-choice-none", "leave the tools out of those requests instead"
    ),
    **_refused("trust-request-chat-template", "use --chat-template"),
    **_refused("enable-prompt-embeds", "send a text or token ids as the prompt"),
    **_refused("enable-sleep-mode", "to free a GPU, use `kvbaton drain`, or scale a role down"),
}
