"""Every member of vLLM, transformers and torch that lorahost replaces. docs/new-vllm.md is held to this.

The replacements are beside the code that needs them: search for a row's name.
"""

from lorahost.engine.patch import Patch, Process

ROWS: list[Patch] = []


def _rows(process: Process, reason: str, owner: str, *names: str) -> list[Patch]:
    """One row for each of these members of `owner`, which is `module:` or `module:Class.`."""
    rows = [Patch(owner + name, process, reason) for name in names]
    ROWS.extend(rows)
    return rows


def _row(process: Process, reason: str, target: str, *, only_in: str | None = None) -> Patch:
    ROWS.append(row := Patch(target, process, reason, only_in))
    return row


def check_server_patches() -> None:
    """Fails at start-up for the patches that only a request or an adapter would apply."""
    for row in ROWS:
        if row.process == "server" and row.is_needed:
            row.check()


# Configuration
INSPECT_MODEL_CLASS = _row(
    "server",
    "A model's class is inspected in a new process, which imports everything again",
    "vllm.model_executor.models.registry:_run_in_subprocess",
)
VOCAB_SIZE = _row(
    "server",
    "Adapters' added tokens must pass vLLM's checks of token ids",
    "vllm.config.model_arch:ModelArchitectureConfig.vocab_size",
)
CPU_KV_CACHE_SIZE = _row(
    "server",
    "On a CPU the KV cache would take most of the machine",
    "vllm.config.cache:CacheConfig.kv_cache_memory_bytes",
)
CPU_WHOLE_IMAGES = _row(
    "server",
    "Where an image's tokens attend to each other they must share a step, which vLLM ensures only on GPUs",
    "vllm.config.scheduler:SchedulerConfig.disable_chunked_mm_input",
)

MODEL_HASH, HASHED_MODEL_PATH = _rows(
    "engine",
    "The compile cache's key holds the model's path, which differs from one server to the next",
    "vllm.config.model:ModelConfig.",
    "compute_hash",
    "model",
)
ENGINE_PHASES = _rows(
    "engine",
    "The longest phases of start-up would pass in silence",
    "vllm.v1.executor.abstract:Executor.",
    "determine_available_memory",
    "compile_or_warm_up_model",
)

