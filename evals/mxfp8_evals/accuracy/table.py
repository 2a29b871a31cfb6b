"""Serve a model unquantized, quantized online, converted and reloaded, and score each on GSM8K."""

import argparse
import http.client
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxfp8_evals.accuracy import (
    batches,
    identity,
    pretrained,
    problems,
    prompts,
    provenance,
    recipes,
    runs,
    scores,
)
from mxfp8_evals.accuracy.problems import Problem
from mxfp8_evals.accuracy.runs import Answer, Run
from mxfp8_evals.common import servers
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.weight_files import weight_files
from mxfp8_plugin.cli import console, quantize
from mxfp8_plugin.runtime.settings import read_settings

_OWN_FLAGS = ("--host", "--port", "--model-path", "--quantization", "--load-format")


class _Row(NamedTuple):
    name: str
    flags: Sequence[str]
    converted: bool = False
    reloads: bool = False


class _Batch(NamedTuple):
    asked: Sequence[Problem]
    tokens: batches.Batch


def _flags(text: str) -> list[str]:
    try:
        flags = shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
    for flag in flags:
        name = flag.partition("=")[0]  # SGLang accepts abbreviated flags
        if len(name) > 2 and any(own.startswith(name) for own in _OWN_FLAGS):
            raise argparse.ArgumentTypeError(f"{flag} is set by this command")
        # The flags are saved and printed, and a key would lock this command out of its server.
        if name.startswith(("--api", "--admin")):
            raise argparse.ArgumentTypeError(f"{name} cannot be used: this command sets the key")
    return flags


