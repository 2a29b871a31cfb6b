"""Write tiny MXFP8 checkpoints with the producers' own libraries.

    python make_fixtures.py [NAME...]

`fixtures/bf16/` is the source model and `fixtures/<name>/` is one producer's export of it.
`fixtures/<name>.decoded.safetensors` holds `<module>.weight` for every quantized layer, as the
producer's library dequantizes the saved files. With no names, every fixture is rewritten.

Runs on a CPU, in an environment of its own: torch 2.14.1, transformers 5.19.0, accelerate 1.16.0,
llmcompressor 0.15.0 with compressed-tensors 0.20.1, nvidia-modelopt 0.49.0, torchao 0.18.0,
auto-round 0.16.1, and mlx-lm 0.32.2 with mlx 0.32.5.

There is no Quark fixture: amd-quark 0.13's `export_safetensors` rejects its own MXFP8 spec.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).resolve().parent / "fixtures"
KEPT_FILES = ("config.json", "*quant*config.json", "*.safetensors", "*.safetensors.index.json")
DIMENSIONS = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 128,
    "tie_word_embeddings": False,
}

Weights = dict[str, torch.Tensor]


def save_source(config: transformers.PreTrainedConfig, folder: Path) -> None:
    """Save a seeded model whose matrices vary in magnitude by row and by 32-column block."""
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    for _, parameter in sorted(model.named_parameters()):
        if parameter.ndim < 2:
            continue
        *rows, columns = parameter.shape
        by_row = torch.randint(-1, 2, (*rows, 1, 1), generator=generator)
        by_block = torch.randint(-2, 2, (*rows, columns // 32, 1), generator=generator)
        values = torch.randn((*rows, columns // 32, 32), generator=generator)
        parameter.data.copy_((0.04 * values * 2.0 ** (by_row + by_block)).flatten(-2))
    model.save_pretrained(folder)


def add_tokenizer(folder: Path) -> None:
    """Several exporters insist on a tokenizer, although none of them calibrates here."""
    vocabulary = {f"t{index}": index for index in range(DIMENSIONS["vocab_size"])}
    tokenizer = Tokenizer(WordLevel(vocabulary, unk_token="t0"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="t0", bos_token="t1", eos_token="t2"
    ).save_pretrained(folder)


def load(folder: Path, **options: object) -> transformers.PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **options)


def scaled_modules(folder: Path) -> list[str]:
    names = load_file(folder / "model.safetensors")
    return [name.removesuffix(".weight_scale") for name in names if name.endswith(".weight_scale")]


def decompress(folder: Path) -> Weights:
    """Dequantize a compressed-tensors checkpoint through transformers."""
    options = transformers.CompressedTensorsConfig(dequantize=True)
    model = load(folder, quantization_config=options)
    return {f"{name}.weight": model.get_submodule(name).weight for name in scaled_modules(folder)}


def bf16(source: Path, out: Path) -> Weights:
    """The unquantized model."""
    shutil.copytree(source, out)
    return {}


def compressed_tensors(source: Path, out: Path, scheme: str) -> Weights:
    """llm-compressor's data-free `oneshot` with a preset scheme."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = load(source)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe)
    model.save_pretrained(out, save_compressed=True)
    return decompress(out)


def modelopt(source: Path, out: Path) -> Weights:
    """`mtq.quantize` and `export_hf_checkpoint`, dequantized by `MXFP8QTensor`."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import MXFP8QTensor

    model = mtq.quantize(load(source), mtq.MXFP8_DEFAULT_CFG)
    export_hf_checkpoint(model, export_dir=out)
    saved = load_file(out / "model.safetensors")
    dequantized = {}
    for name in scaled_modules(out):
        elements = saved[f"{name}.weight"]
        tensor = MXFP8QTensor(elements.shape, torch.float32, elements)
        dequantized[f"{name}.weight"] = tensor.dequantize(scale=saved[f"{name}.weight_scale"])
    return dequantized


def torchao(source: Path, out: Path) -> Weights:
    """transformers' `TorchAoConfig` and `save_pretrained`, dequantized by `MXTensor`."""
    from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    options = transformers.TorchAoConfig(MXDynamicActivationMXWeightConfig())
    load(source, quantization_config=options).save_pretrained(out)
    return {
        name: weight.dequantize(torch.float32)
        for name, weight in load(out).named_parameters()
        if isinstance(weight, MXTensor)
    }


