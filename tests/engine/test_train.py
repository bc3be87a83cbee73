import errno
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from itertools import count

import pytest
import safetensors.torch
import timm
import torch

import cpseg_fast
from cpseg_fast.data.coco import read_coco
from cpseg_fast.engine.evaluate import evaluate_dataset
from cpseg_fast.engine.reporting.curves import write_curves
from cpseg_fast.engine.run import CHECKPOINT_FILE, LOG_FILE, WEIGHTS_FILE, Run, read_tensors, write_tensors
from cpseg_fast.engine.train import train
from cpseg_fast.engine.training import trainer
from cpseg_fast.engine.training.optimizer import Optimizer


@pytest.fixture(autouse=True)
def skip_plots_and_overlays(monkeypatch):
    """Plots and overlays take longer than these runs. The `trained` fixture covers them."""
    monkeypatch.setattr(trainer, "write_curves", lambda *args: None)
    monkeypatch.setattr(trainer, "select_samples", lambda *args: [])


def assert_same_weights(a, b):
    torch.testing.assert_close(Run.open(a).read_weights(), Run.open(b).read_weights(), rtol=0, atol=0)


def build_train_command(arguments):
    options = []
    for name, value in arguments.items():
        options += [f"--{name.replace('_', '-')}", *map(str, value if isinstance(value, tuple) else [value])]
    return ["-m", "cpseg_fast", "train", *options]


def test_learns_rings_crescents_and_two_part_objects(trained, shapes, tmp_path):
    metrics = evaluate_dataset(
        cpseg_fast.load(trained.directory, "cpu"), read_coco(shapes.images, shapes.val), tmp_path
    )
    # A ring with its hole filled has an IoU of 0.7, and so an AP of 50 at most.
    assert all(ap > 60 for ap in metrics["mask_ap_by_class"].values()), metrics
    assert metrics["mask_ap"] == pytest.approx(trained.read_log()[-1]["mask_ap"], abs=0.1)


@pytest.mark.deep
def test_timm_backbone_loads_pretrained_weights(tiny, tmp_path, monkeypatch):
    """Downloads 47 MB from the Hugging Face hub."""
    run = train(**tiny, out=tmp_path, recipe="large", backbone="resnet18", steps=2)
    pretrained = timm.create_model("resnet18", pretrained=True, features_only=True).state_dict()
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)  # opening a run downloads nothing
    loaded = cpseg_fast.load(run.directory, "cpu").model.pyramid.backbone.state_dict()
    torch.testing.assert_close(loaded, pretrained, rtol=0, atol=1e-4)
    assert torch.equal(loaded["bn1.running_var"], pretrained["bn1.running_var"])
    assert not torch.equal(loaded["conv1.weight"], pretrained["conv1.weight"])


def test_run_directory_contents(trained):
    names = {path.name for path in trained.directory.iterdir()}
    assert names == {
        "config.json",
        "weights.safetensors",
        CHECKPOINT_FILE,
        "metrics.jsonl",
        "curves.png",
        "samples",
    }
    assert len(list((trained.directory / "samples").iterdir())) == 6
    saved = json.loads((trained.directory / "config.json").read_text())
    assert (saved["format_version"], saved["classes"]) == (2, ["ring", "crescent", "pair"])
    assert Run.open(trained.directory) == trained


@pytest.mark.parametrize(
    "settings",
    [{}, {"optimizer": "sgd", "precision": "float32"}, {"optimizer": "adamw", "precision": "float16"}],
    ids=str,
)
def test_resumed_run_matches_uninterrupted_run(tiny, tmp_path, monkeypatch, settings):
    tiny |= {"steps": 8, "checkpoint_seconds": 0, **settings}
    uninterrupted = train(out=tmp_path / "uninterrupted", **tiny)
    update, calls = Optimizer.update, count()

    def update_and_interrupt(*args):
        update(*args)
        if next(calls) in (0, 4):
            raise KeyboardInterrupt

    monkeypatch.setattr(Optimizer, "update", update_and_interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(out=tmp_path / "resumed", resume=True, **tiny)
    resumed = train(out=tmp_path / "resumed", resume=True, **tiny)
    assert next(calls) == 10  # only the two interrupted steps were repeated
    assert_same_weights(uninterrupted.directory, resumed.directory)
    assert [entry["loss"] for entry in resumed.read_log()] == [
        entry["loss"] for entry in uninterrupted.read_log()
    ]


@pytest.mark.parametrize(
    "failing_write",
    [pytest.param(index, marks=() if index in (0, 3, 4, 9) else pytest.mark.deep) for index in range(10)],
)
def test_resume_after_full_disk_at_any_write(tiny, tmp_path, monkeypatch, failing_write):
    tiny |= {"steps": 3, "checkpoint_seconds": 0}
    train(out=tmp_path / "uninterrupted", **tiny)
    calls = count()

    def fail_fsync(descriptor):
        if next(calls) == failing_write:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match=r"No space left.*full"):
        train(out=tmp_path / "full", **tiny)
    assert not list((tmp_path / "full").glob(".*"))
    if failing_write > 3:  # the first checkpoint was complete
        cpseg_fast.load(tmp_path / "full")
    train(out=tmp_path / "full", resume=True, **tiny)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "full")


