"""NumPy and MATLAB arrays, as the public data sets and their preprocessing scripts save them."""

from typing import Any

import numpy as np

from hmstunet.data.formats.source import Source
from hmstunet.data.marks import Marks, as_points
from hmstunet.errors import InputError

NAME = "N x 2 arrays (.npy, .mat)"


def recognises(source: Source) -> bool:
    return source.suffix in (".npy", ".mat")


def read(source: Source) -> list[Marks]:
    if source.suffix == ".npy":
        return [_marks(source, np.load(source.path, allow_pickle=False))]
    from scipy.io import loadmat  # slow to import

    try:
        variables = {name: value for name, value in loadmat(source.path).items() if name[0] != "_"}
    except NotImplementedError:
        raise InputError(f"{source.path}: is a MATLAB v7.3 file; save it with -v7") from None
    if {"frame", "count"} <= variables.keys():  # Mall
        frames = enumerate(variables["frame"].ravel(), 1)
        return [_marks(source, _unwrapped(cell), f"seq_{n:06}.jpg") for n, cell in frames]
    for name in ("image_info", "annPoints", "points"):
        if name in variables:
            return [_marks(source, _unwrapped(variables[name]))]
    if len(variables) != 1:
        raise InputError(f"{source.path}: holds {sorted(variables)}; name the points `annPoints`")
    return [_marks(source, _unwrapped(variables.popitem()[1]))]


def _unwrapped(value: Any) -> Any:
    """The array inside single cells and structs, however they are nested."""
    while value.size == 1 and value.dtype.kind in "OV":
        names = value.dtype.names
        field = names and next((name for name in ("location", "loc") if name in names), names[0])
        value = np.asarray((value[field] if field else value).ravel()[0])
    return value


def _marks(source: Source, array: Any, photo: str = "") -> Marks:
    if array.ndim == 2 and array.shape[1] == 3:  # the third is a head's size, or its neighbours'
        first = array[:, 0]
        if len(first) > 2 and first[0] in (0, 1) and (np.diff(first) == 1).all():
            raise InputError(f"{source.path}: its first column counts the rows; put x and y first")
        array = array[:, :2]
    marks = Marks(photo)
    marks.of().points += as_points(source.path, array).tolist()
    return marks