# Requests and replies
LORA_INFO_GAUGE = _row(
    "server",
    "The gauge gets a new series for every combination of adapters that ever ran together",
    "vllm.v1.metrics.loggers:PrometheusStatLogger.gauge_lora_info",
)
COLLECTOR_PUT = _row(
    "server",
    "A stream that falls behind is merged without bound, and formatting it stops the event loop",
    "vllm.v1.engine.output_processor:RequestOutputCollector.put",
)
NEXT_ENGINE_OUTPUT = _row(
    "server",
    "Admission counts each step's tokens, and waiting steps are worked through without a pause",
    "vllm.v1.engine.core_client:AsyncMPClient.get_output_async",
)
ADD_SEQUENCE, ABORT_SEQUENCES = _rows(
    "server",
    "Each choice of a request waits at admission, as vLLM's own queue knows no tenants",
    "vllm.v1.engine.core_client:AsyncMPClient.",
    "add_request_async",
    "abort_requests_async",
)
CACHE_SALT, PRIORITY = _rows(
    "server",
    "Tenants would share a prefix cache, and a caller could go ahead of the others",
    "vllm.v1.engine:EngineCoreRequest.",
    "cache_salt",
    "priority",
)
SUBMIT_RENDERING = _row(
    "server",
    "The renderer's threads are first come, first served, so one tenant's prompts would hold up all",
    "concurrent.futures:Executor.submit",
)
RENDER_COMPLETION, TOKENIZE_PROMPTS = _rows(
    "server",
    "Handing a short prompt to a thread costs more than tokenising it",
    "vllm.renderers.base:BaseRenderer.",
    "render_cmpl_async",
    "tokenize_prompts_async",
)
TOKENIZE_PROMPT = _row(
    "server",
    "transformers takes several times as long around a short text as its tokenizer takes on it",
    "vllm.renderers.base:BaseRenderer._tokenize_prompt",
)
EOS_TOKEN = _row(
    "server",
    "transformers looks the token up anew for each request",
    "vllm.renderers.base:BaseRenderer.get_eos_token_id",
)
_COSTLY_TOKENS = "Each token of a stream passes through many objects and calls, and wakes its caller's task"
PROCESS_OUTPUTS = _row(
    "server", _COSTLY_TOKENS, "vllm.v1.engine.output_processor:OutputProcessor.process_outputs"
)
OUTPUT_DECODER = _row("server", _COSTLY_TOKENS, "vllm.v1.serial_utils:MsgpackDecoder.decoder")
_COSTLY_CHUNKS = "Each token of a plain stream is built and validated as several pydantic models"
COMPLETION_STREAM = _row(
    "server",
    _COSTLY_CHUNKS,
    "vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion.completion_stream_generator",
)
CHAT_STREAM = _row(
    "server",
    _COSTLY_CHUNKS,
    "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat.chat_completion_stream_generator",
)
_LARGE_REPLY = "A reply with many log-probs is built in the event loop"
COMPLETION_REPLY = _row(
    "server",
    _LARGE_REPLY,
    "vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion.request_output_to_completion_response",
)
CHAT_REPLY = _row(
    "server",
    _LARGE_REPLY,
    "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat.chat_completion_full_generator",
)
COMPLETION_LOGPROBS = _row(
    "server",
    _LARGE_REPLY,
    "vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion._create_completion_logprobs",
)
CHAT_LOGPROBS = _row(
    "server",
    _LARGE_REPLY,
    "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat._create_chat_logprobs",
)
OUTPUT_PROMPT_LOGPROBS = _row("server", _LARGE_REPLY, "vllm.outputs:RequestOutput.prompt_logprobs")
_EAGER_LOGPROBS = "Every log-prob is decoded and made an object in the task that handles all outputs"
LOGPROBS_PROCESSOR = _row("server", _EAGER_LOGPROBS, "vllm.v1.engine.output_processor:LogprobsProcessor")
SAMPLE_LOGPROBS, PROMPT_LOGPROBS = _rows(
    "server",
    _EAGER_LOGPROBS,
    "vllm.v1.engine.logprobs:LogprobsProcessor.",
    "_update_sample_logprobs",
    "_update_prompt_logprobs",
)
CHAT_RENDERING = _row(
    "server",
    "Rendering a chat fails with a plain TypeError on some bad messages, which elsewhere means a bug",
    "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat.render_chat_request",
)
CHAT_PREPROCESSING = _row(
    "server",
    "Each API has its own form for images, and vLLM would fetch and unpack them without limits",
    "vllm.renderers.online_renderer:OnlineRenderer.preprocess_chat",
)
RESPONSE_STORE = _row(
    "server",
    "Stored responses would never be freed, and any tenant could continue another's",
    "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses.enable_store",
)
INLINE_SYSTEM_PROBE, MERGE_INLINE_SYSTEM = _rows(
    "server",
    "An adapter's chat template would be tried in the event loop, outside the sandbox",
    "vllm.entrypoints.anthropic.serving:AnthropicServingMessages.",
    "_should_merge_inline_system",
    "_merge_inline_system",
)
MESSAGES_AS_CHAT = _row(
    "server",
    "The chat that a message becomes needs its grammar checked, and its refusal is no bug",
    "vllm.entrypoints.anthropic.serving:AnthropicServingMessages.create_chat_completion",
)
FORWARDED_TOKENS = _row(
    "server",
    "Token ids in a chat's `kv_transfer_params` reach the engine unchecked, whatever their type",
    "vllm.renderers.online_renderer:_reused_prompt_token_ids",
    only_in="0.31",
)
_OWN_SERVING = "Each request gets a copy of the OpenAI layer that runs its adapter and replies under its name"
SERVING_ENGINE, SERVING_MODELS = _rows(
    "server",
    _OWN_SERVING,
    "vllm.entrypoints.generate.base.serving:GenerateBaseServing.",
    "engine_client",
    "models",
)
SERVED_NAMES = _row(
    "server", _OWN_SERVING, "vllm.entrypoints.openai.models.serving:OpenAIServingModels.base_model_paths"
)