def read_checkpoint_step(run_directory):
    path = run_directory / CHECKPOINT_FILE
    return read_tensors(path)[1]["step"] if path.exists() else 0


@pytest.mark.deep
def test_resume_after_sigkill_matches_uninterrupted_run(tiny, tmp_path):
    tiny |= {"steps": 200, "checkpoint_seconds": 0.02}
    subprocess.run(
        [sys.executable, *build_train_command(tiny | {"out": tmp_path / "uninterrupted"})], check=True
    )
    resume = [sys.executable, *build_train_command(tiny | {"out": tmp_path / "killed"}), "--resume"]
    for delay_ms in random.Random(0).choices(range(100), k=4):
        first_step = read_checkpoint_step(tmp_path / "killed")
        with subprocess.Popen(resume) as process:
            while process.poll() is None and read_checkpoint_step(tmp_path / "killed") == first_step:
                time.sleep(0.02)
            time.sleep(delay_ms / 1000)
            process.kill()
    assert 0 < read_checkpoint_step(tmp_path / "killed") < 200
    subprocess.run(resume, check=True)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "killed")


def test_existing_run_is_not_overwritten(tiny, shapes, tmp_path):
    train(out=tmp_path, steps=1, **tiny)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    invalid_arguments = {
        "already holds a run": {},
        "has seed 0, which --resume cannot change to 5": {"resume": True, "seed": 5},
        "trained on other annotations": {"resume": True, "annotations": shapes.train},
    }
    for message, arguments in invalid_arguments.items():
        with pytest.raises(ValueError, match=message):
            train(out=tmp_path, steps=2, **tiny | arguments)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    assert train(out=tmp_path, steps=3, resume=True, **tiny).read_log()[-1]["step"] == 3
    (tmp_path / CHECKPOINT_FILE).unlink()
    with pytest.raises(ValueError, match="--init-from"):
        train(out=tmp_path, resume=True, **tiny)


def test_resume_continues_with_corrupt_or_missing_log(tiny, tmp_path):
    tiny |= {"out": tmp_path, "resume": True, "checkpoint_seconds": 0}
    run, path = train(steps=3, **tiny), tmp_path / LOG_FILE
    first, second, third = path.read_bytes().splitlines(keepends=True)
    invalid_lines = b'7\n["step"]\n{}\n{"step": "1"}\n\xff\n' + bytes(len(second)) + b"\n"
    path.write_bytes(first + invalid_lines + third[:20])
    assert [entry["step"] for entry in train(steps=4, **tiny).read_log()] == [1, 4]

    path.unlink()
    write_curves(run, train(steps=4, **tiny).read_log())
    assert [entry["step"] for entry in train(steps=5, **tiny).read_log()] == [5]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
        lambda data: data[len(data) // 2 :].rjust(len(data), b"\0"),
        lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:],
        lambda data: data.replace(b'"F32"', b'"I32"', 1),
        lambda data: b"",
    ],
    ids=["zeroed end", "zeroed start", "one bit", "dtype", "empty"],
)
def test_corrupt_tensor_files_are_rejected_by_name(tiny, tmp_path, corrupt):
    tiny |= {"out": tmp_path, "resume": True, "steps": 1}
    train(**tiny)
    weights_path, checkpoint_path = tmp_path / WEIGHTS_FILE, tmp_path / CHECKPOINT_FILE
    expected = weights_path.read_bytes()
    weights_path.write_bytes(corrupt(expected))
    with pytest.raises(ValueError, match=r"weights\.safetensors is corrupt"):
        cpseg_fast.load(tmp_path)
    train(**tiny)  # rewrites the weights from the checkpoint
    checkpoint_path.write_bytes(corrupt(checkpoint_path.read_bytes()))
    with pytest.raises(ValueError, match=r"checkpoint\.safetensors is corrupt"):
        train(**tiny)
    assert weights_path.read_bytes() == expected


def test_checksum_covers_metadata_and_any_tensor_layout(tmp_path):
    path, values = tmp_path / CHECKPOINT_FILE, torch.arange(6.0).view(2, 3)
    tensors = {"scalar": torch.tensor(3), "empty": torch.zeros(0, 2), "strided": values.clone()[:1, 1]}
    tensors |= {"transposed": values.T, "bfloat16": values.bfloat16()}
    write_tensors(path, tensors, {"step": 1234})
    torch.testing.assert_close(read_tensors(path), (tensors, {"step": 1234}))
    path.write_bytes(path.read_bytes().replace(b": 1234", b": 1235"))
    with pytest.raises(ValueError, match="its checksum is"):
        read_tensors(path)


