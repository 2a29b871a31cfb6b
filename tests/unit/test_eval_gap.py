"""`mxfp8 eval gap` on a mock server whose logprobs are a known distance from the model's."""

import json
import math
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from mxfp8_plugin.cli.main import main
from support import zoo
from support.tokenizer import add_tokenizer

TOKENS, LOG_RATIOS = [5, 6, 7, 8], [0.0, 0.1, -0.2, 0.5]


class Handler(BaseHTTPRequestHandler):
    def send(self, body):
        with suppress(OSError):  # the client hangs up once another request has failed
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.send(self.server.info)

    @torch.no_grad()
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append(body)
        is_sampling = body["logprob_start_len"] < 0
        ids = body["input_ids"] + TOKENS * is_sampling
        rows = self.server.model(torch.tensor([ids])).logits[0, -5:-1].log_softmax(-1)
        entries = [
            [row[token].item() - ratio, token]
            for row, token, ratio in zip(rows, TOKENS, LOG_RATIOS, strict=True)
        ]
        info = {"output_token_logprobs": entries, "input_token_logprobs": [[None, 0], *entries]}
        self.send({"meta_info": self.server.edit(info)})

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as own:
        own.model, own.seen = zoo.build("llama", vocab_size=320, num_hidden_layers=1), []
        own.info, own.edit = {"quantization": None}, lambda info: info
        add_tokenizer(path := zoo.save(own.model, "llama", tmp_path / "model"))
        url = f"http://127.0.0.1:{own.server_port}"
        own.command = ["eval", "gap", "--model", str(path), "--url", url, "--samples", "3"]
        threading.Thread(target=own.serve_forever, args=(0.02,), daemon=True).start()
        yield own
        own.shutdown()


def serve_mxfp8(server, *leaves, ignore=()):
    layers = {f"model.layers.0.{leaf}": {"compute": "weight-only"} for leaf in leaves}
    section = {"compute": "weight-only", "ignore": ignore, "layers": layers | {"lm_head": {}}}
    server.info = {"mxfp8": section, "tp_size": 1, "ep_size": 1}


def test_the_figures_of_an_unquantized_server(server, mxfp8, tmp_path):
    (tmp_path / "prompts").write_text("one\r\n\r\nthree\r\n", encoding="utf-8-sig")
    result = mxfp8(*server.command, "--prompts", tmp_path / "prompts")
    kl = sum(math.exp(x) - 1 - x for x in LOG_RATIOS) / 4
    want = {"mean": 0.2, "largest": 0.5, "kl": kl, "outside": 0.25}
    assert result["scorers"] == {
        "plain": pytest.approx(want, abs=0.05 if torch.cuda.is_available() else 1e-5),
        "prefill": dict.fromkeys(want, 0),
    }
    assert (result["compute"], result["tokens"]) == (None, 12)
    lengths = sorted(len(b["input_ids"]) for b in server.seen if b["logprob_start_len"] < 0)
    assert [length - lengths[0] for length in lengths] == [0, 0, 2]
    assert all(b["sampling_params"]["top_k"] == -1 for b in server.seen)


def test_the_trainer_is_prepared_as_the_server_says(server, capsys):
    serve_mxfp8(server, "self_attn.qkv_proj", "self_attn.o_proj", ignore=["mlp", "visual"])
    assert main(server.command) == 0
    assert "a prepared trainer" in capsys.readouterr().out


def test_a_server_that_rounds_activations_also_gets_a_weight_only_trainer(server, mxfp8):
    serve_mxfp8(server, "self_attn.qkv_proj", "self_attn.o_proj", ignore=["mlp"])
    alone = mxfp8(*server.command)["scorers"]
    server.info["mxfp8"]["compute"] = "folded"
    both = mxfp8(*server.command)["scorers"]
    assert "weights" not in alone and both["weights"] == pytest.approx(alone["prepared"])
    assert both["prepared"]["mean"] != pytest.approx(alone["prepared"]["mean"])


def test_a_layer_that_only_one_side_quantizes_is_a_fault(server, mxfp8):
    serve_mxfp8(server, "self_attn.qkv_proj", ignore=["mlp"])
    (fault,) = mxfp8(*server.command, status=1)["faults"]
    assert fault == "only the trainer quantizes 1 of the layers, such as o_proj in layer 0"
    assert mxfp8(*server.command, "--ignore", "o_proj")["faults"] == []


@pytest.mark.parametrize(
    ("info", "edit", "message"),
    [
        ([], None, "is not SGLang's"),
        ({"quantization": "fp8"}, None, "quantizes to fp8"),
        (None, lambda info: {}, "gave no logprobs"),
        (None, lambda info: info | {"input_token_logprobs": [[None, 0]] * 5}, "no finite logprob"),
        (None, lambda info: info | {"input_token_logprobs": [[-1, 0]] * 3}, "no finite logprob"),
        (None, lambda info: info | {"weight_version": repr(torch.rand(4))}, "were updated"),
    ],
)
def test_a_server_that_cannot_be_measured_is_refused(server, mxfp8, info, edit, message):
    server.info, server.edit = server.info if info is None else info, edit or server.edit
    assert message in mxfp8(*server.command, status=1)["error"]


def test_bad_files_are_refused_before_any_request(server, mxfp8, tmp_path):
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "latin").write_bytes(b"caf\xe9")
    for flag, name, message in (
        ("--prompts", "empty", "empty holds no prompt"),
        ("--prompts", "latin", "latin is not UTF-8"),
        ("--plot", "gap.txt", "must end in .svg"),
        ("--plot", "nowhere/gap.svg", "nowhere is no folder"),
    ):
        assert message in mxfp8(*server.command, flag, tmp_path / name, status=1)["error"]
    assert server.seen == []