# Structured output
_GRAMMAR_CHECK = "A caller's grammar is parsed in the event loop, for as long as that takes"
INPUT_GRAMMAR_CHECK = _row(
    "server", _GRAMMAR_CHECK, "vllm.v1.engine.input_processor:InputProcessor.structured_outputs_config"
)
STRUCTURAL_TAG_CHECK = _row(
    "server", _GRAMMAR_CHECK, "vllm.entrypoints.generate.base.protocol:validate_structural_tag_payload"
)
GRAMMAR_BESIDE_TOOLS_CHECK = _row("server", _GRAMMAR_CHECK, "vllm.parser.abstract_parser:_xgrammar_supports")
GRAMMAR_INIT, GRAMMAR_BACKEND = _rows(
    "engine",
    "Grammars are compiled and matched in the engine's threads, where nothing can limit or stop them",
    "vllm.v1.structured_output:StructuredOutputManager.",
    "grammar_init",
    "backend",
)
_LATE_MASK = "Every step waits for the slowest token mask of its batch"
SCHEDULE, SCHEDULE_WAITING, GRAMMAR_BITMASK = _rows(
    "engine",
    _LATE_MASK,
    "vllm.v1.core.sched.scheduler:Scheduler.",
    "schedule",
    "_handle_blocked_waiting_request",
    "get_grammar_bitmask",
)
NEXT_ELIGIBLE_STEP = _row("engine", _LATE_MASK, "vllm.v1.request:Request.next_decode_eligible_step")

# An adapter's own tokenizer, stop tokens and chat template
_OWN_TOKENIZER = (
    "vLLM has one tokenizer and one set of stop tokens; an adapter with its own gets copies of these"
)
LLM_RENDERER, LLM_INPUT_PROCESSOR, LLM_OUTPUT_PROCESSOR = _rows(
    "server",
    _OWN_TOKENIZER,
    "vllm.v1.engine.async_llm:AsyncLLM.",
    "renderer",
    "input_processor",
    "output_processor",
)
INPUT_RENDERER, INPUT_STOP_TOKENS = _rows(
    "server",
    _OWN_TOKENIZER,
    "vllm.v1.engine.input_processor:InputProcessor.",
    "renderer",
    "generation_config_fields",
)
OUTPUT_TOKENIZER = _row("server", _OWN_TOKENIZER, "vllm.v1.engine.output_processor:OutputProcessor.tokenizer")
APPLY_CHAT_TEMPLATE = _row(
    "server",
    "An adapter's chat template would run in the thread that tokenises for everyone",
    "vllm.renderers.hf:HfRenderer._apply_chat_template_async",
)
RENDER_JINJA = _row(
    "server",
    "Nothing limits the time or memory of an adapter's chat template",
    "transformers.tokenization_utils_base:render_jinja_template",
)
_OUTLIVES = "The cache would keep an adapter's template or tokenizer after it is unloaded"
TEMPLATE_VARIABLES = _row("server", _OUTLIVES, "vllm.renderers.hf:_cached_resolve_chat_template_kwargs")
PROCESSOR_CACHE = _row("server", _OUTLIVES, "vllm.transformers_utils.processor:cached_get_processor")

