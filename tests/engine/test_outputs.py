"""No command loses an input, a file of a run, an earlier result or a finished image."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

from cpseg_fast.cli import main
from cpseg_fast.data import dataset
from cpseg_fast.engine import demo, evaluate, inspect
from cpseg_fast.engine.inference import loading
from cpseg_fast.engine.inference.predictor import Predictor
from cpseg_fast.engine.outputs.atomic import write_json
from cpseg_fast.engine.outputs.lock import lock_output
from cpseg_fast.engine.outputs.streams import RecordFile
from cpseg_fast.engine.reporting.results import ResultsWriter

STORED_RUNS = Path(__file__).parent / "format_1"
DATA_OPTIONS = "--images images --annotations coco.json"
COMMANDS = {"predict": "predict run images --device cpu", "eval": f"eval run {DATA_OPTIONS} --device cpu"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Contains `run`, `images/{1,2,3}.png` and `coco.json`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED_RUNS / "contour", "run")
    Path("images").mkdir()
    document = {
        "images": [{"id": number, "file_name": f"{number}.png"} for number in (1, 2, 3)],
        "categories": [{"id": 1, "name": read_json("run/config.json")["classes"][0]}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[5, 5, 25, 5, 25, 25, 5, 25]]}],
    }
    for record in document["images"]:
        shutil.copy(STORED_RUNS / "image.png", Path("images", record["file_name"]))
    write_json(Path("coco.json"), document)


def run_cli(command):
    return main(command.split())


def read_json(path):
    return json.loads(Path(path).read_text())


def read_image_ids(path):
    return {entry["image_id"] for entry in read_json(path)}


def read_tree(directory="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def raise_error(error):
    raise error


def inject_fault(monkeypatch, owner, name, call_index, fault):
    """Call `fault` before call number `call_index` of `owner.name`."""
    original, calls = getattr(owner, name), count()

    def wrapper(*arguments, **options):
        if next(calls) == call_index:
            fault()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to", "reversed"])
@pytest.mark.parametrize(
    ("command", "output_name", "input_name"),
    [
        (f"{COMMANDS['eval']} --out out", "results.json", "coco.json"),
        (f"{COMMANDS['eval']} --out out", "metrics.json", "images/2.png"),
        (f"{COMMANDS['predict']} --out out", "results.json", "run/config.json"),
        (f"{COMMANDS['predict']} --out out", "counts.csv", "images/2.png"),
        (f"inspect {DATA_OPTIONS} --out out", "worst.png", "images/2.png"),
        (f"inspect {DATA_OPTIONS} --out out/new/..", "report.json", "coco.json"),
        (f"train {DATA_OPTIONS} --steps 1 --out out", "metrics.jsonl", "coco.json"),
        (f"train {DATA_OPTIONS} --steps 1 --out out", "samples/1.overlay.png", "images/1.png"),
        ("export run --out out/model.onnx", "model.onnx", "run/weights.safetensors"),
    ],
)
def test_output_that_names_input_is_rejected(command, output_name, input_name, link, capsys):
    output_path, input_path = Path("out", output_name).absolute(), Path(input_name).absolute()
    output_path.parent.mkdir(parents=True)
    if link == "reversed":
        input_path.symlink_to(input_path.rename(output_path))
    else:
        getattr(output_path, link)(input_path)
    expected = read_tree()
    assert run_cli(command) == 1
    assert f"{output_name} would replace" in capsys.readouterr().err
    assert read_tree() == expected


@pytest.mark.parametrize(
    "output_path",
    ["run/weights.safetensors", "run/checkpoint.safetensors", "link/config.json", "new/../other/config.json"],
)
def test_export_rejects_files_of_any_run(output_path, capsys):
    shutil.copytree("run", "other")
    Path("link").symlink_to("other")
    expected = read_tree()
    assert run_cli(f"export run --out {output_path}") == 1
    assert "would replace a file of a run" in capsys.readouterr().err
    assert read_tree() == expected


def test_overlay_is_renamed_if_it_names_input_or_sample():
    Path("run/samples").mkdir()
    for name in ("a.overlay.png", "a.png", "1.overlay.png"):
        shutil.copy("images/1.png", f"run/samples/{name}")
    expected = read_tree("run")
    assert (
        run_cli("predict run run/samples/a.png run/samples/a.overlay.png images/1.png --out run/samples") == 0
    )
    assert expected.items() <= read_tree("run").items()
    new_names = {path.name for path in read_tree("run").keys() - expected.keys()}
    overlay_names = {"a-1.overlay.png", "a.overlay.overlay.png", "1-3.overlay.png"}
    assert new_names == {*overlay_names, "results.json", "objects.csv", "counts.csv"}


def test_temporary_file_is_not_written_through_link():
    expected = Path("coco.json").read_bytes()
    Path(".report.json.partial").hardlink_to("coco.json")
    write_json(Path("report.json"), 1)
    assert (Path("coco.json").read_bytes(), read_json("report.json")) == (expected, 1)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (Predictor, "_predict_stackable", torch.OutOfMemoryError("8 GiB"), "out of memory: 8 GiB"),
        (Predictor, "_predict_stackable", RuntimeError("bad shape"), "RuntimeError: bad shape"),
        (loading, "decode_image", MemoryError(), "out of memory"),
    ],
)
def test_error_on_one_image_keeps_others(command, owner, name, error, message, monkeypatch, capsys):
    owner = dataset if (command, owner) == ("eval", loading) else owner
    inject_fault(monkeypatch, owner, name, 1, lambda: raise_error(error))
    assert run_cli(f"{COMMANDS[command]} --out out") == 1
    assert f"images/2.png: {message}" in capsys.readouterr().err
    assert read_image_ids("out/results.json") == {1, 3}
    assert read_json("out/results.failures.json") == [
        {"image_id": 2, "file_name": "images/2.png", "error": f"images/2.png: {message}"}
    ]
    assert not Path("out/metrics.json").exists()

    assert run_cli(f"{COMMANDS[command]} --out out") == 0
    assert read_image_ids("out/results.json") == {1, 2, 3}
    assert not Path("out/results.failures.json").exists()


def test_batch_that_runs_out_of_memory_is_retried_by_image(monkeypatch):
    inject_fault(monkeypatch, Predictor, "_predict_stackable", 0, lambda: raise_error(MemoryError()))
    assert run_cli(f"{COMMANDS['predict']} --out out --batch-size 3") == 0
    assert read_image_ids("out/results.json") == {1, 2, 3}


def test_failed_overlay_keeps_results():
    Path("out/2.overlay.png").mkdir(parents=True)
    assert run_cli(f"{COMMANDS['predict']} --out out") == 1
    assert (read_image_ids("out/results.json"), read_image_ids("out/results.failures.json")) == (
        {1, 2, 3},
        {2},
    )
    assert Path("out/3.overlay.png").is_file()


def test_partial_write_leaves_valid_results(monkeypatch):
    def fill_disk():
        with Path("out/incomplete/counts.csv").open("ab") as file:
            file.write(b"3,images/")
        raise OSError(errno.ENOSPC, "No space left on device")

    inject_fault(
        monkeypatch, RecordFile, "append_record", 8, fill_disk
    )  # the last of the third image's files
    assert run_cli(f"{COMMANDS['predict']} --out out") == 1
    for name in ("objects.csv", "counts.csv"):
        assert {line[0] for line in Path("out", name).read_text().splitlines()[1:]} == {"1", "2"}
    assert (read_image_ids("out/results.json"), read_image_ids("out/results.failures.json")) == ({1, 2}, {3})


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_repeated_interrupt_keeps_finished_images(command, number, monkeypatch):
    previous_handler = signal.signal(number, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        inject_fault(monkeypatch, Predictor, "_predict_stackable", 2, lambda: signal.raise_signal(number))
        inject_fault(monkeypatch, os, "fsync", 0, lambda: signal.raise_signal(number))
        options = "--no-overlays" if command == "predict" else ""
        assert run_cli(f"{COMMANDS[command]} --out out {options}") == 130
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, previous_handler)
    assert (read_image_ids("out/results.json"), read_image_ids("out/results.failures.json")) == ({1, 2}, {3})


def test_staged_results_are_valid_after_each_image(monkeypatch):
    """This is the file that remains after SIGKILL."""
    image_ids = []
    inject_fault(
        monkeypatch,
        ResultsWriter,
        "append_records",
        2,
        lambda: image_ids.extend(read_image_ids("out/incomplete/results.json")),
    )
    assert run_cli(f"{COMMANDS['predict']} --out out") == 0
    assert sorted(image_ids) == [1, 2]
    assert not Path("out/incomplete").exists()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("error", [MemoryError(), KeyboardInterrupt()], ids=repr)
def test_failure_keeps_earlier_results(command, error, monkeypatch):
    assert run_cli(f"{COMMANDS[command]} --out out") == 0
    expected = read_tree("out")
    inject_fault(monkeypatch, Predictor, "_predict_stackable", 2, lambda: raise_error(error))
    assert run_cli(f"{COMMANDS[command]} --out out --score-threshold 0.31") != 0
    assert expected.items() <= read_tree("out").items()
    assert read_image_ids("out/incomplete/results.json") == {1, 2}
    assert read_image_ids("out/incomplete/results.failures.json") == {3}


def test_failure_without_finished_image_changes_nothing():
    assert run_cli(f"{COMMANDS['predict']} --out out") == 0
    expected = read_tree()
    assert run_cli("predict run coco.json --out out") == 1
    assert read_tree() == expected


def test_directory_with_unreadable_image_can_be_predicted_again():
    Path("images/0.png").write_text("not an image")
    for _ in range(2):
        assert run_cli(f"{COMMANDS['predict']} --out out") == 1
    assert not list(Path("out").glob("*/"))
    earlier_results = read_json("out/results.json")
    shutil.copy("images/1.png", "images/4.png")
    assert run_cli(f"{COMMANDS['predict']} --out out") == 1
    assert read_image_ids("out/results.json") == {2, 3, 4, 5}
    assert read_json("out/previous/results.json") == earlier_results


def test_failed_scoring_keeps_results(monkeypatch, capsys):
    inject_fault(monkeypatch, evaluate, "compute_metrics", 0, lambda: raise_error(MemoryError()))
    assert run_cli(f"{COMMANDS['eval']} --out out") == 1
    assert "out of memory" in capsys.readouterr().err
    assert read_image_ids("out/results.json") == {1, 2, 3}


def test_failed_inspect_keeps_earlier_report(monkeypatch):
    write_json(Path("out/report.json"), "earlier")
    inject_fault(monkeypatch, inspect, "_draw_worst_fits", 0, lambda: raise_error(KeyboardInterrupt()))
    assert run_cli(f"inspect {DATA_OPTIONS} --out out") == 130
    assert read_json("out/report.json") == "earlier"


def test_failed_demo_restores_earlier_demo(monkeypatch, capsys):
    def train_and_fail(images, annotations, out, **settings):
        write_json(out / "config.json", "new")
        raise KeyboardInterrupt

    monkeypatch.setattr(demo, "write_shapes", lambda *arguments, **options: None)
    monkeypatch.setattr(demo, "train", train_and_fail)
    for name in (demo.MARKER_FILE, "results.json", "overlays/results.json"):
        write_json(Path(name), "earlier")
    expected = read_tree()
    with lock_output(Path("run/checkpoint.safetensors")):
        assert run_cli("demo --out .") == 1
    assert "another process is writing" in capsys.readouterr().err
    assert run_cli("demo --out .") == 130
    assert expected.items() <= read_tree().items()
    assert read_json("incomplete/run/config.json") == "new"


def test_run_lock_excludes_writers_but_not_readers(capsys):
    with lock_output(Path("run/checkpoint.safetensors")):
        Path("link").symlink_to("run")
        assert run_cli(f"train {DATA_OPTIONS} --out link --resume") == 1
        assert "another process is writing to link" in capsys.readouterr().err
        for command in COMMANDS.values():
            assert run_cli(f"{command} --out run") == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_reading_does_not_modify_run_directory(command):
    os.utime("run", (0, 0))
    assert run_cli(f"{COMMANDS[command]} --out out") == 0
    assert Path("run").stat().st_mtime == 0


def test_lock_is_released_when_holder_is_killed(capsys):
    script = "import filelock; lock = filelock.FileLock('out/.results.json.lock'); lock.acquire(); input('1')"
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.read(1) == b"1"
        assert [run_cli(f"{command} --out out") for command in COMMANDS.values()] == [1, 1]
        holder.kill()
    assert capsys.readouterr().err.count("another process is writing to out") == 2
    assert run_cli(f"{COMMANDS['predict']} --out out") == 0
    assert not list(Path("out").glob(".*"))
