"""A real cluster of two nodes on this machine."""

import contextlib
import importlib.util
import socket
from pathlib import Path

import httpx
import openai
import pandas as pd
import psutil
import pytest
from helpers import FIXTURE, run_cli
from helpers.batch import line_count, results, run, start, write_lines
from helpers.server import eventually

pytestmark = pytest.mark.xdist_group("ray")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RAY_USAGE_STATS_ENABLED", "RAY_memory_monitor_refresh_ms"):
            patch.setenv(name, "0")
        # On a busy machine, Serve's proxy starts later than the default allows, and is killed.
        patch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "50")
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20}
        nodes = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        try:
            nodes.add_node(**node)
            yield nodes
        finally:
            nodes.shutdown()


def actors_of(node):
    found = []
    for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * ("ray::_Actor" in " ".join(process.cmdline()))
    return found


def test_a_killed_worker_and_a_killed_driver_cost_no_row(cluster, tmp_path):
    rows = [
        {"id": str(index) if index % 2 else index, "prompt": f"question {index}" * bool(index)} for index in range(600)
    ]
    data, out = write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    options = ("--ray", cluster.address, "--max-tokens", 6)
    with start(data, out, *options, until_lines=70) as driver:
        driver.kill()
    nodes, written = cluster.list_all_nodes(), line_count(out)
    eventually(lambda: not any(map(actors_of, nodes)))
    with start(data, out, *options, until_lines=0) as driver:
        actors = eventually(lambda: all(found := list(map(actors_of, nodes))) and found)  # one on each node
        eventually(lambda: line_count(out) > written)
        for (process,) in actors:  # whichever has a task at this moment
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        assert line_count(out) < 600
        assert "1 of 600 rows failed" in driver.stderr.read()
    run(data, tmp_path / "local.jsonl", load={"threads": 1})
    assert results(out) == results(tmp_path / "local.jsonl")


def test_an_embedder_runs_on_the_cluster_with_one_load_for_each_actor(cluster, embedder, tmp_path, monkeypatch):
    import ray

    data = write_lines(tmp_path / "in.jsonl", [{"text": f"note {index}"} for index in range(40)])
    options = {"source": embedder(1).folder, "sampling": {}, "load": {"tuned": None, "threads": 1}}
    monkeypatch.setattr("gemmule.batch.cluster.TASK_ROWS", 2)
    actors = []
    shutdown = ray.shutdown

    def count_and_shut_down():
        job = ray.get_runtime_context().get_job_id()
        actors.extend(each for each in ray._private.state.actors().values() if each["JobID"] == job)
        shutdown()

    monkeypatch.setattr(ray, "shutdown", count_and_shut_down)
    run(data, tmp_path / "ray.parquet", ray=cluster.address, **options)
    run(data, tmp_path / "local.parquet", **options)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "ray.parquet"), pd.read_parquet(tmp_path / "local.parquet")
    )
    assert len(actors) == 2


def test_errors_name_their_cause(cluster, tmp_path):
    command = ("batch", FIXTURE, write_lines(tmp_path / "in.jsonl", [{"prompt": "a"}]), tmp_path / "out.jsonl", "--ray")
    for options, cause in [
        ((cluster.address, "--memory", "1MB"), "On the worker"),
        ((f"127.0.0.1:{free_port()}",), "No Ray cluster answers"),
    ]:
        done = run_cli(*command, *options)
        assert done.returncode == 1 and cause in done.stderr


def test_the_ray_serve_example(cluster, model):
    import ray
    from ray import serve

    spec = importlib.util.spec_from_file_location("example", Path(__file__).parents[2] / "examples" / "ray_serve.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    ray.init(cluster.address, log_to_driver=False)
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": (port := free_port())})
        serve.run(example.build({"model": str(FIXTURE), "replicas": "2", "threads": "1"}))
        assert serve.status().applications["default"].deployments["Gemmule"].replica_states == {"RUNNING": 2}
        url, direct = f"http://127.0.0.1:{port}", openai.DefaultHttpxClient(trust_env=False)
        assert httpx.get(f"{url}/health", trust_env=False).status_code == 200
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none", http_client=direct).completions.create
        options = {"temperature": 0, "max_tokens": 8}
        for _ in range(6):
            chunks = create(model="hf", prompt="Hello", stream=True, **options)
            assert "".join(chunk.choices[0].text for chunk in chunks) == model.generate("Hello", **options).text
    finally:
        serve.shutdown()
        ray.shutdown()