# Adapters in the workers
LOAD_LORA_MODEL = _row(
    "engine",
    "vLLM's manager reads adapters in the engine's loop, and has no DoRA or saved layers",
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin.load_lora_model",
)
_PROMPT_LOGPROBS = "Prompt log-probs map one slot a request onto one row a token, which kills the engine"
PROMPT_LOGPROBS_V1 = _row(
    "engine", _PROMPT_LOGPROBS, "vllm.v1.worker.gpu_model_runner:GPUModelRunner._get_prompt_logprobs_dict"
)
PROMPT_LOGPROBS_V2 = _rows(
    "engine",
    _PROMPT_LOGPROBS,
    "vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker.",
    "compute_prompt_logprobs",
    "compute_prompt_token_id_logprobs",
)
_DRAFT_SLOTS = (
    "With draft tokens a request has several rows at the head, and they would get its neighbours' adapters"
)
DRAFT_ROWS_V2 = _row("engine", _DRAFT_SLOTS, "vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs")
DRAFT_SLOTS_V2 = _row("engine", _DRAFT_SLOTS, "vllm.v1.worker.gpu.lora_utils:LoraState.make_lora_inputs")
_DRAFT_NANS = "With draft tokens, one request's overflow would be reported for another"
DRAFT_NANS_V1 = _row(
    "engine", _DRAFT_NANS, "vllm.v1.worker.gpu_model_runner:GPUModelRunner._bookkeeping_sync"
)
DRAFT_NANS_V2 = _row("engine", _DRAFT_NANS, "vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample")
LINEAR_APPLY = _row(
    "engine",
    "DoRA, IA3 and biases scale and shift a layer's output by slot, and a CPU does the layer in one pass",
    "vllm.lora.layers.base_linear:BaseLinearLayerWithLoRA.apply",
)
LINEAR_SLICES = _rows(
    "engine",
    "A layer's pairs are laid out as its loader was traced, and on a CPU without padding",
    "vllm.lora.layers.replicated_linear:ReplicatedLinearWithLoRA.",
    "n_slices",
    "output_slices",
    "lora_a_stacked",
    "lora_b_stacked",
)
LORA_DEVICE = _row(
    "engine",
    "A layer's device is read from its weight, which some quantised layers have given to their kernel",
    "vllm.lora.layers.base_linear:_get_lora_device",
)
EXPERTS_WITH_LORA = _row(
    "engine",
    "With LoRA on, experts move to kernels that a CPU lacks, or that fail where experts have no slots",
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig.is_lora_enabled",
)
EXPERT_HALVES = _row(
    "engine",
    "The two halves of an adapter on gpt-oss's experts would be interleaved, and their rows are already",
    "vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin:MoEActivation",
    only_in="0.32",
)
NORM_FORWARD = _row("engine", "An adapter may replace a norm's weight and bias", "torch.nn:Module.forward")
_OWN_ENCODER = "The image encoder runs once for each adapter, as its rows cannot be told apart"
ENCODE_IMAGES_V1 = _row(
    "engine", _OWN_ENCODER, "vllm.v1.worker.gpu_model_runner:GPUModelRunner._execute_mm_encoder"
)
ENCODE_IMAGES_V2 = _row(
    "engine", _OWN_ENCODER, "vllm.v1.worker.gpu.model_states.interface:ModelState.execute_mm_encoder"
)
POOLER = _row(
    "engine",
    "vLLM pools all sequences in one way, and an adapter may have its own",
    "vllm.model_executor.models.interfaces_base:VllmModelForPooling.pooler",
)
BERT_FORWARD = _row(
    "engine",
    "Of vLLM's classes for BERT, only those with a head take the token types of a pair",
    "vllm.model_executor.models.bert:BertEmbeddingModel.forward",
)
_OWN_TOKENS = "An adapter may add, remove or retrain tokens, or replace the embedding and the head"
EMBEDDING_FORWARD = _row(
    "engine",
    _OWN_TOKENS,
    "vllm.model_executor.layers.vocab_parallel_embedding:VocabParallelEmbedding.forward",
)
HEAD_LOGITS, HEAD_FORWARD = _rows(
    "engine",
    _OWN_TOKENS,
    "vllm.model_executor.layers.logits_processor:LogitsProcessor.",
    "_get_logits",
    "forward",
)
KV_CACHE_ZEROING = _row(
    "engine",
    "Attention masks by multiplying, so one request's NaN reaches the next user of its KV blocks",
    "vllm.v1.kv_cache_interface:KVCacheConfig.needs_kv_cache_zeroing",
)
ALL_WEIGHTS = _row(
    "engine",
    "Unsharded weights stream from S3, with no copy on the disk",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights",
)
PER_LAYER_EMBEDDINGS = _row(
    "engine",
    "A text-only Gemma-3n never looks up its per-layer embeddings, so its answers are wrong",
    "vllm.model_executor.models.gemma3n:Gemma3nSelfDecoder.forward",
)

# Tracing the weight loader, which sharding does too
_TRACED = "The loader is traced on an unquantised copy of the model, built from a copy of the configuration"
TRACED_CONFIG = _rows(
    "engine", _TRACED, "vllm.config.vllm:VllmConfig.", "model_config", "compilation_config", "quant_config"
)
TRACED_MODEL_CONFIG = _rows(
    "engine", _TRACED, "vllm.config.model:ModelConfig.", "hf_config", "hf_text_config", "quantization"
)
TRACED_COMPILATION = _rows(
    "engine",
    _TRACED,
    "vllm.config.compilation:CompilationConfig.",
    "mode",
    "static_forward_context",
    "static_all_moe_layers",
)

