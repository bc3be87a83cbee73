"""Every setting of a run, in one flat record.

The defaults are the contour paper's recipe; `engine.training.recipes` adapts them to a device and a dataset.
Field names are the keys of `config.json`. A new field must default to the previous behavior, so that older
runs still open.
"""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args, get_origin

BUILTIN_BACKBONES = ("small", "hourglass104")  # any other name is a timm model

# "network" settings are inherited with the weights of another run. "inference" settings can be overridden
# when a trained run is loaded.
type SettingGroup = Literal["network", "inference"]


def _define_setting(
    default: Any, help_text: str, *, low: float = 0, high: float = math.inf, group: SettingGroup | None = None
) -> Any:
    return field(default=default, metadata={"help": help_text, "range": (low, high), "group": group})


@dataclass(frozen=True)
class Config:
    """The settings of a run. Lengths are in pixels of the network's input, that is, after resizing."""

    # The model registry: each name is a module of `cpseg_fast.models`.
    model: Literal["contour", "polarmask", "condinst", "extremenet"] = _define_setting(
        "contour", "The segmentation method.", group="network"
    )
    recipe: Literal["small", "large", "paper"] = _define_setting(
        "paper",
        "The source of the other defaults; by default small on a CPU and large on a GPU.",
        group="network",
    )
    steps: int = _define_setting(90_000, "Train for this many steps.")
    minutes: float = _define_setting(0.0, "Train for this much wall time, including loading and saving.")
    seed: int = _define_setting(0, "Seeds the initial weights and every batch.", high=2**63 - 1)

    # Input. An image is resized by the smallest factor that the first three settings allow.
    scale: float = _define_setting(0.0, "Resize images by this factor; 0 disables this limit.")
    short_side: int = _define_setting(768, "Resize images to this short side; 0 disables this limit.")
    long_side: int = _define_setting(1280, "Resize images to at most this long side; 0 disables this limit.")
    channels: tuple[int, ...] = _define_setting(
        (), "The channels of each image to use, from 0; by default all of them.", group="inference"
    )
    channel_count: int = _define_setting(
        3, "Input channels of the network; 3 for gray and for RGB images.", low=2, group="network"
    )
    intensity_range: tuple[float, ...] = _define_setting(
        (),
        "The lowest value and the white level of the images; by default measured in training.",
        low=-math.inf,
        group="inference",
    )
    intensity_statistics: tuple[float, ...] = _define_setting(
        (), "Minima, then maxima, of the training images' median, peak and noise, over their white level."
    )
    pixel_mean: tuple[float, ...] = _define_setting(
        (0.485, 0.456, 0.406),
        "Subtracted from each channel, in which white is 1.",
        low=-math.inf,
        group="network",
    )
    pixel_std: tuple[float, ...] = _define_setting(
        (0.229, 0.224, 0.225),
        "Divides each channel after pixel_mean is subtracted.",
        low=1e-6,
        group="network",
    )

    # Augmentation
    crop: int = _define_setting(0, "Train on square crops of this side; 0 for whole images.")
    zoom: float = _define_setting(
        1.0, "Scale jitter: rescale half of the samples by up to this factor, up or down.", low=1
    )
    zoom_mode: Literal["both", "down"] = _define_setting(
        "both", "down instead rescales every sample by a factor uniform between 1 / zoom and 1."
    )
    flips: Literal["none", "horizontal", "all"] = _define_setting(
        "horizontal", "Random flips; all selects among the 8 symmetries of a square."
    )
    gain: float = _define_setting(
        1.0, "Brightness jitter: multiply or divide samples by up to this factor.", low=1
    )
    paste_count: int = _define_setting(
        0, "Copy-paste: try to copy this many objects of other images into each sample.", high=100
    )
    class_balance: float = _define_setting(
        0.0, "Sample objects in proportion to their class's frequency to the power of minus this.", high=1
    )

    # Network
    backbone: str = _define_setting(
        "resnet50", "small, a convolutional timm model, or hourglass104 (ExtremeNet).", group="network"
    )
    pretrained: bool = _define_setting(
        True, "Initialize a timm backbone with its ImageNet weights.", group="network"
    )
    freeze_stem: bool = _define_setting(
        False, "Freeze a pretrained backbone up to stride 4, and all of its batch norm layers."
    )
    align_backbone: bool = _define_setting(
        False, "Pad the input of a backbone with TensorFlow padding, whose features shift at odd sizes."
    )
    encoder: str = _define_setting(
        "",
        "A frozen pretrained timm model, ViTs included, that feeds the small backbone; '' for none.",
        group="network",
    )
    encoder_views: int = _define_setting(
        0, "On a CPU, train on the cached features of this many augmented images at a time; 0 for one each."
    )
    instance_attention: bool = _define_setting(
        False, "With an encoder, each location pools the features of its own object.", group="network"
    )
    stage_widths: tuple[int, ...] = _define_setting(
        (16, 32, 64, 96),
        "Channels of the small backbone at strides 2, 4, 8 and so on; with an encoder, at 4 and 8.",
        low=1,
        group="network",
    )
    strides: tuple[int, ...] = _define_setting(
        (8, 16, 32, 64, 128),
        "Strides of the pyramid levels that the detection head reads.",
        low=2,
        group="network",
    )
    reach: float = _define_setting(
        8.0, "Regression range: a level is assigned objects that extend up to this many strides.", low=1
    )
    radius: float = _define_setting(
        1.5, "Center sampling radius: locations within this many strides of a centroid are positive.", low=0.5
    )
    width: int = _define_setting(256, "Channels of the pyramid and the towers.", low=1, group="network")
    tower_depth: int = _define_setting(4, "Convolutions in each tower of the head.", low=1, group="network")
    class_tower: bool = _define_setting(True, "Use a separate tower for classification.", group="network")
    norm: Literal["group", "batch"] = _define_setting(
        "group", "Normalization layers of the pyramid and the head.", group="network"
    )
    quality: Literal["centerness", "iou"] = _define_setting(
        "centerness", "The predicted quality that multiplies the class score."
    )

    # The map: semantic logits, or CondInst's mask features
    map_stride: int = _define_setting(
        4, "Stride of the semantic map or the mask features.", low=1, group="network"
    )
    map_detail: bool = _define_setting(
        False,
        "Upsample the map through the small backbone's first features; replaces the next four settings.",
        group="network",
    )
    map_levels: int = _define_setting(
        3, "Number of pyramid levels that the map branch reads.", low=1, group="network"
    )
    map_merge: Literal["sum", "concat"] = _define_setting(
        "sum", "How the map branch merges those levels.", group="network"
    )
    map_depth: int = _define_setting(1, "Number of convolutions after the merge.", group="network")
    map_width: int = _define_setting(256, "Channels of those convolutions.", low=1, group="network")

    # Contour model and PolarMask
    rays: int = _define_setting(36, "Number of points on a contour.", low=4, high=360, group="network")
    offsets: bool = _define_setting(
        True, "Predict sectors with angle offsets instead of fixed rays.", group="network"
    )
    offset_tower: bool = _define_setting(False, "Use a separate tower for the offsets.", group="network")
    distance_weight: float = _define_setting(1.0, "Weight of the Polar IoU loss.")
    offset_weight: float = _define_setting(0.2, "Weight of the offset loss.")
    dice_weight: float = _define_setting(0.0, "Weight of the dice loss of softly rasterized contours.")
    dice_size: int = _define_setting(32, "Cells along each side of that rasterization.", low=8, high=256)
    semantic: bool = _define_setting(
        True, "Predict a semantic map and fuse contours with it.", group="network"
    )
    class_agnostic_map: bool = _define_setting(
        False,
        "One semantic map for all classes, trained with a dice loss around each object.",
        group="network",
    )
    semantic_crop: bool = _define_setting(
        True, "Restrict the semantic loss to the boxes of predicted contours."
    )
    semantic_margin: float = _define_setting(
        0.1, "Expand those boxes by this fraction of their size on each side."
    )
    fuse_threshold: float = _define_setting(
        0.0, "Fusion keeps pixels above this logit.", low=-math.inf, group="inference"
    )
    fuse_growth: float = _define_setting(
        0.0, "Contour dilation: scale contours up by this fraction before fusion.", group="inference"
    )
    fuse_min_cells: float = _define_setting(
        8.0, "Contours narrower than this many map cells are not fused.", group="inference"
    )

    # CondInst
    mask_channels: int = _define_setting(8, "Channels of the mask features.", low=2, high=16, group="network")
    mask_upsample: Literal[1, 2, 4] = _define_setting(2, "The dice loss upsamples masks by this factor.")
    mask_weight: float = _define_setting(1.0, "Weight of the masks' dice loss.")
    mask_margin: float = _define_setting(
        0.0, "Crop masks to their boxes, expanded by this fraction on each side; 0 disables cropping."
    )

    # ExtremeNet, whose heatmaps are the map
    min_radius: int = _define_setting(0, "Minimum radius of a heatmap's Gaussians, in cells.")
    radius_rule: Literal["exact", "cornernet"] = _define_setting(
        "exact", "Radius of those Gaussians; cornernet is the wider one of the released code."
    )
    keypoint_reduction: Literal["mean", "sum"] = _define_setting(
        "mean", "How the losses of the five heatmaps, and of the four offset maps, are combined."
    )
    peaks: int = _define_setting(
        40,
        "Top-k: the maximum number of peaks of each keypoint type in a window.",
        low=1,
        high=1024,
        group="inference",
    )
    peak_threshold: float = _define_setting(0.1, "Minimum score of an extreme point.", high=1)
    center_threshold: float = _define_setting(0.1, "Minimum center score of a group.", high=1)
    aggregation: float = _define_setting(
        0.1, "Edge aggregation: the weight of the cells along an extreme point's edge."
    )
    group_window: int = _define_setting(
        0, "Group points in windows of this side; 0 for the whole image.", group="inference"
    )
    ghosts: Literal["contained", "size", "keep"] = _define_setting(
        "contained",
        "Ghost box suppression: penalize groups that contain others, or that differ from the predicted size.",
        group="inference",
    )
    ghosts_after_nms: bool = _define_setting(
        False, "Apply the contained rule after NMS, and only to scores above 0.2.", group="inference"
    )
    soft_nms: bool = _define_setting(
        True, "Decay the scores of overlapping groups instead of dropping them.", group="inference"
    )
    masks: Literal["refined", "octagon"] = _define_setting(
        "refined", "How four extreme points become a mask.", group="inference"
    )
    refiner_size: int = _define_setting(256, "Side of the refiner's crops.", low=16, group="network")
    refiner_widths: tuple[int, ...] = _define_setting(
        (32, 64, 128, 256, 256),
        "Channels of the refiner at strides 2, 4, 8 and so on.",
        low=1,
        group="network",
    )
    refiner_samples: int = _define_setting(
        32, "Number of objects that the refiner trains on in each step.", low=1
    )

    # Optimization
    batch_size: int = _define_setting(4, "Samples in each step.", low=1)
    global_batch: bool = _define_setting(
        False, "Under torchrun, divide batch_size among the processes; otherwise it is per process."
    )
    optimizer: Literal["sgd", "adamw", "muon"] = _define_setting(
        "sgd", "muon applies to convolution weights, with AdamW for the rest."
    )
    learning_rate: float = _define_setting(0.002, "The peak learning rate.")
    adam_beta2: float = _define_setting(0.99, "AdamW's decay rate of the squared gradients.", high=1 - 1e-6)
    weight_decay: float = _define_setting(1e-4, "Applied to weight matrices, not to biases or norms.")
    schedule: Literal["step", "linear"] = _define_setting(
        "step", "step multiplies the learning rate by 0.1 at each of the milestones."
    )
    milestones: tuple[float, ...] = _define_setting((2 / 3, 8 / 9), "Fractions of the run.", high=1)
    warmup_steps: int = _define_setting(500, "The learning rate rises linearly over this many steps.")
    clip_norm: float = _define_setting(35.0, "Gradients are clipped to this total norm; 0 disables it.")
    precision: Literal["float32", "bfloat16", "float16"] = _define_setting(
        "float32", "The autocast dtype of the network in training."
    )
    checkpoint_seconds: float = _define_setting(300.0, "Time between checkpoints.")

    # Inference
    score_threshold: float = _define_setting(0.05, "Minimum score of a detection.", high=1, group="inference")
    max_candidates: int = _define_setting(
        1000, "Maximum number of detections before NMS; 0 for the number of locations.", group="inference"
    )
    max_detections: int = _define_setting(
        0, "Maximum number of detections in an image; 0 for no limit.", group="inference"
    )
    nms: Literal["box", "mask"] = _define_setting(
        "box", "What NMS compares in the contour model and PolarMask.", group="inference"
    )
    nms_threshold: float = _define_setting(
        0.5,
        "NMS drops a detection whose IoU with a higher-scoring one exceeds this.",
        high=1,
        group="inference",
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, (low, high) = getattr(self, setting.name), setting.metadata["range"]
            if get_origin(setting.type) is Literal and value not in get_args(setting.type):
                raise ValueError(f"{setting.name} must be one of {get_args(setting.type)}, not {value!r}")
            for number in value if isinstance(value, tuple) else [value]:
                if not isinstance(number, str) and not (math.isfinite(number) and low <= number <= high):
                    raise ValueError(f"{setting.name} must be finite and in [{low}, {high}], not {value}")
        if bool(self.steps) == bool(self.minutes):
            raise ValueError(
                f"either steps or minutes must be above 0, and not both: got {self.steps} and {self.minutes}"
            )
        if self.intensity_range and not (
            len(self.intensity_range) == 2 and self.intensity_range[0] <= 0 < self.intensity_range[1]
        ):
            raise ValueError(f"intensity_range must be low <= 0 and white > 0, not {self.intensity_range}")
        if not (self.scale or self.short_side or self.long_side):
            raise ValueError("one of scale, short_side and long_side must be above 0")
        if (
            not self.strides
            or any(stride & (stride - 1) for stride in self.strides)
            or sorted(set(self.strides)) != [*self.strides]
        ):
            raise ValueError(f"strides must be increasing powers of two, not {self.strides}")
        if self.strides[0] % self.map_stride:
            raise ValueError(f"map_stride must divide strides[0] = {self.strides[0]}, got {self.map_stride}")
        if self.encoder and (self.backbone != "small" or len(self.stage_widths) != 2):
            raise ValueError(
                "an encoder needs backbone small and two stage_widths, "
                f"got {self.backbone} and {self.stage_widths}"
            )
        if self.map_detail and (
            self.encoder or self.backbone != "small" or self.strides[0] != 4 or self.map_stride > 2
        ):
            raise ValueError(
                "map_detail needs backbone small, no encoder, strides[0] = 4 and map_stride <= 2, "
                f"got {self.backbone}, {self.encoder!r}, {self.strides} and {self.map_stride}"
            )
        if self.instance_attention and not (self.encoder and self.strides[-1] >= 16):
            raise ValueError(
                "instance_attention needs an encoder and a stride of at least 16, "
                f"got encoder {self.encoder!r} and strides {self.strides}"
            )
        if self.encoder and not self.map_stride <= 4 <= self.strides[0]:
            raise ValueError(
                f"an encoder needs map_stride <= 4 <= strides[0], got {self.map_stride} and {self.strides}"
            )

    def divide_batch(self, world_size: int) -> "Config":
        """Return the settings of one of `world_size` processes: `batch_size` is that process's part."""
        if not self.global_batch:
            return self
        if self.batch_size % world_size:
            raise ValueError(
                f"batch_size {self.batch_size} is global, and not divisible among {world_size} processes: "
                "change --batch-size or the number of processes"
            )
        return replace(self, batch_size=self.batch_size // world_size, global_batch=False)

    def format_summary(self) -> str:
        """Return the main settings on one line."""
        sides = {"scale": self.scale, "short side": self.short_side, "long side": self.long_side}
        resizing = ", ".join(f"{name} {value:g}" for name, value in sides.items() if value)
        samples = f"{self.batch_size} " + (f"crops of {self.crop}" if self.crop else "images")
        strides = "/".join(map(str, self.strides))
        network = f"encoder {self.encoder}" if self.encoder else f"backbone {self.backbone}"
        channels = " ".join(map(str, self.channels)) if self.channels else "all"
        return (
            f"{self.model}, {self.recipe} recipe, {network}, {resizing}, strides {strides}, {samples}, "
            f"channels {channels}, flips {self.flips}, zoom {self.zoom:g}, gain {self.gain:g}, "
            f"{self.precision}"
        )


def get_setting_names(group: SettingGroup) -> list[str]:
    """Return the names of the `Config` fields in `group`."""
    return [setting.name for setting in fields(Config) if setting.metadata["group"] == group]
