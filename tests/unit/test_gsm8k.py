"""`mxfp8 eval` against a small server of the test's own, on made-up problems."""

import itertools
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml

import mxfp8_configs
from mxfp8_evals.accuracy import client, endpoint, problems, runs
from mxfp8_plugin.cli.main import main

# As commit 00122ac saved it: with no server, and with the second answer misread.
OLD_RUN = r"""{"format": 1, "settings": {"prompt": "chat", "num_shots": 8, "max_tokens": 512, "platinum": false, "model": "toy", "examples": "edadeef896784622c594858f6ca5a9f94d374e5e81ba50d0854865ada9c6a64f"}}
{"question": "Twice 0?", "expected": "0", "text": "#### 0", "tokens": 5, "seconds": 0.006128489000047921, "cut_short": false, "right": true}
{"question": "Twice 1?", "expected": "2", "text": "#### 1. Double it\n1 + 1 = 2\n\n#### 2", "tokens": 5, "seconds": 0.011408529999926031, "cut_short": false, "right": false}
{"question": "Twice 2?", "expected": "4", "text": "Caf\u00e9: 5", "tokens": 5, "seconds": 0.007290409999995973, "cut_short": false, "right": false}
"""  # noqa: E501


def rows(numbers):
    return [{"question": f"Twice {n}?", "answer": f"2 * {n}\n#### {2 * n:,}"} for n in numbers]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(client, "_PAUSES", (0, 0, 0))
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    for split, numbers in (("train", range(900, 910)), ("test", range(30))):
        (tmp_path / f"{split}.jsonl").write_text(
            "".join(json.dumps(r) + "\n" for r in rows(numbers))
        )
    return tmp_path


