"""What the oracle scripts share: a character tokenizer, small random models, and plain scoring with transformers."""

import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"

# Byte-level spelling: Ġ is a space and Ċ a line feed.
CHARACTERS = [chr(code) for code in range(ord("!"), ord("~") + 1)] + ["Ġ", "Ċ"]
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|bos|>"]
PAD, TURN_START, EOS, BOS = range(len(CHARACTERS), len(CHARACTERS) + len(SPECIALS))
VOCAB_SIZE = 107  # Wider than the tokenizer, as in real checkpoints, and not a whole number of vectors.

ZERO_CENTRED = ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm")

CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def make_tokenizer(adds_bos=False):
    vocabulary = {token: index for index, token in enumerate(CHARACTERS + SPECIALS)}
    core = Tokenizer(models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIALS)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=SPECIALS[BOS - PAD] if adds_bos else None,
        eos_token=SPECIALS[EOS - PAD],
        pad_token=SPECIALS[0],
        chat_template=("{{ bos_token }}" if adds_bos else "") + CHAT_TEMPLATE,
    )


@torch.no_grad()
def random_model(config, seed, auto=AutoModelForCausalLM):
    """The library's own start (zero biases, unit norms, tiny matrices) would hide most mistakes, so draw everything."""
    model = auto.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    width = config.get_text_config().hidden_size
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("bias"):
            parameter.copy_(0.2 * noise)
        elif name.endswith("A_log"):
            # From heads that remember a whole row to heads that forget at once.
            parameter.copy_(torch.linspace(-4, 2.5, len(noise)))
        elif "conv1d" in name:
            parameter.copy_(0.6 * noise)
        elif parameter.ndim == 1:
            is_zero_centred = type(model.get_submodule(name.rpartition(".")[0])).__name__ in ZERO_CENTRED
            parameter.copy_((not is_zero_centred) + 0.3 * noise)
        else:
            parameter.copy_(1.3 * width**-0.5 * noise)
    return model


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def score(model, prompt, tokens, temperature):
    """Each token's log-prob and the entropy at its position, from one unpadded row."""
    logits = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    distribution = (logits / temperature).log_softmax(-1)
    return distribution[range(len(tokens)), tokens], -(distribution.exp() * distribution).sum(-1)


@torch.no_grad()
def greedy(model, prompt, count, stop=None):
    """The greedy tokens, and the smallest lead that any of them had over the runner-up."""
    tokens, margin = [], float("inf")
    while len(tokens) < count and stop not in tokens:
        best = model(torch.tensor([prompt + tokens]), use_cache=False, logits_to_keep=1).logits[0, -1].topk(2)
        tokens.append(best.indices[0].item())
        margin = min(margin, (best.values[0] - best.values[1]).item())
    return tokens, margin


def stored_gradients(model, folder, in_model=lambda name: name):
    """Under the names of the folder's tensors, which may be parts of the experts' fused ones, or their transposes."""
    gradients = {}
    for name, stored in (item for file in folder.glob("model*.safetensors") for item in load_file(file).items()):
        if name.startswith("mtp."):
            continue
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            path, expert, kind = match.groups()
            fused = model.get_parameter(f"{path}.{'down' if kind == 'down' else 'gate_up'}_proj").grad[int(expert)]
            gradient = fused if kind == "down" else fused.chunk(2)[kind == "up"]
        else:
            gradient = model.get_parameter(in_model(name)).grad
        gradients[name] = (gradient if gradient.shape == stored.shape else gradient.mT).clone().contiguous()
    return gradients


def rounded(values):
    return [round(value, 6) for value in values.tolist()]


def empty_folder(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def write_json(path, value, indent=None):
    text = json.dumps(value, indent=indent, separators=None if indent else (",", ":"), allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")