def export_auto_round(source: Path, out: Path, export_format: str, model_free: bool) -> None:
    from auto_round import AutoRound

    # Even at zero iterations, the default rounding downloads a calibration set.
    rounder = AutoRound(
        str(source),
        scheme="MXFP8",
        iters=0,
        disable_opt_rtn=True,
        disable_model_free=not model_free,
        device_map="cpu",
    )
    rounder.quantize_and_save(str(out.with_name("export")), format=export_format)
    # The exporter may add a subfolder named after the model and the scheme.
    (config,) = out.with_name("export").rglob("config.json")
    config.parent.rename(out)


def auto_round(source: Path, out: Path) -> Weights:
    """AutoRound's untuned regular flow, in its own format, dequantized by its inference layers."""
    export_auto_round(source, out, "auto_round", model_free=False)
    model = load(out, device_map="cpu")
    return {
        f"{name}.weight": model.get_submodule(name).dequant_weight_online()
        for name in scaled_modules(out)
    }


def auto_round_compressed_tensors(source: Path, out: Path) -> Weights:
    """AutoRound's model-free `llm_compressor` export, dequantized by compressed-tensors."""
    export_auto_round(source, out, "llm_compressor", model_free=True)
    return decompress(out)


def mlx(source: Path, out: Path) -> Weights:
    """mlx-lm's `convert`, dequantized by its `dequantize_model`."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.convert import convert
    from mlx_lm.utils import dequantize_model, load_model

    convert(str(source), str(out), quantize=True, q_mode="mxfp8")
    model, _ = load_model(out)
    names = [name for name, module in model.named_modules() if "scales" in module]
    weights = dict(tree_flatten(dequantize_model(model).parameters()))
    return {
        f"{name}.weight": torch.tensor(weights[f"{name}.weight"].astype(mx.float32).tolist())
        for name in names
    }


def mlx_moe(_: Path, out: Path) -> Weights:
    """As `mlx`, from a four-expert Qwen3-MoE. Dequantized experts keep MLX's stacked names.

    mlx-lm gives the router 8-bit affine quantization, not MXFP8; it is dequantized too.
    """
    source = out.with_name("moe")
    config = transformers.Qwen3MoeConfig(
        **DIMENSIONS, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    )
    save_source(config, source)
    add_tokenizer(source)
    # mlx-lm reads two keys under the names that transformers 4 gave them.
    path = source / "config.json"
    older = {"num_experts": config.num_experts, "rope_theta": config.rope_parameters["rope_theta"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | older))
    return mlx(source, out)


PRODUCERS: dict[str, Callable[[Path, Path], Weights]] = {
    "bf16": bf16,
    "compressed-tensors": partial(compressed_tensors, scheme="MXFP8"),
    "compressed-tensors-weight-only": partial(compressed_tensors, scheme="MXFP8A16"),
    "modelopt": modelopt,
    "torchao": torchao,
    "auto-round": auto_round,
    "auto-round-compressed-tensors": auto_round_compressed_tensors,
    "mlx": mlx,
    "mlx-moe": mlx_moe,
}


def exact_bfloat16(name: str, weight: torch.Tensor) -> torch.Tensor:
    assert weight.dtype in (torch.bfloat16, torch.float32), f"{name} is still {weight.dtype}"
    narrowed = weight.detach().to(torch.bfloat16).contiguous()
    assert torch.equal(narrowed.float(), weight.float()), f"{name} does not fit bfloat16"
    return narrowed


def write_fixture(name: str) -> None:
    # Relative paths keep the scratch folder's name out of the exported configs.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        source, out = Path("source"), Path("out")
        save_source(transformers.LlamaConfig(**DIMENSIONS), source)
        add_tokenizer(source)
        dequantized = {
            key: exact_bfloat16(key, w) for key, w in PRODUCERS[name](source, out).items()
        }
        assert dequantized or name == "bf16", f"{name} quantized nothing"

        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for pattern in KEPT_FILES:
            for path in out.glob(pattern):
                shutil.copyfile(path, folder / path.name)
        if dequantized:
            save_file(dequantized, FIXTURES / f"{name}.decoded.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PRODUCERS))
    names = parser.parse_args().names or list(PRODUCERS)
    if unknown := [name for name in names if name not in PRODUCERS]:
        parser.error(f"unknown fixtures: {', '.join(unknown)}")
    if len(names) == 1:
        write_fixture(names[0])
        return
    # The libraries patch torch and transformers, so each gets a process of its own.
    for name in names:
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()
