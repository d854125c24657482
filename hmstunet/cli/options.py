"""What several commands share: options, and the way a score is printed."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

Data = Annotated[
    Path, Argument(help="A public data set as downloaded, or a folder of labelled photos.")
]
Weights = Annotated[
    Path | None, Option(help="A checkpoint, such as RUN/best.safetensors.", show_default="shipped")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Backend = Annotated[
    Literal["auto", "fused", "reference"],
    Option(help="auto takes the fused kernels where they run; reference is plain PyTorch."),
]
Tile = Annotated[
    int | None,
    Option(help="Count in tiles of this size, or 0 for whole photos.", show_default="the crop"),
]
LabelFrame = Annotated[
    Literal["auto", "upright", "stored"],
    Option(help="Whether points are on a photo as EXIF turns it, or as its pixels are stored."),
]
LabelClass = Annotated[
    str | None,
    Option(
        help="The classes of marks that are heads, with commas between them; * is a wildcard.",
        show_default="head, else person, else the only one",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def print_score(score: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(score))
        return
    folds = score.get("folds", {})
    for name, row in [*folds.items(), ("mean" if folds else "", score)]:
        text = f"{row['images']} images"
        if row["mae"] is not None:
            text += f", MAE {row['mae']:.2f}, RMSE {row['rmse']:.2f}"
        print((f"{name}: " if name else "") + text + (f" ({row['note']})" if "note" in row else ""))
