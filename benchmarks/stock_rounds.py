"""The peer of `freshness`: one `fit()` for each round, a registered model, and a redeployment."""

import logging
import tempfile
from pathlib import Path

import torch
from torch import nn

FEATURES = [f"x{i}" for i in range(32)]


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
    )


def train(config: dict) -> None:
    """Score each batch with the last version, train on it, and report a checkpoint."""
    import ray.train
    import ray.train.torch

    model, champion = network(), network()
    optimizer = torch.optim.Adam(model.parameters())
    if config["resume"]:
        state = torch.load(Path(config["resume"], "state.pt"))
        for part, key in ((model, "model"), (champion, "model"), (optimizer, "optimizer")):
            part.load_state_dict(state[key])
    model, loss_of, scored = ray.train.torch.prepare_model(model), nn.BCEWithLogitsLoss(), 0.0
    for batch in ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=512):
        x, y = torch.stack([batch[name] for name in FEATURES], 1), batch["y"].float()
        with torch.no_grad():
            scored += loss_of(champion(x)[:, 0], y).item()
        optimizer.zero_grad()
        loss_of(model(x)[:, 0], y).backward()
        optimizer.step()
    with tempfile.TemporaryDirectory() as directory:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, Path(directory, "state.pt"))
        ray.train.report({"loss": scored}, ray.train.Checkpoint.from_directory(directory))


class Server:
    def __init__(self, checkpoint: str, version: int) -> None:
        self.model, self.version = network(), version
        self.model.load_state_dict(torch.load(Path(checkpoint, "state.pt"))["model"])

    async def __call__(self, request) -> dict:
        rows = [[row[name] for name in FEATURES] for row in (await request.json())["rows"]]
        with torch.no_grad():
            predictions = self.model(torch.tensor(rows))[:, 0].sigmoid().tolist()
        return {"predictions": predictions, "version": self.version}


class StockPipeline:
    def __init__(self, directory: Path, port: int) -> None:
        import mlflow
        from ray import serve

        for name in ("ray.data", "ray.train", "ray.serve", "mlflow"):
            logging.getLogger(name).setLevel(logging.ERROR)
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        self.registry = mlflow.MlflowClient(f"sqlite:///{directory}/mlflow.db")
        self.registry.create_registered_model("bench")
        self.directory, self.checkpoint = directory, None

    def round(self, path: Path) -> None:
        import ray.data
        from ray import serve
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        result = TorchTrainer(
            train,
            train_loop_config={"resume": self.checkpoint},
            datasets={"train": ray.data.read_parquet(str(path))},
            scaling_config=ScalingConfig(num_workers=1),
            run_config=RunConfig(name=path.stem, storage_path=str(self.directory)),
        ).fit()
        self.checkpoint = result.checkpoint.path
        version = int(self.registry.create_model_version("bench", self.checkpoint).version)
        deployment = serve.deployment(Server, ray_actor_options={"num_cpus": 0})
        serve.run(deployment.bind(self.checkpoint, version))