# On a CPU only
CPU_ZEROED_LAYERS = _row(
    "engine",
    "The CPU's runner does not zero the KV blocks of layers with a sliding window",
    "vllm.v1.worker.cpu_model_runner:FullAttentionSpec",
)
CPU_EXPERTS = _row(
    "engine",
    "The CPU's kernel for experts takes no adapters",
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts.forward_modular",
)
CPU_ROTARY = _row(
    "engine",
    "The CPU's rotary kernel is wrong where a model passes its heads as a dimension of their own",
    "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding.forward_cpu",
)
_CAUSAL_IMAGES = "The CPU's attention is causal within an image, also in models such as Gemma where it is not"
CPU_ATTENTION_METADATA = _row(
    "engine", _CAUSAL_IMAGES, "vllm.v1.attention.backends.cpu_attn:CPUAttentionMetadataBuilder.build"
)
CPU_ATTENTION = _row(
    "engine", _CAUSAL_IMAGES, "vllm.v1.attention.backends.cpu_attn:CPUAttentionBackendImpl.forward"
)
CPU_GEMM = _row(
    "engine",
    "Our kernel adds low-rank terms in the same pass, and 16-bit layers are slow without AVX-512",
    "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm",
)
_MANY_CALLS = "On a CPU this layer takes a call of torch's for every operation"
CPU_RMS_NORM = _row("engine", _MANY_CALLS, "vllm.model_executor.layers.layernorm:RMSNorm.forward_cpu")
CPU_SILU_AND_MUL = _row("engine", _MANY_CALLS, "vllm.model_executor.layers.activation:SiluAndMul.forward_cpu")
CPU_MODEL_FORWARD = _row(
    "engine",
    "A CPU has no graphs, so a short step is mostly Python",
    "vllm.v1.worker.cpu_model_runner:CPUModelRunner._model_forward",
)
CPU_4_BIT_PREPARE, CPU_4_BIT_APPLY = _rows(
    "engine",
    "vLLM's 4-bit kernel is slower than ours, and without AVX-512 it is missing",
    "vllm.model_executor.kernels.linear:CPUWNA16LinearKernel.",
    "_process_gptq_weights_w4a16",
    "apply_weights",
)
CPU_COMPILED_MODEL = _row(
    "engine",
    "vLLM fails to load a model that it compiled on a CPU, and compiles it again",
    "torch._dynamo.aot_compile_types:BundledAOTAutogradSerializableCallable.__getattr__",
)
CPU_PRECOMPILED_HEADERS = _row(
    "engine",
    "Inductor precompiles its C++ headers even where it has nothing left to compile",
    "torch._inductor.codecache:_precompile_header",
)
CPU_DRAFT_PARAMETERS = _row(
    "engine",
    "The CPU's kernel loses the temperature and top-p of draft tokens",
    "vllm.v1.sample.rejection_sampler:expand_batch_to_tokens",
)
CPU_NO_DRAFTS = _row(
    "engine",
    "Top-k on a step whose drafts are all empty kills the engine",
    "vllm.v1.sample.rejection_sampler:apply_top_k_top_p",
)
CPU_SAMPLE_TOKENS = _row(
    "engine",
    "vLLM rewinds a seeded request's generator within a long prompt, which only CUDA's generators allow",
    "vllm.v1.worker.cpu_worker:CPUWorker.sample_tokens",
)
_CPU_WARM_UP = "Eager mode skips the warm-up that makes a pipeline stage's input buffers"
CPU_WARM_UP = _row("engine", _CPU_WARM_UP, "vllm.v1.worker.cpu_worker:CPUWorker.compile_or_warm_up_model")
CPU_PIPELINE_BUFFERS = _row(
    "engine", _CPU_WARM_UP, "vllm.v1.worker.cpu_model_runner:CPUModelRunner.intermediate_tensors"
)

# Sharding
PROCESS_GROUPS = _rows(
    "shard",
    "One rank is built at a time, with stand-ins for its peers",
    "vllm.distributed.parallel_state:",
    "_WORLD",
    "_TP",
    "_ETP",
    "_EP",
    "_PP",
    "_DP",
    "_DCP",
    "_PCP",
)
