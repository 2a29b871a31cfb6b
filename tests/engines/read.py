"""Has another engine's own code parse converted checkpoints and load their tensors, on a CPU.

    python read.py write FOLDER     with the plugin, to convert seeded models to each dialect
    python read.py vllm FOLDER      where vLLM can be imported
    python read.py sglang FOLDER    where SGLang can; the plugin is turned off

No kernel runs: the choice of kernels is replaced, and nothing is computed with the weights. A
checkpoint counts as read if the engine's parameters then hold exactly its elements and scales.
Each result is compared with what `mxfp8 quantize` said, and the exit status is 1 if one differs.
"""

import io
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

MODELS = ("qwen3", "qwen3_moe", "qwen2_5_vl", "granitemoe", "gpt_oss")
DIALECTS = ("mxfp8", "modelopt", "compressed-tensors")
QUANTIZED = (torch.float8_e4m3fn, torch.uint8)


def write(folder):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from mxfp8_plugin.cli.main import main
    from support import more_models

    for name in MODELS:
        source = more_models.save(more_models.build(name), name, folder / "bf16" / name)
        for dialect in DIALECTS:
            target = folder / f"{name}.{dialect}"
            kept = [] if name == "gpt_oss" else ["--ignore", "layers.1.self_attn"]
            with redirect_stdout(io.StringIO()) as report:
                flags = ["--dialect", dialect, "--device", "cpu", "--json", *kept]
                status = main(["quantize", str(source), str(target), *flags])
            if status == 0:
                (target / "report.json").write_text(report.getvalue())


def cleared(model):
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


def vllm(path, meeting):
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype

    capability = mock.Mock(to_int=lambda: 100, major=10, minor=0)
    type(current_platform).get_device_capability = classmethod(lambda *_, **__: capability)
    type(current_platform).supported_quantization = []
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    arguments = EngineArgs(
        str(path), skip_tokenizer_init=True, enforce_eager=True, dtype="bfloat16"
    )
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, meeting, 0, "gloo")
            distributed.initialize_model_parallel()
        for module in [m for name, m in sys.modules.items() if name.startswith("vllm.")]:
            if "init_mxfp8_linear_kernel" in vars(module):
                module.init_mxfp8_linear_kernel = mock.MagicMock()
            if "select_mxfp8_moe_backend" in vars(module):
                module.select_mxfp8_moe_backend = mock.Mock(return_value=[mock.MagicMock()] * 2)
        model = cleared(initialize_model(config))
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


def sglang(path, meeting):
    os.environ["MXFP8_DISABLE"] = "1"
    from sglang.srt.arg_groups.overrides import model_config_of
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.rotary_embedding import base as rotary
    from sglang.srt.model_loader import loader
    from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(
        model_path=str(path), device="cpu", skip_tokenizer_init=True, moe_runner_backend="triton"
    )
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    rotary._is_cpu = True
    try:
        parallel_state.init_distributed_environment(1, 0, meeting + path.name, 0, "gloo")
        parallel_state.initialize_model_parallel()
        initialize_dp_attention(server_args=arguments)
        config, reader = model_config_of(arguments), loader.DefaultModelLoader(LoadConfig())
        with (
            loader.set_default_torch_dtype(torch.bfloat16),
            mock.patch("torch.cuda.get_device_capability", lambda *_: (10, 0)),
        ):
            quantization = loader._get_quantization_config(config, reader.load_config)
            model = cleared(loader._initialize_model(config, reader.load_config, quantization))
            for module in model.modules():
                if method := getattr(module, "quant_method", None):
                    method.process_weights_after_loading = lambda layer: None
            weights = reader._get_all_weights(config, model)
            reader.load_weights_and_postprocess(model, weights, torch.device("cpu"))
    finally:
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
        reset_context()
    return model


def histograms(tensors):
    """How often each byte but zero occurs among the elements, and among the scales."""
    return [
        sum(
            t.view(torch.uint8).flatten().bincount(minlength=256)
            for t in tensors
            if t.dtype == kind
        )[1:].tolist()
        for kind in QUANTIZED
    ]


def why_not_read(engine, path, meeting):
    try:
        parameters = [parameter.data for parameter in engine(path, meeting).parameters()]
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:200]
    parameters += [torch.zeros(1, dtype=kind) for kind in QUANTIZED]
    if histograms(parameters) != histograms(load_file(path / "model.safetensors").values()):
        return "no error, but its parameters do not hold the checkpoint's elements and scales"
    return None


def main(command, folder):
    if command == "write":
        return write(folder)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
    engine, release = {"vllm": vllm, "sglang": sglang}[command], metadata.version(command)
    name = f"SGLang {release} alone" if engine is sglang else f"vLLM {release.rpartition('.')[0]}"
    differs = False
    with tempfile.TemporaryDirectory() as scratch:
        for report in sorted(folder.glob("*/report.json")):
            why_not = why_not_read(engine, report.parent, f"file://{scratch}/meet")
            agrees = (why_not is None) == (name in json.loads(report.read_text())["loads_in"])
            print(f"{report.parent.name}: {why_not or 'read'}{'' if agrees else ' (UNEXPECTED)'}")
            differs |= not agrees
    return int(differs)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