def test_checkpoint_without_checksum_resumes(tiny, tmp_path):
    train(out=tmp_path, steps=1, **tiny)
    tensors, metadata = read_tensors(tmp_path / CHECKPOINT_FILE)
    safetensors.torch.save_file(tensors, tmp_path / CHECKPOINT_FILE, {"facts": json.dumps(metadata)})
    log = train(out=tmp_path, steps=2, resume=True, **tiny).read_log()
    assert [entry["step"] for entry in log] == [1, 2]


def test_second_writer_is_rejected_before_data_is_read(tiny, tmp_path, monkeypatch):
    def train_again(*arguments):
        monkeypatch.undo()
        train(out=tmp_path / "run", steps=1, **tiny)

    monkeypatch.setattr("cpseg_fast.engine.training.arguments.read_dataset", train_again)
    with pytest.raises(ValueError, match="another process is writing"):
        train(out=tmp_path / "run", steps=1, **tiny)
    assert not (tmp_path / "run").exists()


def test_divergence_raises_and_keeps_finite_weights(tiny, tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        train(out=tmp_path, steps=40, learning_rate=1e30, checkpoint_seconds=0, **tiny)
    assert all(tensor.isfinite().all() for tensor in Run.open(tmp_path).read_weights().values())


@pytest.mark.parametrize("renamed", [False, True])
def test_init_from_loads_weights(trained, shapes, tmp_path, renamed):
    document = json.loads(shapes.val.read_text())
    if renamed:
        document["categories"] = [{"id": i, "name": "odd" if i % 2 else "even"} for i in (1, 2, 3)]
    (tmp_path / "new.json").write_text(json.dumps(document))
    arguments = {"init_from": trained.directory, "steps": 1, "learning_rate": 0, "device": "cpu"}
    old, new = (
        trained.read_weights(),
        train(shapes.images, tmp_path / "new.json", tmp_path, **arguments).read_weights(),
    )
    assert torch.equal(new["distance_layer.weight"], old["distance_layer.weight"])
    assert torch.equal(new["class_layer.weight"], old["class_layer.weight"]) != renamed
    assert len(new["class_layer.weight"]) == (2 if renamed else 3)


def test_two_ranks_train_and_evaluate_with_empty_batch(tiny, shapes, tmp_path, capfd):
    # Two images and batch_size 1: in every step, one of the ranks has the empty image.
    document = json.loads(shapes.val.read_text())
    document["images"] = document["images"][:2]
    document["annotations"] = [a for a in document["annotations"] if a["image_id"] == 2]
    (tmp_path / "two.json").write_text(json.dumps(document))
    tiny |= {"annotations": tmp_path / "two.json", "val_annotations": tmp_path / "two.json"}
    tiny |= {"out": tmp_path / "run", "steps": 150, "batch_size": 1, "crop": 64, "width": 16, "norm": "group"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *loopback, *build_train_command(tiny)], check=True, timeout=300)
    output = capfd.readouterr()
    assert "strides do not match" not in output.err
    assert output.out.count("predict will keep") == 1

    # The objects are in the image that rank 1 scored.
    distributed_ap = Run.open(tmp_path / "run").read_log()[-1]["mask_ap"]
    single_process_metrics = evaluate_dataset(
        cpseg_fast.load(tmp_path / "run"), read_coco(shapes.images, tmp_path / "two.json"), tmp_path
    )
    assert distributed_ap == pytest.approx(single_process_metrics["mask_ap"])
    assert distributed_ap > 0


def test_corrupt_or_newer_run_raises(trained, tmp_path):
    replace(trained, directory=tmp_path).save()
    (tmp_path / "weights.safetensors").write_bytes(
        (trained.directory / "weights.safetensors").read_bytes()[:-9]
    )
    with pytest.raises(ValueError, match=r"weights\.safetensors is corrupt"):
        cpseg_fast.load(tmp_path)
    (tmp_path / "config.json").write_text('{"format_version": 3}')
    with pytest.raises(ValueError, match="needs a newer cpseg-fast"):
        cpseg_fast.load(tmp_path)
    with pytest.raises(ValueError, match="not a run directory"):
        cpseg_fast.load(tmp_path / "nowhere")


@pytest.mark.deep
@pytest.mark.parametrize("model", ["condinst", "polarmask"])
def test_other_models_learn_shapes(shapes, tmp_path, model):
    run = train(
        shapes.images,
        shapes.train,
        tmp_path,
        val_annotations=shapes.val,
        model=model,
        steps=400,
        device="cpu",
    )
    # Rays fill holes and gaps, so PolarMask detects these objects but cannot segment them accurately.
    assert run.read_log()[-1]["mask_ap" if model == "condinst" else "mask_ap50"] > 60
