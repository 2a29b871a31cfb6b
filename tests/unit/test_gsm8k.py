"""`mxfp8 eval` against a small server of the test's own, on made-up problems."""

import json
import re
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml

import mxfp8_configs
from mxfp8_evals.accuracy import client, problems, runs
from mxfp8_evals.cli import main


def rows(numbers):
    return [{"question": f"Twice {n}?", "answer": f"2 * {n}\n#### {2 * n:,}"} for n in numbers]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(client, "_PAUSES", (0, 0, 0))
    for split, numbers in (("train", range(900, 910)), ("test", range(30))):
        (tmp_path / f"{split}.jsonl").write_text(
            "".join(json.dumps(r) + "\n" for r in rows(numbers))
        )
    return tmp_path


@pytest.fixture
def server():
    """`server.answer(n)` gives the text for "Twice n?", or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def send(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.send(200, {"data": [{"id": "toy"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            own.seen.append((self.path, self.headers["Authorization"], body))
            text = own.answer(int(re.findall(r"Twice (\d+)", json.dumps(body))[-1]))
            choice = {"text": text, "message": {"content": text}, "finish_reason": "stop"}
            if isinstance(text, int):
                return self.send(text, {"error": "no"})
            self.send(200, {"choices": [choice], "usage": {"completion_tokens": 5}})

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.url, own.seen = f"http://127.0.0.1:{own.server_port}", []
        own.answer = lambda n: f"#### {2 * n}"
        threading.Thread(target=own.serve_forever, args=(0.01,)).start()
        yield own
        own.shutdown()


@pytest.fixture
def evaluate(data, server, capsys):
    def run(*flags, status=0, source=("--data", ".")):
        arguments = ["eval", "gsm8k", "--url", server.url, "--parallel", "3", *source, *flags]
        assert main([*arguments, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 7\nThat took 2 steps", "7"),
        ("She pays $1,200.00.", "1200"),
        ("#### **-$5**", "-5"),
        ("so 10-3", "3"),
        ("it is -3 degrees", "-3"),
        ("1,2,3", "3"),
        ("about .5", "0.5"),
        ("and so...5", "5"),
        ("no idea.", None),
    ],
)
def test_the_number_that_an_answer_gives(text, number):
    assert problems.final_number(text) == (number and Decimal(number))


def lm_eval_verdicts(text, reference):
    """Strict and flexible match, by the shipped task's patterns as lm-eval applies them."""
    task = yaml.safe_load(Path(mxfp8_configs.__file__).with_name("gsm8k_local.yaml").read_text())

    def cleaned(value):
        for pattern in task["metric_list"][0]["regexes_to_ignore"]:
            value = re.sub(pattern, "", value)
        return value

    for step in (entry["filter"][0] for entry in task["filter_list"]):
        found = re.findall(step["regex_pattern"], text)
        yield bool(found) and cleaned(found[step.get("group_select", 0)]) == cleaned(reference)


@pytest.mark.parametrize(
    ("text", "ours_strict_flexible"),
    [
        ("2 * 600 = 1,200\n#### 1200", (True, True, True)),
        ("#### 1,200.", (True, True, True)),
        ("1200 less 5\n#### 1195", (False, False, False)),
        ("#### -1200", (False, False, False)),
        ("No idea", (False, False, False)),
        ("She pays $1,200.", (True, False, True)),
        ("#### 1200\nThat took 2 steps", (True, True, False)),
        ("#### 5\nor 1200", (False, False, True)),
        ("#### 1200.00", (True, False, False)),  # lm-eval compares texts, not numbers
    ],
)
def test_the_scorer_beside_lm_evals(text, ours_strict_flexible):
    ours = runs.Answer("", "1200", text, None, 0, False).is_right
    assert (ours, *lm_eval_verdicts(text, "2 * 600\n#### 1,200")) == ours_strict_flexible


def test_scores(evaluate, server):
    server.answer = lambda n: f"It is {2 * n}." if n < 8 else "#### 1" if n == 8 else "Hm."
    result = evaluate("--num-questions", "10")
    assert (result["accuracy"], result["invalid"], result["answered"]) == (0.8, 0.1, 10)
    assert result["interval"] == pytest.approx([0.4902, 0.9433], abs=1e-4)  # Wilson's, for 8 of 10
    assert result["output_tokens_per_second"] == pytest.approx(50 / result["seconds"])


