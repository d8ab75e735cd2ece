"""`specdec serve`: an OpenAI-compatible server."""

import gc
import logging
import os
import signal
from contextlib import ExitStack
from dataclasses import replace

from specdec.cli import build
from specdec.cli.job import Job
from specdec.costs import CostTable
from specdec.engine import Engine
from specdec.errors import SpecdecError
from specdec.options.schema import Config
from specdec.runs.arms import PlannedArm, request_of
from specdec.runs.inputs import fitting_costs
from specdec.serving.budgets import default_budgets
from specdec.store.job import hold
from specdec.target import PrefixCache
from specdec.target.network import PREFILL_CHUNK
from specdec.training.online import save_learned

log = logging.getLogger(__name__)

CPU_PREFILL_CHUNK = 64  # since a new request waits for the pass that holds it
PREFIX_BLOCK = 64  # so that no client can guess at another's prompt a token at a time


def main(config: Config, job: Job) -> None:
    try:
        from specdec.serving.privacy import LogFilter, public_name
        from specdec.serving.records import TrafficFolder
        from specdec.serving.server import KEY_VARIABLE, Address, Server
    except ModuleNotFoundError as error:
        raise SpecdecError(
            f'Serving needs {error.name}. In the checkout: pip install ".[serve]"'
        ) from error
    serve, key = config.serve, os.environ.get(KEY_VARIABLE) or None
    if (serve.keep_text or serve.keep_learned) and config.output_dir is None:
        option = "keep_text" if serve.keep_text else "keep_learned"
        raise SpecdecError(f"serve.{option} has nowhere to keep it. Give an output_dir.")
    if config.grammar.json_schema or config.grammar.regex:
        raise SpecdecError("A server has no grammar. Give each request its response_format.")
    defaults = replace(request_of(config), template_kwargs=config.chat.template_kwargs)
    with ExitStack() as stack:
        outlets = [*logging.getLogger("specdec").handlers, logging.getLogger("uvicorn.error")]
        for outlet in outlets:
            outlet.addFilter(log_filter := LogFilter())
            stack.callback(outlet.removeFilter, log_filter)
        address = Address(config.host, config.port, key, serve.allow_no_key)
        stack.enter_context(address.socket)
        arm = build.plan(config)
        folder = TrafficFolder(job.folder, arm.saved_options())
        if config.output_dir is not None:
            stack.enter_context(hold(folder))
        engine, costs = build_engine(arm)
        recorders = []
        if config.output_dir and costs:
            recorders.append(folder.recorder(engine, costs, serve.keep_text))
        server = Server(engine, address, defaults, serve.queue, serve.grace_seconds, recorders)
        for kind in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, kind, signal.signal(kind, lambda *_: server.stop()))
        log.info("%s\n%s", engine.target.describe(), _set_up(engine, config.max_tokens))
        gc.freeze()  # a collection that walked the libraries' objects would stall every stream
        stack.callback(gc.unfreeze)
        print(f"Serving {public_name(engine.target.name)} at {address.url}/v1", flush=True)
        server.run()
        if serve.keep_learned:
            save_learned(engine.drafter, recorders[0].folder)
    log.info("Stopped.%s", f" Records are in {job.folder}" if recorders else "")


def build_engine(arm: PlannedArm) -> tuple[Engine, CostTable | None]:
    config, drafter = arm.config, arm.drafter
    target = build.build_target(config)
    costs = arm.costs
    if drafter or config.output_dir is not None:  # only a gate and the records read the table
        costs = fitting_costs(costs, target, [drafter] if drafter else [])
    if drafter:
        drafter.attach(target)
    cache_bytes, prefix_bytes = default_budgets(target)
    if config.serve.cache_bytes is not None:
        cache_bytes = config.serve.cache_bytes
    if config.serve.prefix_bytes is not None:
        prefix_bytes = config.serve.prefix_bytes
    log.info("Caches may take %.1f GB, and prefixes %.1f GB", cache_bytes / 1e9, prefix_bytes / 1e9)
    chunk = CPU_PREFILL_CHUNK if target.kernels.native else PREFILL_CHUNK
    engine = Engine(
        target,
        drafter,
        arm.gate,
        costs,
        accept=arm.rule,
        batch_size=config.batch_size,
        cache_bytes=cache_bytes,
        prefix_cache=PrefixCache(target, prefix_bytes, PREFIX_BLOCK) if prefix_bytes else None,
        prefill_chunk=chunk,
        prefill_beside=chunk // 4,  # on a CPU, such a pass takes about five plain steps
    )
    return engine, costs


def _set_up(engine: Engine, max_tokens: int) -> str:
    drafter, rule = engine.drafter, engine.rule
    drafting = f"Drafting with {drafter.name}, gate {engine.gate.name}" if drafter else "No drafter"
    lossy = f", with the lossy rule {rule.name}" if rule.lossy else ""
    return f"{drafting}{lossy}; batch_size={engine.batch_size}, max_tokens={max_tokens}"
