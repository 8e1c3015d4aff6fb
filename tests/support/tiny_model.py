"""Small random checkpoints, saved by transformers."""

import copy
import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from kvbaton.checkpoint.files import Checkpoint
from kvbaton.executor.loading import load_model
from kvbaton.kernels.select import load_cpu_backend
from kvbaton.models.config import ModelConfig
from kvbaton.models.memory_plan import plan_memory
from kvbaton.models.options import ModelOptions
from kvbaton.models.precision import rounds_activations

BOS, EOS = 0, 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
CONFIG = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,  # large enough for every key to move the logits
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def save_tokenizer(folder, template=TEMPLATE, special=(), added=()):
    """BOS, EOS, one token for each byte, and then those given. Encoding adds BOS."""
    vocab = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocab)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*vocab[:2], *special])
    tokenizer.add_tokens(list(added))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def auto_model():
    """Returns `AutoModelForCausalLM`, once it also knows Mistral Small 4's text model."""
    from transformers import AutoModelForCausalLM, Mistral4Config, Mistral4ForCausalLM

    AutoModelForCausalLM.register(Mistral4Config, Mistral4ForCausalLM, exist_ok=True)
    return AutoModelForCausalLM


def save_model(folder, *, family="llama", seed=0, dtype=torch.bfloat16, shard_size="1GB", **config):
    """`family` is a model_type, and `config` has transformers' settings for it."""
    from transformers import AutoConfig

    torch.manual_seed(seed)
    config = copy.deepcopy(CONFIG | config)  # transformers writes into rope's settings
    model = auto_model().from_config(AutoConfig.for_model(family, **config))
    randomize_vectors(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def randomize_vectors(model):
    """Their initial ones and zeros would hide a vector that is left out."""
    for name, parameter in model.named_parameters():
        if name.endswith(("bias", "conv1d.weight", ".D")):
            parameter.data.uniform_(-1, 1)
        elif "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
        elif name.endswith("A_log"):
            # In each layer, some heads forget within a few tokens, and some remember hundreds.
            log_rates = torch.linspace(-7, -1, len(parameter))
            parameter.data.copy_(log_rates[torch.randperm(len(parameter))])
        elif name.endswith("sinks"):
            parameter.data.uniform_(0, 6)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(-0.3, 0.3)


def num_stored_values(model):
    """Counts the parameters of a model of transformers, and the buffers that its routers store."""
    buffers = [each for name, each in model.named_buffers() if name.endswith("correction_bias")]
    return model.num_parameters() + sum(each.numel() for each in buffers)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(model, backend=None, collectives=None, threads=1, **options):
    """Without a back end, it loads as a worker with these options does on a CPU."""
    checkpoint = Checkpoint.find(str(model))
    config = ModelConfig.read(checkpoint)
    options = ModelOptions(**{"kv_cache_tokens": 1024} | options)
    narrow = rounds_activations(config, options)
    backend = backend or load_cpu_backend(options.kernels, threads, narrow=narrow)
    ranks = collectives.shard.ranks if collectives else 1
    plan = plan_memory(config, options, 1 << 40, gpu=backend.is_async, ranks=ranks)
    return load_model(checkpoint, config, plan, backend, collectives=collectives)