def test_prompts_and_the_key(evaluate, server, data):
    flags = "--num-questions", "1", "--num-shots", "1", "--api-key", "secret"
    evaluate(*flags, "--save", "a")
    evaluate(*flags, "--save", "b", "--prompt", "completion", "--url", f"{server.url}/v1/")
    (chat_route, key, chat), (route, _, completion) = server.seen
    assert (chat_route, route, key) == ("/v1/chat/completions", "/v1/completions", "Bearer secret")
    parts = ["Question: Twice 900?\nAnswer:", "2 * 900\n#### 1,800", "Question: Twice 0?\nAnswer:"]
    roles = ["user", "assistant", "user"]
    assert chat["messages"] == [
        {"role": r, "content": p} for r, p in zip(roles, parts, strict=True)
    ]
    assert completion["prompt"] == "{} {}\n\n{}".format(*parts)
    assert "secret" not in (data / "a").read_text()


def test_failures_are_retried_never_count_as_wrong_and_resume(evaluate, server, data):
    flaky = iter([503, 429])
    faults = {1: lambda: next(flaky, "#### 2"), 2: lambda: 500, 3: lambda: 400}
    server.answer = lambda n: faults[n]() if n in faults else f"#### {2 * n}"
    result = evaluate("--save", "run", status=1)
    assert (result["accuracy"], result["answered"], len(server.seen)) == (1, 28, 30 + 2 + 3)
    assert len(result["faults"]) == 2

    (data / "run").write_text((data / "run").read_text()[:-9])  # killed while writing
    faults.clear()
    server.seen.clear()
    result = evaluate("--save", "run")
    assert (result["answered"], result["resumed"], len(server.seen)) == (30, 27, 3)
    assert "num_shots 8, not 2" in evaluate("--save", "run", "--num-shots", "2", status=1)["error"]
    assert evaluate("--save", "run")["resumed"] == 30


def test_a_server_that_answers_nothing_gives_no_accuracy(evaluate, server):
    server.answer = lambda _: 401
    result = evaluate(status=1)
    assert result["accuracy"] is None and "HTTP 401" in result["faults"][0]


def test_another_file_is_not_overwritten(evaluate, data):
    before = (data / "test.jsonl").read_text()
    assert "is no run" in evaluate("--save", "test.jsonl", status=1)["error"]
    assert (data / "test.jsonl").read_text() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_data_as_editors_save_it(data, encoding):
    clean = problems.read("test", data, False)
    text = (data / "test.jsonl").read_text()
    (data / "test.jsonl").write_bytes(text.replace("\n", "\r\n \r\n").encode(encoding))
    assert problems.read("test", data, False) == clean and len(clean) == 30


@pytest.mark.parametrize(
    "row", ["{", "[]", '{"question": "q"}', '{"question": "q", "answer": "4"}']
)
def test_a_bad_row_is_named_by_its_line(evaluate, data, row):
    (data / "test.jsonl").write_text(json.dumps(rows([1])[0]) + f"\n\n{row}")
    assert "test.jsonl, line 3" in evaluate(status=1)["error"]


def test_data_from_the_hub(evaluate, data, monkeypatch):
    for name, split, count in [
        ("gsm8k", "train", 8),
        ("gsm8k", "test", 3),
        ("gsm8k-platinum", "test", 2),
    ]:
        (data / name / "main").mkdir(parents=True, exist_ok=True)
        file = data / name / "main" / f"{split}-00000-of-00001.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(range(count))), file)
    monkeypatch.setattr(problems, "snapshot_download", lambda name, **_: data / name.split("/")[1])
    assert evaluate("--save", "a", source=())["answered"] == 3
    assert evaluate("--save", "b", source=["--platinum"])["answered"] == 2


def test_two_runs_are_compared_by_question(evaluate, server, capsys):
    server.answer = lambda n: f"#### {2 * n + (n == 0)}"
    evaluate("--save", "a")
    server.answer = lambda n: f"#### {2 * n + (1 <= n <= 8)}"
    evaluate("--save", "b", "--num-questions", "20")
    assert main(["eval", "compare", "a", "b", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["questions"], result["unpaired"], result["identical_texts"]) == (20, 10, 11)
    assert (result["accuracies"], result["only_second_right"]) == ([0.95, 0.6], ["Twice 0?"])
    assert result["p_value"] == pytest.approx(2 * (1 + 9) / 2**9)
    assert main(["eval", "compare", "a", "a"]) == 0
    assert "within the paired noise" in capsys.readouterr().out
