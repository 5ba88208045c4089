"""What must hold after a chaos run."""

from contextlib import suppress

import httpx
import numpy as np

from benchmarks.chaos_rig import WORKERS, Rig
from cl_runtime.config.model import ModelConfig
from cl_runtime.store.checkpoints import chunks
from cl_runtime.store.ledger.entries import CommitEntry
from cl_runtime.store.model_store import ModelStore
from tests.support.clusters import find_ray_processes, kill_processes


def commits(store: ModelStore) -> list[CommitEntry]:
    return [entry for _, entry in store.ledger.read() if isinstance(entry, CommitEntry)]


def check_each_row_once(rig: Rig) -> None:
    """Only the training step adds to the replay buffer, and the checkpoint holds it."""
    state = rig.state
    serials = rig.store.checkpoints.load(state.checkpoint).tensors["replay/numbers"][:, 0]
    np.testing.assert_array_equal(np.sort(serials), np.arange(rig.sent))
    assert state.rows["stream"].read == state.rows["stream"].trained == rig.sent


def check_equal_to_replay(rig: Rig) -> None:
    import torch.multiprocessing

    torch.multiprocessing.spawn(_replay, (rig.config, f"file://{rig.directory}/replay"), WORKERS)


def _replay(rank: int, config: ModelConfig, meeting: str) -> None:
    """Train the recorded plans from nothing, each on as many workers as it had, without Ray."""
    from torch import distributed

    from cl_runtime.cluster.readers.round_reader import RoundReader
    from cl_runtime.learning.compute.context import DistributedContext
    from cl_runtime.learning.factory import create_learner

    distributed.init_process_group("gloo", meeting, rank=rank, world_size=WORKERS)
    store, reader = ModelStore(config), RoundReader()
    learner, size = None, 0
    for commit in commits(store):
        if size != (size := int(commit.metrics["workers"])):
            learner = create_learner(
                config, learner and learner.snapshot(), DistributedContext(rank % size, size)
            )
        for plan in commit.plans:
            learner.train(reader.read(config, plan).examples, plan)
    saved = store.checkpoints.load(store.ledger.state.checkpoint).tensors
    replayed = learner.snapshot().tensors
    assert any(name.startswith("model/") for name in replayed)
    for name, tensor in replayed.items():
        assert tensor.tobytes() == saved[name].tobytes(), f"{name} differs from the replay's"
    distributed.destroy_process_group()


def check_champion_is_served_and_mirrored(rig: Rig) -> None:
    def mirrored() -> int | None:
        url = f"{rig.config.mlflow}/api/2.0/mlflow/registered-models/alias"
        with suppress(httpx.TransportError, KeyError):
            reply = httpx.get(url, params={"name": "chaos", "alias": "champion"}, trust_env=False)
            tags = {tag["key"]: tag["value"] for tag in reply.json()["model_version"]["tags"]}
            return int(tags["ledger_version"])
        return None

    rig.wait("not mirrored", lambda: mirrored() == rig.state.promotion_state.champion)
    rig.wait("not served", lambda: (rig.predict() or {}).get("version") in rig.state.versions)


def check_corruption_is_caught(rig: Rig) -> None:
    """Flip a bit of each live version's weights, and make all that holds them load them again."""
    state = rig.state
    for checkpoint in {state.checkpoint, *(v.checkpoint for v in state.versions.values())}:
        data = bytearray(rig.store.blobs.get(chunks.get_key(checkpoint)))
        data[-1] ^= 1
        rig.store.blobs.put(chunks.get_key(checkpoint), bytes(data))
    kill_processes(find_ray_processes("ServeReplica") + find_ray_processes("RayTrainWorker"))
    rig.send(5)
    rig.wait("not detected", lambda: "checksum" in str(rig.state.paused))
    rig.wait("no replica", lambda: rig.predict() is not None)
    assert (rig.predict() or {}).get("version") not in state.versions
    assert not any(rig.predict(version=number) for number in state.versions)
    assert rig.state.round_count == state.round_count