def _add_recipe_keys(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = parser.add_argument
    add("--model", help="an unquantized checkpoint's folder or hub id")
    prompts.add_arguments(parser)
    add("--batch", type=console.positive, default=256, help="questions at once (default: 256)")
    for name, whose in (
        ("server", "every"),
        ("baseline", "the unquantized"),
        ("mxfp8", "each MXFP8"),
    ):
        add(f"--{name}-flags", type=_flags, default=[], metavar="FLAGS", help=f"for {whose} server")
    return parser


def _recipe_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    return _add_recipe_keys(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--recipe", help=f"a TOML file of these flags, or one of {', '.join(recipes.names())}")
    add("--save", type=Path, required=True, help="the folder of answers, resumed if it exists")
    _add_recipe_keys(parser)
    # Every default is None, which marks a flag that was not given and that the recipe may set.
    parser.set_defaults(**dict.fromkeys(vars(_recipe_parser().parse_args([]))))


def _with_recipe(given: argparse.Namespace) -> argparse.Namespace:
    parser = _recipe_parser()
    args = recipes.read(given.recipe, parser) if given.recipe else parser.parse_args([])
    if given.data or given.platinum:
        args.data, args.platinum = None, False
    vars(args).update((key, value) for key, value in vars(given).items() if value is not None)
    if not args.model:
        raise ValueError("name a --model, or a --recipe that does")
    return args


def _rows(args: argparse.Namespace) -> list[_Row]:
    common = [*([] if torch.cuda.is_available() else ["--device", "cpu"]), *args.server_flags]
    mxfp8 = [*common, *args.mxfp8_flags]
    return [
        _Row("baseline", [*common, *args.baseline_flags]),
        _Row("online", [*mxfp8, "--quantization", "mxfp8"]),
        _Row("converted", mxfp8, converted=True),
        # This server starts from random weights, so that an update that did nothing cannot pass.
        _Row("reloaded", [*mxfp8, "--load-format", "dummy"], converted=True, reloads=True),
    ]


@contextmanager
def _converted(source: Path, parent: Path, ignore: Sequence[str]) -> Iterator[Path]:
    parser = argparse.ArgumentParser()
    quantize.add_arguments(parser)
    with tempfile.TemporaryDirectory(prefix="checkpoint-", dir=parent) as scratch:
        folder = Path(scratch, "mxfp8").resolve()
        # Converting on the CPU leaves the GPU's memory to the servers.
        flags = ["--device=cpu", *(f"--ignore={pattern}" for pattern in ignore)]
        quantize.run(parser.parse_args([str(source), str(folder), *flags]))
        yield folder


def _confirm(run: Run, server: dict[str, Any], modified: dict[Path, int]) -> None:
    """Refuses answers that another checkpoint, release or device gave."""
    reason = identity.difference(run.server, server, vouched=False)
    # If the saved run does not identify its server, only the files' modification times can.
    newest = max(modified, key=modified.__getitem__)
    if not run.server and modified[newest] > run.path.stat().st_mtime_ns:
        reason = f"{newest} has changed since"
    if reason:
        raise ValueError(
            f"{run.path} holds another server's answers: {reason}. Give this run another --save"
        )


def _ask(
    row: _Row,
    model: Path,
    pending: Sequence[_Batch],
    max_tokens: int,
    run: Run,
    check: Callable[[], None],
) -> None:
    log = run.path.with_suffix(".log")
    with servers.running(model, row.flags) as server:
        server.timeout = None  # a large batch can take arbitrarily long
        try:
            if row.name != "baseline" and "] mxfp8:" not in server.log.read_text(errors="replace"):
                raise ValueError("it logged no `mxfp8:` line, so the plugin is not serving")
            if row.reloads:
                server.post("/update_weights_from_disk", model_path=str(model), load_format="auto")
            if "cpu" not in row.flags:
                batches.warm_up(server, pending[0].tokens)
            for batch in console.steps(row.name, pending):
                replies = batches.answer(server, batch.tokens, max_tokens)
                check()
                for problem, reply in zip(batch.asked, replies, strict=True):
                    run.append(Answer(problem.question, problems.label(problem), *reply))
        except (ValueError, OSError, http.client.HTTPException) as error:
            raise ValueError(f"the {row.name} server failed (see {log}): {error}") from None
        finally:
            log.write_bytes(server.log.read_bytes())


def _report(
    rows: Sequence[_Row], paths: dict[str, Path], asked: Sequence[Problem], batch: int
) -> list[dict[str, Any]]:
    saved = {name: runs.read(path)[1] for name, path in paths.items()}
    answers = {name: [run[problem.question] for problem in asked] for name, run in saved.items()}
    report = []
    for row in rows:
        own = answers[row.name]
        tokens, seconds = sum(a.tokens or 0 for a in own), sum(a.seconds for a in own[::batch])
        against = {
            f"against_{name}": scores.paired(list(zip(answers[name], own, strict=True)))
            for name in ("baseline", "online")
        }
        report.append(
            {
                "server": row.name,
                "flags": list(row.flags),
                **scores.summary(own),
                "output_tokens_per_second": tokens / seconds,
                **against,
            }
        )
    return report


def run(given: argparse.Namespace) -> dict[str, Any]:
    args, plugin = _with_recipe(given), read_settings()
    shots, asked = prompts.choose(args)
    source, rows = files.locate(args.model).resolve(), _rows(args)
    pretrained.unquantized(source)
    modified, origin = provenance.modified(source), provenance.identify(source)
    weights = [(path.name, path.stat().st_mtime_ns) for path in weight_files(source).paths]
    tokens = batches.encode(source, shots, asked, args.prompt == "chat")
    starts = range(0, len(asked), args.batch)
    every = [_Batch(asked[i : i + args.batch], tokens[i : i + args.batch]) for i in starts]
    settings = prompts.settings(args, args.model, shots) | {
        "batch": args.batch,
        "num_questions": len(asked),
        "questions": prompts.digest((asked, tokens)),
        "weight_files": prompts.digest(weights),
    }
    mode = {"compute": plugin.compute, "ignore": plugin.ignore.texts, "fuse": plugin.fuse}
    args.save.mkdir(parents=True, exist_ok=True)
    paths = {row.name: args.save / f"{row.name}.jsonl" for row in rows}
    unchanged = partial(provenance.check_unchanged, source, modified)
    with ExitStack() as stack:
        opened, pending = {}, {}
        for row in rows:
            own = {"server_flags": row.flags, **({} if row.name == "baseline" else mode)}
            tiles = None if row.name == "baseline" else plugin.tiles
            server = {**origin, "MXFP8_TILES": tiles and str(tiles)}
            opened[row.name] = stack.enter_context(
                runs.resume(paths[row.name], settings | own, server)
            )
            _confirm(opened[row.name], server, modified)
            saved = opened[row.name].saved
            pending[row.name] = [b for b in every if any(p.question not in saved for p in b.asked)]
        if any(pending.values()):
            # Convert first, so that a model that cannot be quantized is refused before any server
            # starts.
            converted = stack.enter_context(_converted(source, args.save, plugin.ignore.texts))
            for row in (row for row in rows if pending[row.name]):
                model = converted if row.converted else source
                _ask(row, model, pending[row.name], args.max_tokens, opened[row.name], unchanged)
    report = _report(rows, paths, asked, args.batch)
    differing = {
        r["server"]: len(asked) - r["against_online"]["identical_texts"] for r in report[2:]
    }
    return {
        "model": args.model,
        "questions": len(asked),
        "rows": report,
        "saved": str(args.save),
        "faults": [
            f"{n} {name} answers differ from online's" for name, n in differing.items() if n
        ],
    }


def _cells(row: dict[str, Any]) -> list[object]:
    pair, is_baseline = row["against_baseline"], row["server"] == "baseline"
    compared = [
        len(pair["only_first_right"]),
        len(pair["only_second_right"]),
        row["against_online"]["identical_texts"],
    ]
    return [
        row["server"],
        f"{row['accuracy']:.1%}",
        "{:.1%} to {:.1%}".format(*row["interval"]),
        f"{row['cut_short']:.1%}",
        f"{row['output_tokens_per_second']:,.1f}",
        *([""] * len(compared) if is_baseline else compared),
    ]


def render(result: dict[str, Any]) -> str:
    header = ["Server", "Accuracy", "95% interval", "Cut short", "Tokens/s"]
    header += ["Lost", "Gained", "Same text as online"]
    p_value = result["rows"][1]["against_baseline"]["p_value"]
    lines = [
        console.printable(f"{result['model']}: {result['questions']} questions"),
        console.table(header, map(_cells, result["rows"])),
        f"Online against the baseline, {scores.verdict(p_value)}",
        *(f"FAULT: {failure}" for failure in result["faults"]),
        console.printable(f"Saved in {result['saved']}"),
    ]
    return "\n".join(lines)
