"""Replicas of the server behind one address.

serve run examples.ray_serve:build model=google/gemma-3-1b-it replicas=2 threads=4
"""

from ray import serve

import gemmule


def build(arguments: dict[str, str]) -> serve.Application:
    threads = int(arguments["threads"])

    @serve.deployment(
        num_replicas=int(arguments["replicas"]),
        ray_actor_options={"num_cpus": threads},
        max_ongoing_requests=64,  # Ray's default of 5 would leave an engine's batches nearly empty
    )
    @serve.ingress(lambda: gemmule.asgi_app(arguments["model"], threads=threads))
    class Gemmule:
        pass

    return Gemmule.bind()
