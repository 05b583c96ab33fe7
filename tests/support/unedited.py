"""Programs for test_launcher.py, written for stock torch. They never import asyncobj.

torchrun ... -m tests.support.unedited NAME FOLDER

`lightning`, `fabric` and `spawn` start their own ranks when Python runs them directly.

Each rank writes its result, and which library's code ran for each object call. A profile hook sees
that on every thread, however the caller came by the function.
"""

import json
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

NAMES = {"all_gather_object", "gather_object"}
NAMES |= {f"{verb}_object_list" for verb in ("broadcast", "scatter", "send", "recv")}
LIBRARIES = {"torch.distributed.distributed_c10d": "torch", "asyncobj._api.functions": "asyncobj"}
calls = {"torch": [], "asyncobj": []}


def record(frame, event, _):
    is_object_call = event == "call" and frame.f_code.co_name in NAMES
    if is_object_call and (library := LIBRARIES.get(frame.f_globals["__name__"])):
        calls[library].append(frame.f_code.co_name)


def watch():
    """The programs call this after their imports, which the hook would slow down."""
    threading.setprofile(record)
    sys.setprofile(record)
    torch.manual_seed(0)


def batches():
    return torch.utils.data.DataLoader(torch.arange(26.0).view(13, 2) / 26, batch_size=2)


def accelerate(folder):
    from accelerate import Accelerator
    from accelerate.utils import broadcast_object_list

    watch()
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, batches())
    records = []
    for batch in loader:
        outputs = model(batch)
        accelerator.backward(outputs.square().mean())
        optimizer.step()
        records += accelerator.gather_for_metrics([{"output": y.item()} for y in outputs])
    return records, broadcast_object_list([f"from {accelerator.process_index}"], from_process=1)


def lightning(folder):
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            loss = self.layer(batch).square().mean()
            self.log("loss", loss, on_epoch=True, on_step=False, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    watch()
    model, saver = Model(), L.pytorch.callbacks.ModelCheckpoint(folder, monitor="loss")
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        callbacks=[saver],
        default_root_dir=folder,
        enable_progress_bar=False,
    )
    trainer.fit(model, batches())
    best = Path(saver.best_model_path).name, saver.best_model_score.item()
    return model.layer.weight.tolist(), best, trainer.strategy.broadcast(trainer.global_rank)


def checkpoint(folder):
    import torch.distributed.checkpoint as dcp

    watch()
    dist.init_process_group("gloo")

    def state(scale):
        own = torch.full((3,), scale * (dist.get_rank() + 1))
        return {"weight": torch.arange(6) * scale, f"own{dist.get_rank()}": own}

    dcp.async_save(state(2), checkpoint_id=folder / "saved").result()
    dcp.load(loaded := state(0), checkpoint_id=folder / "saved")
    return {name: tensor.tolist() for name, tensor in loaded.items()}


def fabric(folder):
    from lightning.fabric import Fabric

    watch()
    (launched := Fabric(accelerator="cpu", devices=2, strategy="ddp")).launch()
    return launched.broadcast({"a": launched.global_rank + 1})


def spawned(rank, folder):
    watch()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    dist.all_gather_object(out := [None] * 2, {"rank": rank})
    report(out, folder)


def report(result, folder):
    text = json.dumps({"result": result, "calls": calls})
    (folder / f"{dist.get_rank()}.json").write_text(text)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    if name == "spawn":
        torch.multiprocessing.spawn(spawned, (folder,), nprocs=2)
    else:
        report(globals()[name](folder), folder)
