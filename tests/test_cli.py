import json
import subprocess
import sys
from importlib.metadata import version

import pytest

import cpseg_fast
from cpseg_fast.cli import main


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def test_demo_train_eval_and_predict(tmp_path, capsys):
    assert run_cli("demo", "--out", tmp_path, "--steps", 2) == 0
    assert "Mask AP" in capsys.readouterr().out
    assert len(list(tmp_path.glob("overlays/*.png"))) == 8

    data = ["--images", tmp_path / "data/images", "--annotations", tmp_path / "data/val.json"]
    settings = ["--model", "polarmask", "--steps", 2, "--seed", 3, "--strides", 4, 8, "--class-tower"]
    assert run_cli("train", *data, "--out", tmp_path / "custom", *settings) == 0
    config = json.loads((tmp_path / "custom/config.json").read_text())["config"]
    assert {"seed": 3, "strides": [4, 8], "class_tower": True, "offsets": False}.items() <= config.items()

    assert run_cli("eval", tmp_path / "custom", *data, "--out", tmp_path / "scores", "--batch-size", 2) == 0
    assert {"mask_ap", "mask_ap50", "mask_ap75"} <= json.loads(
        (tmp_path / "scores/metrics.json").read_text()
    ).keys()
    image_paths = sorted(tmp_path.glob("data/images/*"))[:2]
    assert (
        run_cli(
            "predict",
            tmp_path / "custom",
            *image_paths,
            "--out",
            tmp_path / "predictions",
            "--score-threshold",
            1,
        )
        == 0
    )
    names = {path.name for path in (tmp_path / "predictions").iterdir()}
    overlay_names = {f"{path.stem}.overlay.png" for path in image_paths}
    assert names == {"results.json", "objects.csv", "counts.csv", *overlay_names}

    assert run_cli("predict", tmp_path / "custom", *image_paths, "--out", tmp_path, "--batch-size", 0) == 1
    assert "batch_size" in capsys.readouterr().err
    for options, message in [
        (["--steps", 5, "--minutes", 1], "either steps or minutes"),
        (["--steps", -1], "steps must be"),
        (["--strides", 6], "powers of two"),
        (["--backbone", "resnot"], "'resnot'"),
        (["--device", "gpu"], "'gpu'"),
        (["--workers", -1], "workers must be"),
    ]:
        assert run_cli("train", *data, "--out", tmp_path / "rejected", *options) == 1
        assert message in capsys.readouterr().err
        assert not (tmp_path / "rejected").exists()


def test_demo_does_not_overwrite_other_directories(tmp_path, capsys):
    (tmp_path / "run").mkdir()
    assert run_cli("demo", "--out", tmp_path) == 1
    assert "not from a demo" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


def test_missing_file_prints_one_line(tmp_path, capsys):
    assert (
        run_cli("train", "--images", tmp_path, "--annotations", "gone.json", "--out", tmp_path / "run") == 1
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert "gone.json" in line


@pytest.mark.parametrize("command", ["demo", "inspect", "train", "eval", "predict", "export"])
def test_help(command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_cli(command, "--help")
    assert exit_info.value.code == 0
    assert "--out" in capsys.readouterr().out


def test_missing_train_extra_prints_install_command():
    script = """
import sys
sys.modules.update(dict.fromkeys("matplotlib PIL pycocotools safetensors timm torchvision tqdm tyro".split()))
import cpseg_fast.cli
assert cpseg_fast.cli.main(["info"]) == 0
assert cpseg_fast.cli.main(["--version"]) == 0
assert cpseg_fast.cli.main(["demo"]) == 1
cpseg_fast.load("run")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "reference  available" in result.stdout
    assert result.stdout.endswith(f"cpseg-fast {cpseg_fast.__version__}\n")
    assert result.stderr.count(f'pip install ".[train]" torch=={version("torch")} ') == 2


@pytest.mark.deep
def test_demo_learns_every_shape(tmp_path):
    assert run_cli("demo", "--out", tmp_path, "--steps", 1500) == 0
    assert min(json.loads((tmp_path / "metrics.json").read_text())["mask_ap_by_class"].values()) > 60
