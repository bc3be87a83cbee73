"""The `cpseg-fast` command. Each subcommand imports its implementation and makes one call."""

import sys
import time
from collections.abc import Callable, Collection
from dataclasses import fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch

from cpseg_fast import __version__, backend_status, load
from cpseg_fast.config import Config, get_setting_names


def print_info() -> None:
    """Show which backends are available, and why the others are not."""
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {', '.join(gpus) or 'no GPU'}")
    for backend, reason in backend_status().items():
        print(f"{backend:<10} {'available' if reason is None else f'unavailable: {reason}'}")


def _make_settings_type(names: Collection[str]) -> Any:
    """Return a tyro argument type with one option for each named `Config` field. Omitted options are None."""
    from tyro.conf import DisallowNone, arg

    options: list[Any] = [
        (f.name, Annotated[f.type | None, arg(help=f.metadata["help"], help_behavior_hint="")], None)  # type: ignore[operator]
        for f in fields(Config)
        if f.name in names
    ]
    return Annotated[make_dataclass("Settings", options), arg(name=""), DisallowNone]


def _get_overrides(settings: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(settings).items() if value is not None}


def _create_commands(start_time: float) -> dict[str, Callable[..., None]]:
    """The commands are local functions because their annotations need tyro, an optional dependency."""
    from cpseg_fast.engine import require_packages

    require_packages("tyro")
    TrainingSettings: Any = _make_settings_type([setting.name for setting in fields(Config)])
    InferenceSettings: Any = _make_settings_type([*get_setting_names("inference"), "scale"])
    InspectionSettings: Any = _make_settings_type(
        ["model", "recipe", "channels", "rays", "scale", "short_side", "long_side", "map_stride"]
    )
    DemoSettings: Any = _make_settings_type(["model", "steps", "minutes", "seed"])

    def run_demo(out: Path, settings: DemoSettings, device: str | None = None) -> None:
        """Generate shapes, train on them, print mask AP and draw overlays.

        Args:
            out: The output directory.
            device: cpu, cuda or cuda:N; by default a GPU if there is one.
        """
        from cpseg_fast.engine.demo import run_demo

        run_demo(out, device=device, **_get_overrides(settings))

    def run_train(
        annotations: Path,
        out: Path,
        settings: TrainingSettings,
        images: Path | None = None,
        val_annotations: Path | None = None,
        val_images: Path | None = None,
        resume: bool = False,
        init_from: Path | None = None,
        device: str | None = None,
        workers: int | None = None,
        cuda_graphs: bool = True,
    ) -> None:
        """Train a model. Omitted settings are chosen from the data and the device.

        Args:
            annotations: A COCO file, a directory of label images, or the data.yaml of a YOLO dataset.
            images: The directory that contains the images. A YOLO dataset needs none, nor do label images
                that are beside their images.
            out: The run directory to create.
            val_annotations: Annotations to evaluate on, every ten minutes and at the end.
            val_images: The directory of its images; by default --images.
            resume: Continue the run in --out from its last checkpoint.
            init_from: A run whose weights initialize this one; its classes may differ.
            device: cpu, cuda or cuda:N; by default a GPU if there is one.
            workers: Data loading processes; by default 0 on a CPU, and up to 12 on a GPU.
            cuda_graphs: On a single GPU, replay each step as a CUDA graph.
        """
        from cpseg_fast.engine.train import train

        train(
            images,
            annotations,
            out,
            val_annotations=val_annotations,
            val_images=val_images,
            resume=resume,
            init_from=init_from,
            device=device,
            workers=workers,
            cuda_graphs=cuda_graphs,
            start_time=start_time,
            **_get_overrides(settings),
        )

    def run_eval(
        run: Path,
        /,
        annotations: Path,
        out: Path,
        settings: InferenceSettings,
        images: Path | None = None,
        device: str | None = None,
        batch_size: int | None = None,
        tile_size: int | None = None,
    ) -> None:
        """Evaluate a run: write results.json (COCO results) and metrics.json.

        Args:
            run: A run directory.
            annotations: A COCO file, a directory of label images, or the data.yaml of a YOLO dataset.
            images: The directory that contains the images. A YOLO dataset needs none, nor do label images
                that are beside their images.
            out: The output directory.
            device: cpu, cuda or cuda:N; by default a GPU if there is one.
            batch_size: Images in a forward pass; by default 1 to 4 on a CPU, and 4 megapixels on a GPU.
            tile_size: Side of a tile in resized pixels; by default large images are tiled automatically.
        """
        from cpseg_fast.data.readers import match_unnamed_class, read_dataset
        from cpseg_fast.engine.evaluate import evaluate_dataset

        predictor = load(run, device, tile_size=tile_size, **_get_overrides(settings))
        dataset = read_dataset(images, annotations, "scoring")
        dataset = match_unnamed_class(dataset, predictor.classes, predictor.category_ids)
        evaluate_dataset(predictor, dataset, out, input_paths=dataset.annotation_paths, batch_size=batch_size)

    def run_predict(
        run: Path,
        inputs: list[Path],
        /,
        out: Path,
        settings: InferenceSettings,
        formats: tuple[Literal["coco", "labels", "csv", "geojson", "yolo"], ...] = ("coco", "csv"),
        overlays: bool = True,
        device: str | None = None,
        batch_size: int | None = None,
        tile_size: int | None = None,
    ) -> None:
        """Segment images: write their objects in each of --formats, and overlays.

        Args:
            run: A run directory.
            inputs: Image files, or directories to search for them.
            out: The output directory.
            formats: coco writes results.json; labels, STEM.labels.tif; csv, objects.csv and counts.csv;
                geojson, STEM.geojson; and yolo, STEM.txt.
            overlays: Draw each image's detections as STEM.overlay.png.
            device: cpu, cuda or cuda:N; by default a GPU if there is one.
            batch_size: Images in a forward pass; by default 1 to 4 on a CPU, and 4 megapixels on a GPU.
            tile_size: Side of a tile in resized pixels; by default large images are tiled automatically.
        """
        from cpseg_fast.engine.predict import predict_files

        predictor = load(run, device, tile_size=tile_size, **_get_overrides(settings))
        predict_files(predictor, inputs, out, formats=formats, overlays=overlays, batch_size=batch_size)

    def run_inspect(
        annotations: Path, out: Path, settings: InspectionSettings, images: Path | None = None
    ) -> None:
        """Validate a dataset, and measure the upper bound of each contour representation on it.

        Args:
            annotations: A COCO file, a directory of label images, or the data.yaml of a YOLO dataset.
            images: The directory that contains the images. A YOLO dataset needs none, nor do label images
                that are beside their images.
            out: The directory for report.json and worst.png.
        """
        from cpseg_fast.data.readers import read_dataset
        from cpseg_fast.engine.inspect import inspect_dataset

        inspect_dataset(read_dataset(images, annotations, "inspection"), out, **_get_overrides(settings))

    def run_export(run: Path, /, out: Path, settings: InferenceSettings) -> None:
        """Write a contour, PolarMask or CondInst model as ONNX, from pixel values to masks.

        Args:
            run: A run directory.
            out: The .onnx file to write.
        """
        from cpseg_fast.engine.export import export_onnx

        export_onnx(run, out, **_get_overrides(settings))

    return {
        "demo": run_demo,
        "inspect": run_inspect,
        "train": run_train,
        "eval": run_eval,
        "predict": run_predict,
        "export": run_export,
        "info": print_info,
    }


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status. An input error prints one message and no traceback."""
    # --minutes includes starting Python and importing torch, which the process's CPU time approximates.
    start_time = time.monotonic() - (time.process_time() if argv is None else 0)
    argv = sys.argv[1:] if argv is None else argv
    try:
        # These two work without the [train] extra.
        if argv == ["--version"]:
            print(f"cpseg-fast {__version__}")
        elif argv == ["info"]:
            print_info()
        else:
            commands = _create_commands(start_time)
            from tyro.extras import subcommand_cli_from_dict

            description = "Contour instance segmentation. --version prints the version."
            subcommand_cli_from_dict(commands, prog="cpseg-fast", description=description, args=argv)
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"cpseg-fast: {error}", file=sys.stderr)
        return 1
    except (MemoryError, torch.OutOfMemoryError) as error:
        print(f"cpseg-fast: out of memory: {error}".removesuffix(": "), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        advice = "; continue with --resume" if argv[:1] == ["train"] else ""
        print(f"cpseg-fast: interrupted{advice}", file=sys.stderr)
        return 130
    return 0
