"""Bad input gets one line, a non-zero exit, and leaves nothing behind."""

import http.server
import os
import socket
import subprocess
import sys
import threading

import matplotlib.figure  # noqa: F401  (its first import would write a cache into a test's folder)
import pytest


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["rnu"], "Unknown command 'rnu'"),
        (["run", "max_token=5"], "Did you mean 'max_tokens'"),
        (["run", "sampling.temprature=1"], "Did you mean 'sampling.temperature'"),
        (["run", "+extra=1"], "Unknown option 'extra'"),
        (["run", "+drafter.depth=1"], "depth"),
        (["run", "drafter.acceptance=0.5"], "The chosen drafter has no option"),
        (["run", "drafter=eagle"], "dspark, eagle3"),
        (["run", "target=gpt5"], "Unknown target 'gpt5'"),
        (["run", "gate=fixed", "gate.width=-1"], "width must be a whole number from 0"),
        (["run", "gate.width=1,2"], "Add -m"),
        (["run", "gate._target_=drafters.NgramDrafter", "~gate.width"], "is no Gate"),
        (["run", "gate=custom"], "gate._target_ has no value"),
        (["run", "+accept.bias=1"], "no option 'accept.bias'"),
        (["run", "accept._target_=specdec.FixedGate"], "specdec.FixedGate is no"),
        (["run", "max_tokens=many"], "Bad value for max_tokens"),
        (["run", "max_tokens=-1"], "max_tokens must be"),
        (["run", "sampling.top_p=7"], "top_p must be"),
        (["run", "target.weights=q7"], "Choose one of: stored"),
        (["run", "target.kv_bits=2"], "kv_bits must be 8 or 4"),
        (["quantize"], "nothing to convert"),
        (["report"], "Give runs=DIR"),
        (["report", "runs=absent"], "is no folder"),
        (["run", "logger=tensorboard"], "Choose wandb"),
        (["run", "data.template=Say"], "has no {prompt}"),
        (["run", "target.path=/no/such/folder"], "neither a folder nor a hub name"),
        (["run", "data.path=absent.jsonl"], "Cannot read absent.jsonl"),
        (["run", "target.adapter=absent"], "no adapter_config.json"),
        (["run", "target=gemma4-e2b", "drafter=model"], "names no small model"),
        (["run", "drafter=null"], "Use drafter=none"),
        (["run", "data.path=~nobody-at-all/p"], "Cannot read"),
        (["check", "sampling.temperature=1"], "judges greedy decoding"),
        (["run", "batch_size=0"], "batch_size must be"),
        (["run", "data.limit=0"], "data.limit must be"),
        (["run", "costs=absent.json"], "Cannot read the cost table"),
        (["run", "absent.yaml"], "no config file"),
        (["run", "seed=(é"], "in quotes"),
        (["run", "-m", "seed=shuffle(range(1000000000))"], "over 10,000 jobs. Give seed"),
        (["run", "-m", "seed=range(0,1,1e-12)", "drafter=glob(*)"], "over 10,000 jobs"),
        (["run", "-m", "experiment=paper-depth", "seed=range(501)"], "over 10,000 jobs"),
        (["run", "-m", "seed=range(5,0)"], "gives no values"),
        (["run", "-m", r"output_dir=\${oc.env:HOME}"], "may not hold the text"),
        (["train", "drafter=mtp", "train.evaluations=1001"], "evaluations must be"),
        (["run", "prompt=\udce9"], "neither UTF-8"),
        (["run", "--fast"], "Unknown flag --fast"),
        (["run", "prompt=" + "a" * 2000], "context holds 1,024 tokens"),
        (["generate", "prompt=" + "a" * 2000], "context holds 1,024 tokens"),
        (["generate", "prompt="], "prompt is empty"),
        (["generate"], "prompt is empty"),
        (["generate", "prompt=Why", "is"], "needs quotes"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_bad_options(cli, tmp_path, words, cause):
    done = cli(*words)
    assert (done.status, done.out) == (1, "")
    assert cause in done.err
    assert done.err.count("\n") == 1
    # All that may be left is the cache's folder for taking turns at the cores.
    assert {path.name for path in tmp_path.iterdir()} <= {"cache"}
    assert {path.name for path in tmp_path.glob("cache/*/*")} <= {"cores"}


def ask_hub_at(port, tmp_path):
    env = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "specdec", "generate", "prompt=hi", "target.path=some/model"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    return line


def test_an_unknown_model(tmp_path):
    class EmptyHub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            line = ask_hub_at(server.server_port, tmp_path)
        finally:
            server.shutdown()
    assert "No folder or hub model is named some/model" in line


def test_no_network(tmp_path):
    with socket.socket() as silent:  # bound but not listening, so connections are refused
        silent.bind(("127.0.0.1", 0))
        assert "Check the network" in ask_hub_at(silent.getsockname()[1], tmp_path)
