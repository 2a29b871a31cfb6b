"""Starts SGLang from Python, as trainers do. Nothing here imports or loads the plugin.

Usage: launchers.py python|engine|ray FLAGS, where each flag is named as its field of `ServerArgs`.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from contextlib import suppress

PROMPT = list(range(2, 130))


def keywords(flags):
    found = {}
    for word in flags:
        if word.startswith("--"):
            found[name := word[2:].replace("-", "_")] = True
            continue
        found[name] = word
        with suppress(ValueError):
            found[name] = json.loads(word)
    return found


def python(flags):
    """The way of miles and slime."""
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import ServerArgs

    spawn = multiprocessing.get_context("spawn")
    server = spawn.Process(target=launch_server, args=(ServerArgs(**keywords(flags)),))
    server.start()
    server.join()
    sys.exit(1)


def engine(flags):
    """Writes what a server would answer to engine.json."""
    import sglang

    served = sglang.Engine(**keywords(flags), log_level="info")
    reply = served.generate(
        input_ids=PROMPT,
        sampling_params={"temperature": 0, "max_new_tokens": 1},
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=512,
    )
    with open("engine.json", "w") as file:
        json.dump([served.get_server_info()["mxfp8"], reply["meta_info"]], file)
    served.shutdown()


def ray(flags):
    """`--use-ray` on a cluster of its own. Ray counts a GPU for each rank, whatever the device."""
    import ray
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    # Even with the dashboard and usage statistics off, this process asks cloud metadata servers.
    ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
    ray.init(
        address="local",
        num_gpus=1,
        include_dashboard=False,
        object_store_memory=1 << 27,
        _node_ip_address="127.0.0.1",
        _temp_dir=tempfile.mkdtemp(),  # a test's own folder is too long for a socket's name
    )
    run_server(prepare_server_args([*flags, "--use-ray"]))


if __name__ == "__main__":
    # Without the second, Ray looks for an address that other machines can reach, and listens there.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    {"python": python, "engine": engine, "ray": ray}[sys.argv[1]](sys.argv[2:])
