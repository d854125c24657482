"""Every command but `train`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from hmstunet.cli.options import (
    Backend,
    Data,
    Device,
    Json,
    LabelClass,
    LabelFrame,
    Tile,
    Weights,
    print_score,
)
from hmstunet.cli.startup import import_network
from hmstunet.errors import InputError


def demo(
    out: Annotated[Path, Option(help="Where its photos, run and picture go.")] = Path(
        "hmstunet-demo"
    ),
    steps: Annotated[int, Option(min=1, help="Training steps.")] = 300,
    device: Device = "auto",
    backend: Backend = "auto",
) -> None:
    """Draw some crowds, train a small model and count them. Needs no download."""
    import_network()
    from hmstunet.demo import run_demo
    from hmstunet.devices import pick_device

    run_demo(out, steps, pick_device(device), backend)


def predict(
    paths: Annotated[list[Path], Argument(help="Photos, videos, or folders of them.")],
    weights: Weights = None,
    out: Annotated[Path | None, Option(help="A folder for heat maps, densities and CSV.")] = None,
    regions: Annotated[
        list[Path] | None, Option(help="A LabelMe file or a mask, to count parts. Repeatable.")
    ] = None,
    every: Annotated[float, Option(help="Seconds between counted frames; 0: all frames.")] = 0.0,
    heatmap_video: Annotated[
        bool, Option("--heatmap-video", help="Also write each video with its heat map.")
    ] = False,
    tile: Tile = None,
    device: Device = "auto",
    backend: Backend = "auto",
    as_json: Json = False,
) -> None:
    """Count the people in photos and videos."""
    if not 0 <= every < math.inf:
        raise InputError(f"--every must be 0 or more seconds, got {every}")
    if heatmap_video and out is None:
        raise InputError("--heatmap-video needs --out, the folder to write it to")
    import_network()
    from hmstunet.console import printable
    from hmstunet.inference.counter import CrowdCounter
    from hmstunet.inference.predict import Predictor
    from hmstunet.inference.regions import Regions

    def emit(result: dict[str, Any]) -> None:
        when = f" at {result['time']:.2f} s" if "time" in result else ""
        parts = "".join(f", {name} {n:.1f}" for name, n in result.get("regions", {}).items())
        text = f"{result['path']}{when}: {result['count']:.1f}{parts}"
        print(json.dumps(result) if as_json else printable(text), flush=True)

    areas = Regions(regions or [])
    counter = CrowdCounter.load(weights, device=device, backend=backend, tile=tile)
    predictor = Predictor(
        counter, emit, areas, out, every, heatmap_video, [weights] if weights else []
    )
    predictor.run(paths)
    raise Exit(1 if predictor.failures else 0)


def evaluate(
    data: Data,
    weights: Weights = None,
    split: Annotated[
        str | None, Option(help="train, val, test, foldN or all.", show_default="test, else val")
    ] = None,
    csv: Annotated[Path | None, Option(help="Write each photo's count here.")] = None,
    plot: Annotated[Path | None, Option(help="Plot predicted against true counts here.")] = None,
    submission: Annotated[
        Path | None, Option(help="Write NWPU-Crowd's submission file, for the test split, here.")
    ] = None,
    tile: Tile = None,
    label_frame: LabelFrame = "auto",
    label_class: LabelClass = None,
    device: Device = "auto",
    backend: Backend = "auto",
    as_json: Json = False,
) -> None:
    """Score a model on labelled photos: MAE and RMSE (the paper's "MSE")."""
    from hmstunet.data.layouts import open_dataset
    from hmstunet.files import refuse_inside
    from hmstunet.outputs import Outputs

    dataset = open_dataset(data, label_frame, label_class)
    outputs = Outputs([*dataset.files(), *filter(None, [weights])])
    for path in filter(None, (csv, plot, submission)):
        refuse_inside(path, [data])
        outputs.require(path)

    import_network()
    from hmstunet.devices import join_world, pick_device
    from hmstunet.inference import evaluate as scoring
    from hmstunet.inference.counter import CrowdCounter
    from hmstunet.inference.pictures import check_plot_path, plot_scores

    if plot:
        check_plot_path(plot)
    with join_world(chosen := pick_device(device)) as world:
        counter = CrowdCounter.load(weights, device=chosen, backend=backend, tile=tile)
        split = split or ("test" if submission else dataset.scoring_split(counter.history.fold))
        samples = scoring.samples_to_score(dataset, split, counter.history)
        if not scoring.is_labelled(samples) and (plot or not (csv or submission)):
            raise InputError(f"{data}: {split} has no labels; it can give a --submission or --csv")
        dataset.warn(split)
        scores = scoring.evaluate(counter, samples, world)
    if not world.is_main:
        return
    summary = scores.summary(counter.history)
    print_score(summary, as_json)
    if csv:
        scores.write_csv(csv)
    if submission:
        scores.write_submission(submission)
    if plot:
        title = f"{dataset.name}: MAE {scores.mae:.1f}, RMSE {scores.rmse:.1f}"
        plot_scores(
            plot, scores.true, scores.predicted, f"{title}\n{summary.get('note', '')}".strip()
        )


def check_data(
    data: Data,
    draw: Annotated[Path | None, Option(help="A folder for the photos with their points.")] = None,
    label_frame: LabelFrame = "auto",
    label_class: LabelClass = None,
    as_json: Json = False,
) -> None:
    """Show what a data folder holds and what is wrong with it."""
    from hmstunet.data.check import check_dataset, describe
    from hmstunet.data.layouts import open_dataset

    report = check_dataset(open_dataset(data, label_frame, label_class), draw)
    print(json.dumps(report) if as_json else describe(report))
    raise Exit(1 if any(problem["fatal"] for problem in report["problems"]) else 0)


def export(
    out: Annotated[Path, Option(help="The .onnx file, or a .safetensors one for fp16 weights.")],
    weights: Weights = None,
) -> None:
    """Export a model to ONNX, and check it against PyTorch."""
    import_network()
    from hmstunet.console import printable
    from hmstunet.inference.export import export_half, export_onnx

    if out.suffix.lower() == ".safetensors":
        export_half(weights, out)
        print(f"{printable(str(out))}: {out.stat().st_size / 1e6:.1f} MB")
        return
    error = export_onnx(weights, out)
    print(f"{printable(str(out))}: onnxruntime matches PyTorch to {error:.1e} on two other sizes")


def doctor(device: Device = "auto", as_json: Json = False) -> None:
    """Show versions, and check and race each op's kernels against its reference."""
    from hmstunet.devices import pick_device
    from hmstunet.doctor import run

    raise Exit(run(pick_device(device), as_json))