class Handler(BaseHTTPRequestHandler):
    def send(self, status, body):
        self.send_response(status)
        self.send_header("Location", self.server.location)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def drip(self, start):
        with suppress(OSError):  # the client has hung up
            self.wfile.write(start)
            for _ in range(600):
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.server.outwaited = True

    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        page = self.server.pages.get(self.path)
        if isinstance(page, bytes):
            return self.drip(page)
        self.send(200 if page else 404, page)

    def do_POST(self):
        own, key = self.server, self.headers["Authorization"]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        own.keys.add(key)
        if "logprobs" in body:
            top = [{"7": own.logprob()}]
            return self.send(
                200, {"choices": [{"logprobs": {"content": top, "top_logprobs": top}}]}
            )
        own.seen.append((self.path, key, body))
        text = own.answer(int(re.findall(r"Twice (\d+)", json.dumps(body))[-1]))
        if isinstance(text, bytes):
            return self.drip(text)
        if isinstance(text, int):
            return self.send(text, {"error": f"not with {key}"})
        choice = {"text": text, "message": {"content": text}, "finish_reason": "stop"}
        self.send(200, {"choices": [choice], "usage": {"completion_tokens": 5}})

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """`answer(n)` gives the text for "Twice n?", an HTTP status, or the bytes before a drip."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.url, own.seen, own.keys = f"http://127.0.0.1:{own.server_port}", [], set()
        own.pages = {"/v1/models": {"data": [{"id": "toy"}]}}
        own.location, own.outwaited = "/", False
        own.answer = lambda n: f"#### {2 * n}"
        threading.Thread(target=own.serve_forever, args=(0.01,)).start()
        yield own
        own.shutdown()


@pytest.fixture
def server():
    with serving() as own:
        yield own


@pytest.fixture
def other():
    with serving() as own:
        yield own


@pytest.fixture
def sglang(server):
    """The server describes itself and gives logprobs, as SGLang does."""
    server.pages["/model_info"] = {"model_path": "toy", "weight_version": "1"}
    server.pages["/server_info"] = {"quantization": None, "api_key": "secret"}
    server.logprob = lambda: -0.5
    return server


@pytest.fixture
def evaluate(data, server, capsys):
    def run(*flags, status=0, source=("--data", ".")):
        arguments = ["eval", "gsm8k", "--url", server.url, "--parallel", "3", *source, *flags]
        assert main([*arguments, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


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
        ("#### 1. Double it\n#### 1200", (True, False, True)),
        ("\\boxed{1{,}200}", (True, False, False)),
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


def test_failures_are_retried_never_count_as_wrong_and_resume(evaluate, sglang, data):
    server = sglang
    flaky = iter([503, 429])
    errors = {1: lambda: next(flaky, "#### 2"), 2: lambda: 500, 3: lambda: 400}
    server.answer = lambda n: errors[n]() if n in errors else f"#### {2 * n}"
    result = evaluate("--save", "run", status=1)
    assert (result["accuracy"], result["answered"], len(server.seen)) == (1, 28, 30 + 2 + 3)
    assert len(result["faults"]) == 2

    (data / "run").write_text((data / "run").read_text()[:-9])  # killed while writing
    errors.clear()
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


def test_another_server_with_the_same_model_id_is_refused(evaluate, other, data):
    evaluate("--save", "run")
    before = (data / "run").read_bytes()
    error = evaluate("--save", "run", "--url", other.url, status=1)["error"]
    assert error.startswith("run may hold another server's answers") and other.url in error
    assert (data / "run").read_bytes() == before
    assert evaluate("--save", "run", "--url", other.url, "--same-server")["resumed"] == 30


def test_a_server_without_logprobs_must_repeat_its_longest_answers(evaluate, server, data):
    server.answer = lambda n: f"{'Hm. ' * n}#### {2 * n}"
    evaluate("--save", "run", "--num-questions", "20")
    before = (data / "run").read_bytes()
    same, server.answer = server.answer, lambda n: "#### 38" if n == 19 else same(n)
    assert "'Twice 19?' now gets another answer" in evaluate("--save", "run", status=1)["error"]
    server.answer = lambda _: 400
    assert "cannot check run" in evaluate("--save", "run", status=1)["error"]
    assert (data / "run").read_bytes() == before
    server.answer = same
    result = evaluate("--save", "run")
    assert (result["answered"], result["resumed"], result["accuracy"]) == (30, 20, 1)


@pytest.mark.parametrize(
    ("route", "key"), [("/server_info", "quantization"), ("/model_info", "weight_version")]
)
def test_a_server_that_says_it_is_another_is_refused(evaluate, sglang, data, route, key):
    evaluate("--save", "run")
    assert "secret" not in (data / "run").read_text()
    sglang.pages[route][key] = "new"
    for flags in ([], ["--same-server"]):
        assert f"the {key} was" in evaluate("--save", "run", *flags, status=1)["error"]


@pytest.mark.parametrize("prompt", ["chat", "completion"])
def test_new_weights_under_the_old_name_are_refused(evaluate, sglang, prompt):
    flags = "--save", "run", "--prompt", prompt
    evaluate(*flags)
    sglang.logprob = lambda: -0.5001
    assert "logprobs" in evaluate(*flags, status=1)["error"]
    assert evaluate(*flags, "--same-server")["resumed"] == 30


def test_a_busy_server_is_scored_and_checked_by_its_answers(evaluate, sglang):
    sglang.logprob = itertools.count().__next__
    assert evaluate("--save", "run")["accuracy"] == 1
    assert evaluate("--save", "run")["resumed"] == 30
    sglang.answer = lambda _: "#### 1"
    assert "another answer" in evaluate("--save", "run", status=1)["error"]


def test_answers_from_around_an_update_are_set_aside(evaluate, sglang, data):
    evaluate("--save", "run", "--num-questions", "10")
    before = (data / "run").read_bytes()
    sglang.logprob = lambda: -0.5 if len(sglang.seen) < 20 else -0.7
    error = evaluate("--save", "run", status=1)["error"]
    (aside,) = data.glob("run.mixed-*")
    assert "changed while it was asked" in error and aside.name in error
    assert (data / "run").read_bytes() == before and len(aside.read_text().splitlines()) == 20
    assert main(["eval", "compare", "run", aside.name]) == 1


def test_two_commands_cannot_share_a_file(evaluate, data):
    with runs.resume(data / "run", {}, {}):
        assert "another command is saving to run" in evaluate("--save", "run", status=1)["error"]


@pytest.mark.parametrize("ending", ["", "\n", '\n{"quest'])
def test_resuming_only_adds_to_a_file(evaluate, data, ending):
    evaluate("--save", "real", "--num-questions", "3")
    before = (data / "real").read_text().replace('"right"', '"note": "mine", "right"').rstrip()
    (data / "real").write_text(before + ending)
    (data / "run").symlink_to("real")
    (data / "run.tmp").write_text("mine")
    assert evaluate("--save", "run")["resumed"] == 3
    assert (data / "real").read_text().startswith(before) and len(runs.read(data / "real")[1]) == 30
    assert (data / "run.tmp").read_text() == "mine"


def test_a_run_that_names_no_server_opens_whole_and_resumes(evaluate, server, data, capsys):
    (data / "old").write_text(OLD_RUN)
    saved = list(runs.read(data / "old")[1].values())
    lines = [json.loads(line) for line in OLD_RUN.splitlines()[1:]]
    assert [list(answer) for answer in saved] == [list(line.values())[:-1] for line in lines]

    evaluate("--save", "new")
    assert main(["eval", "compare", "old", "new", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["accuracies"], result["different_settings"]) == ([2 / 3, 1], [])

    assert "another server's" in evaluate("--save", "old", status=1)["error"]
    server.answer = lambda n: saved[n].text if n < 3 else f"#### {2 * n}"
    result = evaluate("--save", "old")
    assert (result["resumed"], result["accuracy"]) == (3, 29 / 30)
    assert (data / "old").read_text().startswith(OLD_RUN)


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\nWait: "])
def test_a_reply_that_drips_is_given_up(evaluate, server, start):
    server.answer = lambda n: start if n else "#### 0"
    result = evaluate("--timeout", "1", "--num-questions", "2", status=1)
    assert (result["answered"], len(server.seen)) == (1, 2)
    assert "--timeout of 1 s" in result["faults"][0]
    server.pages["/v1/models"] = start
    assert "--timeout of 1 s" in evaluate("--timeout", "1", status=1)["error"]
    assert not server.outwaited


def test_retries_share_the_timeout(evaluate, server, monkeypatch):
    monkeypatch.setattr(client, "_PAUSES", (0, 30, 30))
    server.answer = lambda _: 503
    (failure,) = evaluate("--timeout", "1", "--num-questions", "1", status=1)["faults"]
    assert "--timeout of 1 s, after HTTP 503" in failure and len(server.seen) == 2


def test_the_environments_key_goes_only_to_its_own_server(evaluate, server, other, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    evaluate("--save", "a")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{other.url}/v1")
    evaluate("--save", "b")
    evaluate("--save", "c", "--url", other.url)
    assert (server.keys, other.keys) == ({None}, {"Bearer secret"})
    server.answer = lambda _: 401
    assert "--api-key" in evaluate("--save", "d", status=1)["faults"][0]


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("https://api.openai.com/v1", "secret"),
        ("https://API.openai.com:443", "secret"),
        ("http://api.openai.com", None),
        ("https://api.openai.com:8443", None),
        ("https://api.openai.com.example", None),
        ("https://api.openai.com@host.example", None),
    ],
)
def test_which_urls_are_openais(data, monkeypatch, url, key):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    assert endpoint.choose(url, None).key == key
    assert endpoint.choose(url, "").key is None


def test_a_redirect_is_not_followed(evaluate, server, other):
    server.answer, server.location = lambda _: 307, f"{other.url}/v1/chat/completions"
    assert f"redirect to {other.url}" in evaluate("--api-key", "secret", status=1)["faults"][0]
    assert not other.keys


def test_a_proxy_does_not_answer_for_a_local_server(evaluate, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    assert evaluate()["accuracy"] == 1 and not other.keys


@pytest.mark.parametrize(
    ("url", "key", "may"),
    [
        ("http://host.example", None, True),
        ("https://host.example", "secret", True),
        ("http://host.example", "secret", False),
        ("http://me:secret@host.example", None, False),
        ("localhost:30000", None, False),
        ("http://[::1]:30000", None, False),
    ],
)
def test_a_proxy_never_gets_a_key_that_it_can_read(data, url, key, may):
    assert endpoint.choose(url, key).may_use_proxy == may


def test_no_key_or_password_is_shown_or_saved(evaluate, server, data):
    server.answer = lambda n: 401 if n else "#### 0"
    result = evaluate("--save", "a", "--api-key", "secret", status=1)
    assert "not with Bearer [key]" in result["faults"][0]
    results = [result, evaluate("--url", "http://me:secret@127.0.0.1:port", status=1)]
    url = server.url.replace("//", "//me:secret@")
    results.append(evaluate("--save", "b", "--url", url, status=1))
    shown = json.dumps(results) + (data / "a").read_text() + (data / "b").read_text()
    (basic,) = server.keys - {"Bearer secret"}
    assert "secret" not in shown and basic.removeprefix("Basic ") not in shown


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "127.0.0.1:99999", "127.0.0.1?a=b"])
def test_a_bad_url_is_named(evaluate, url):
    assert evaluate("--url", url, status=1)["error"].startswith("--url is no URL")
