"""`hmstunet train`: a flag for each field of `TrainConfig`. None leaves it to the recipe."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hmstunet.cli.options import Backend, Device, Json, LabelClass, LabelFrame, print_score
from hmstunet.cli.startup import import_network
from hmstunet.errors import InputError
from hmstunet.training.config import RECIPES, Precision, Schedule, ValidateOn, flag


def _flag(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, show_default=False)


Int = int | None
Float = float | None
Text = str | None
File = Path | None


def train(
    data: Annotated[
        list[Path], typer.Argument(help="Public data sets as downloaded, or labelled photos.")
    ],
    out: Annotated[Path, typer.Option(help="The run's folder: new, or empty.")],
    recipe: Annotated[
        Text, typer.Option(help=f"{', '.join(RECIPES)}.", show_default="the data set's")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    seed: Annotated[Int, typer.Option(help="Fixes every random choice.", show_default="0")] = None,
    # The model
    encoder: Annotated[Text, _flag("A timm model. Default: convnext_small.fb_in1k.")] = None,
    pretrained: Annotated[bool, _flag("Download the encoder's weights (the default).")] = True,
    encoder_weights: Annotated[File, _flag("A local file of the encoder's weights.")] = None,
    weights: Annotated[File, _flag("A checkpoint to fine-tune, or the word shipped.")] = None,
    msvit_strides: Annotated[Text, _flag("Where MSViT is on: 8,16,32, fewer, or none.")] = None,
    dcab_strides: Annotated[Text, _flag("Where DCAB is on: 8,16,32, fewer, or none.")] = None,
    mdca_kernel_size: Annotated[Int, _flag("The dynamic kernels' size: 1 or 3.")] = None,
    decoder_width: Annotated[Int, _flag("The decoder's channels.")] = None,
    freeze_bn: Annotated[bool | None, _flag("Keep BatchNorm's statistics.")] = None,
    # The data
    crop: Annotated[Int, _flag("The side of the training crops, and of counting tiles.")] = None,
    batch_size: Annotated[Int, _flag("Crops in a step, over all processes.")] = None,
    min_side: Annotated[Int, _flag("Enlarge photos whose short side is less; 0: no.")] = None,
    max_side: Annotated[Int, _flag("Shrink photos whose short side is more; 0: no.")] = None,
    long_side: Annotated[Int, _flag("Scale each photo's long side to this; 0: no.")] = None,
    fold: Annotated[
        Literal["1", "2", "3", "4", "5", "all"] | None,
        _flag("The fold of UCF_CC_50 to leave for testing; all runs the five and their tests."),
    ] = None,
    drop_test_copies: Annotated[
        bool | None, _flag("Leave out training photos that are also in the test split.")
    ] = None,
    rescale: Annotated[Float, _flag("Scale crops up or down by up to this factor; 1: no.")] = None,
    jitter: Annotated[
        Float, _flag("Vary colours by up to this share, some to grey; 0: no.")
    ] = None,
    blank: Annotated[Float, _flag("The share of crops that are a drawn, empty backdrop.")] = None,
    focus: Annotated[Float, _flag("The share of crops that are placed over a head.")] = None,
    # The optimiser and the loss
    epochs: Annotated[Int, _flag("An epoch is one crop of each photo.")] = None,
    max_steps: Annotated[Int, _flag("Train for no more steps than this.")] = None,
    lr: Annotated[Float, _flag("AdamW's learning rate.")] = None,
    encoder_lr: Annotated[Float, _flag("The encoder's, if it is another.")] = None,
    weight_decay: Annotated[Float, _flag("AdamW's weight decay.")] = None,
    warmup_steps: Annotated[Int, _flag("Steps over which the rates rise.")] = None,
    schedule: Annotated[Schedule | None, _flag("The rates after the warm-up.")] = None,
    clip: Annotated[Float, _flag("The largest gradient norm; 0: any.")] = None,
    average: Annotated[Float, _flag("Keep averaged weights, with this decay; 0: no.")] = None,
    transport_weight: Annotated[Float, _flag("The paper's lambda 1. Default: 0.1.")] = None,
    variation_weight: Annotated[Float, _flag("The paper's lambda 2. Default: 0.1.")] = None,
    # Validation
    validate_on: Annotated[
        ValidateOn,
        _flag("What chooses the best checkpoint. Default: val, or some training photos."),
    ] = "held-out",
    val_fraction: Annotated[Float, _flag("The share to hold out. Default: 0.1.")] = None,
    val_every: Annotated[Int, _flag("In epochs. Default: a tenth of the work.")] = None,
    test: Annotated[bool, _flag("End by scoring the test split.", "--test")] = False,
    # Speed and memory
    precision: Annotated[Precision, _flag("Default: bf16 on a GPU that has it.")] = "auto",
    accumulate: Annotated[Int, _flag("Split each batch into parts, to save memory.")] = None,
    checkpointing: Annotated[
        bool, _flag("Recompute activations, to save memory.", "--checkpointing")
    ] = False,
    cuda_graph: Annotated[bool, _flag("Replay the step as a graph (the default).")] = True,
    tune: Annotated[
        bool | None, _flag("Check and race the kernels first. Default: on a GPU.")
    ] = None,
    cache_dir: Annotated[File, _flag("For decoded photos. Default: your cache folder.")] = None,
    device: Device = "auto",
    backend: Backend = "auto",
    label_frame: LabelFrame = "auto",
    label_class: LabelClass = None,
    as_json: Json = False,
) -> None:
    """Train a model. Flags override the recipe."""
    flags = {name: value for name, value in locals().items() if value is not None}
    for name in ("data", "out", "resume", "fold", "as_json"):
        flags.pop(name, None)
    for name in flags.keys() & {"msvit_strides", "dcab_strides"}:
        flags[name] = _strides(name, flags[name])
    if fold not in (None, "all"):
        flags["fold"] = int(fold)

    from hmstunet.data.layouts import open_dataset

    datasets = [open_dataset(root, label_frame, label_class) for root in data]

    import_network()
    from hmstunet.devices import join_world, pick_device
    from hmstunet.training import experiment

    config = experiment.resolve_config(datasets, out if resume else None, **flags)
    with join_world(chosen := pick_device(device)) as world:
        for dataset in datasets:
            dataset.warn()
        run = experiment.cross_validate if fold == "all" else experiment.train
        score = run(datasets, out, config, chosen, world, resume=resume)
    if score and world.is_main:
        print_score(score, as_json)


def _strides(name: str, text: str) -> tuple[int, ...]:
    words = set(text.replace(",", " ").split()) - {"none"}
    if not words <= {"8", "16", "32"}:
        raise InputError(f"{flag(name)} takes some of 8,16,32, or none; got {text!r}")
    return tuple(sorted(map(int, words)))
