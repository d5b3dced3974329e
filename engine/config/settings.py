"""The engine's settings. Each is a keyword of `Engine` and a flag of the command line."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine.config.values import parse_size
from engine.validation import checked
from tiers.remote.url import without_credentials

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Size = str | Annotated[int, Meta(ge=0)]


def about(group: str, description: str, value: str | None = None) -> Meta:
    """A flag's heading and line in `--help`, and the word that stands for its value there."""
    return Meta(title=group, description=description, extra={"metavar": value} if value else {})


class EplbConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    num_redundant_experts: Annotated[int, Meta(ge=1, le=2**15)] | None = None
    """In each layer, over all its ranks. By default one for each."""
    step_interval: Count = 3000


Endpoint = Annotated[str, Meta(pattern=r"^(tcp://.+:\d+|ipc://.+)$")]


class KVEventsConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """vLLM's fields. We have no queue for `max_queue_size` to bound."""

    enable_kv_cache_events: bool = True
    publisher: Literal["zmq"] = "zmq"
    endpoint: Endpoint = "tcp://*:5557"
    replay_endpoint: Endpoint | None = None
    topic: str = ""
    buffer_steps: Annotated[int, Meta(ge=1, le=10**7)] = 10_000
    hwm: Count = 100_000
    max_queue_size: Count = 100_000


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str

    tokenizer: Annotated[
        str | None,
        about("model", "hub id or folder of the tokenizer (default: the model's)", "NAME"),
    ] = None
    revision: Annotated[
        str | None, about("model", "the branch, tag or commit of a model on the hub", "NAME")
    ] = None
    download_dir: Annotated[
        str | None, about("model", "where to keep downloads (default: the hub's cache)", "DIR")
    ] = None
    seed: Annotated[
        int | None, about("model", "seeds the requests that bring no seed (default: random)")
    ] = None
    chat_template: Annotated[
        str | None,
        about("model", "a Jinja chat template or its file (default: the tokenizer's)", "TEMPLATE"),
    ] = None
    tool_call_parser: Annotated[
        str | None,
        about("model", "the format of tool calls (default: from the chat template)", "NAME"),
    ] = None
    reasoning_parser: Annotated[
        str | None,
        about("model", "the format of reasoning (default: from the chat template)", "NAME"),
    ] = None
    trust_remote_code: Annotated[
        bool, about("model", "let the tokenizer and the model run code from its folder")
    ] = False
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        about("model", "type of the weights; float32 widens the KV cache too"),
    ] = "auto"
    max_model_len: Annotated[
        Count | None, about("model", "most tokens in a prompt and its reply (default: the model's)")
    ] = None
    load_format: Annotated[
        Literal["auto", "dummy", "none"],
        about("model", "dummy makes random weights, and none waits for an update to bring them"),
    ] = "auto"
    hf_overrides: Annotated[
        dict[str, Any] | None, about("model", "JSON that is merged into the model's config")
    ] = None
    model_impl: Annotated[
        Literal["auto", "native", "transformers"],
        about("model", "which model code to run; auto prefers kvtier's own"),
    ] = "auto"

    page_size: Annotated[Literal[16, 32, 64, 128, 256], about("cache", "tokens in a page")] = 16
    device_cache_tokens: Annotated[
        Count | None, about("cache", "tokens that the device holds (default: from free memory)")
    ] = None
    host_cache: Annotated[
        Size | None,
        about("cache", "size of the host tier; 0 turns it off (default: from free memory)", "SIZE"),
    ] = None
    disk_cache: Annotated[
        Size | None,
        about(
            "cache",
            "size of the disk tier, which its folder keeps for later runs; 0 turns it off "
            "(default: from free space)",
            "SIZE",
        ),
    ] = None
    disk_cache_dir: Annotated[
        str | None,
        about("cache", "folder of the disk tier (default: ~/.cache/kvtier/pages)", "DIR"),
    ] = None
    remote_cache: Annotated[
        str | None,
        about("cache", "a store that servers share: valkey://, redis://, s3:// or file://", "URL"),
    ] = None
    remote_cache_ttl: Annotated[
        Count, about("cache", "how long that store keeps a page that is not used", "SECONDS")
    ] = 86400
    cache_key_file: Annotated[
        str | None, about("cache", "a secret that encrypts the pages that leave memory", "FILE")
    ] = None

    quantization: Annotated[
        str | None,
        about(
            "speed",
            "quantize the weights as they load: int8, int8-group, int4-mixed, int4, fp8, "
            "fp8-block, or a JSON file that mixes them",
            "TYPE",
        ),
    ] = None
    quantize_activations: Annotated[
        bool, about("speed", "on a GPU, round the inputs of int8 and fp8 weights to 8 bits too")
    ] = False
    kv_cache_dtype: Annotated[
        Literal["auto", "int8", "int4", "fp8"], about("speed", "type of keys and values in pages")
    ] = "auto"
    speculate: Annotated[
        str,
        about(
            "speed",
            "speculative decoding: auto, off, ngram, mtp, a draft model or an EAGLE-3 head",
            "DRAFTER",
        ),
    ] = "auto"
    speculate_quantization: Annotated[
        str | None, about("speed", "as --quantization, for the draft model or head", "TYPE")
    ] = None
    disable_cascade_attn: Annotated[
        bool, about("speed", "read a shared prefix once for each request, not once for all")
    ] = False

    dllm_block_length: Annotated[
        Count | None, about("block diffusion", "tokens in a block (default: the model's, or 4)")
    ] = None
    dllm_denoising_steps: Annotated[
        Count | None, about("block diffusion", "most passes over a block (default: its length)")
    ] = None
    dllm_confidence_threshold: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        about("block diffusion", "unmask tokens above this probability (default: 0.85)", "P"),
    ] = None
    dllm_unmasking_strategy: Annotated[
        Literal["low_confidence_dynamic", "low_confidence_static", "sequential"] | None,
        about(
            "block diffusion",
            "low_confidence_dynamic (the default), low_confidence_static or sequential",
            "NAME",
        ),
    ] = None

    device: Annotated[str, about("device", "auto, cpu, cuda or cuda:N")] = "auto"
    kernels: Annotated[
        Literal["auto", "reference", "cpu", "cuda"],
        about("device", "kernel backend; reference is plain torch, for checking the others"),
    ] = "auto"
    attention_backend: Annotated[
        Literal["triton", "flashinfer", "flash-attn"],
        about("device", "GPU attention kernels; all but triton need --no-deterministic"),
    ] = "triton"
    deterministic: Annotated[
        bool, about("device", "on a GPU, give a request the same bits in any batch, cached or not")
    ] = True
    enforce_eager: Annotated[bool, about("device", "do not capture decode steps as graphs")] = False
    compile: Annotated[
        bool, about("device", "use torch.compile; only for models that run transformers' code")
    ] = False
    gpu_memory_utilization: Annotated[
        float, about("device", "share of the GPU's memory to use", "SHARE"), Meta(gt=0, le=1)
    ] = 0.9

    max_num_seqs: Annotated[
        Count | None, about("batching", "most requests that run at once (default: 64, GPU 256)")
    ] = None
    max_num_batched_tokens: Annotated[
        Count | None, about("batching", "most tokens in one step (default: 512, GPU 8192)")
    ] = None
    max_queued: Annotated[Count, about("batching", "most requests that wait for a turn")] = 4096
    max_queued_tokens: Annotated[
        Count, about("batching", "most prompt tokens that wait for their first output")
    ] = 1 << 23
    step_timeout: Annotated[
        float,
        about("batching", "seconds without progress before the core is restarted", "SECONDS"),
        Meta(gt=0),
    ] = 120.0

    otlp_traces_endpoint: Annotated[
        str | None, about("metrics", "an OpenTelemetry collector to send traces to", "URL")
    ] = None
    kv_events_config: Annotated[
        dict[str, Any] | None, about("metrics", "where to publish vLLM's KV events, for a router")
    ] = None

    language_model_only: Annotated[
        bool, about("multimodal", "do not load the vision or audio tower, and refuse its input")
    ] = False
    allowed_media_domains: Annotated[
        list[str],
        about("multimodal", "hosts to fetch images and audio from (default: none)", "HOST"),
    ] = msgspec.field(default_factory=list)
    image_cache: Annotated[
        Size, about("multimodal", "size of the cache of image and audio embeddings", "SIZE")
    ] = "256MiB"
    mm_encoder_quantization: Annotated[
        Literal["int8", "int4", "fp8"] | None,
        about("multimodal", "quantize the vision or audio tower"),
    ] = None
    mm_encoder_device: Annotated[
        Annotated[str, Meta(pattern=r"^(cpu|cuda(:(0|[1-9]\d?))?)$")] | None,
        about("multimodal", "cpu or cuda:N for the tower (default: the model's)", "DEVICE"),
    ] = None
    mm_encoder_tp_mode: Annotated[
        Literal["first", "data"],
        about("multimodal", "with --tp or --pp, run the tower on the first rank, or on all (data)"),
    ] = "first"

    lora_modules: Annotated[list[str], about("adapters", "PEFT adapters to serve", "NAME=PATH")] = (
        msgspec.field(default_factory=list)
    )
    max_loras: Annotated[
        int, about("adapters", "most LoRA adapters on the device at once"), Meta(ge=1, le=256)
    ] = 8

    tp: Annotated[
        int,
        about("parallel", "tensor parallelism: devices that share each layer"),
        Meta(ge=1, le=256),
    ] = 1
    pp: Annotated[
        int, about("parallel", "pipeline parallelism: the number of stages"), Meta(ge=1, le=256)
    ] = 1
    pp_buffer_stages: Annotated[
        int,
        about("parallel", "extra batches in the pipeline, to keep its first stage busy"),
        Meta(ge=0, le=16),
    ] = 0
    cp: Annotated[
        Literal[1, 2, 4, 8, 16],
        about("parallel", "context parallelism: split each sequence's KV over N of --tp's devices"),
    ] = 1
    enable_sequence_parallel: Annotated[
        bool, about("parallel", "in large steps, overlap --tp's communication with compute")
    ] = False
    enable_dp_attention: Annotated[
        bool,
        about("parallel", "give each --tp device its own requests, and share only the experts"),
    ] = False
    enable_microbatch: Annotated[
        bool, about("parallel", "with --enable-dp-attention, overlap its all-to-alls with compute")
    ] = False
    overlap_min_tokens: Annotated[
        Count | None, about("parallel", "overlap only in steps of N tokens or more (default: 128)")
    ] = None
    enable_expert_parallel: Annotated[
        bool, about("parallel", "give each --tp device whole experts, not a slice of every one")
    ] = False
    expert_placement: Annotated[
        str | None,
        about("parallel", "a JSON file of the experts that each device has copies of", "FILE"),
    ] = None
    enable_eplb: Annotated[
        bool, about("parallel", "copy busy experts to other devices while serving")
    ] = False
    eplb_config: Annotated[
        dict[str, Any] | None,
        about("parallel", "tunes --enable-eplb, by num_redundant_experts and step_interval"),
    ] = None

    dp: Annotated[
        int, about("replicas", "data parallelism: replicas of the model"), Meta(ge=1, le=1024)
    ] = 1
    prefill_replicas: Annotated[
        int, about("replicas", "replicas that only prefill, while the others decode"), Meta(ge=0)
    ] = 0
    routing: Annotated[
        Literal["prefix", "round-robin", "least-loaded"],
        about("replicas", "how a request's replica is chosen"),
    ] = "prefix"
    disable_peer_fetch: Annotated[
        bool, about("replicas", "recompute a prefix that only another replica has")
    ] = False
    peer_transport: Annotated[
        Literal["auto", "nixl", "socket"],
        about(
            "replicas",
            "how pages move between replicas; auto is nixl on Ray if $UCX_NET_DEVICES is set",
        ),
    ] = "auto"
    distributed_executor_backend: Annotated[
        Literal["mp", "ray"], about("replicas", "run on this machine, or on a running Ray cluster")
    ] = "mp"
    replica_group: Annotated[
        str | None,
        about("replicas", "on Ray, servers that give one name share their replicas", "NAME"),
    ] = None
    replica_cpus: Annotated[
        Count | None, about("replicas", "on Ray, the CPUs to reserve for each device (default: 1)")
    ] = None

    def shown(self) -> dict[str, Any]:
        """The settings as they may be printed, without credentials."""
        public = without_credentials(self.remote_cache)
        return msgspec.structs.asdict(self) | {"remote_cache": public}

    def __repr__(self) -> str:
        return f"EngineConfig({', '.join(f'{k}={v!r}' for k, v in self.shown().items())})"

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return list(self.shown().items())

    @property
    def replicated(self) -> bool:
        return self.dp > 1 or self.distributed_executor_backend == "ray"

    @property
    def devices_per_replica(self) -> int:
        return self.tp * self.pp

    @property
    def pipeline_depth(self) -> int:
        """How many batches take turns in the pipeline."""
        return self.pp + self.pp_buffer_stages

    @property
    def min_overlapped_tokens(self) -> int:
        return self.overlap_min_tokens or 128

    @property
    def native_only_settings(self) -> list[str]:
        """The ways to split a model that are in use, and that only native models have."""
        names = ["enable_sequence_parallel", "enable_dp_attention"]
        return ["cp"] * (self.cp > 1) + [name for name in names if getattr(self, name)]

    @property
    def eplb(self) -> EplbConfig | None:
        return checked(self.eplb_config or {}, EplbConfig) if self.enable_eplb else None

    @property
    def kv_events(self) -> KVEventsConfig | None:
        events = checked(self.kv_events_config or {}, KVEventsConfig)
        return (
            events if self.kv_events_config is not None and events.enable_kv_cache_events else None
        )

    @property
    def has_peers(self) -> bool:
        """Whether pages move between replicas."""
        if self.enable_dp_attention:  # a rank would not know which of a peer's ranks to ask
            return False
        return self.replicated and bool(self.prefill_replicas or not self.disable_peer_fetch)

    @property
    def host_bytes(self) -> int | None:
        return None if self.host_cache is None else parse_size("host_cache", self.host_cache)

    @property
    def image_bytes(self) -> int:
        return parse_size("image_cache", self.image_cache)

    @property
    def disk_bytes(self) -> int | None:
        return None if self.disk_cache is None else parse_size("disk_cache", self.disk_cache)

    @property
    def has_disk(self) -> bool:
        return self.disk_bytes != 0
