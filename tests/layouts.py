"""Small made-up copies of the public data sets' folders."""

import numpy as np
from scipy.io import savemat

from tests.toys import save_photo

SIZE = (80, 64)


def heads(number):
    """Photo n has n % 5 heads inside it."""
    return np.random.default_rng(number).uniform(2, 60, (number % 5, 2))


def _save_mat(path, variables):
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, variables)


def shanghaitech(root, labels="ground_truth"):
    for split, numbers in {"train": (1, 2, 3, 4), "test": (6, 7)}.items():
        for n in numbers:
            save_photo(root / f"{split}_data/images/IMG_{n}.jpg", SIZE, n)
            info = np.empty((1, 1), object)
            info[0, 0] = {"location": heads(n), "number": n % 5}
            _save_mat(root / f"{split}_data/{labels}/GT_IMG_{n}.mat", {"image_info": info})
    return root


def ucf_cc_50(root):
    for n in range(1, 51):
        save_photo(root / f"{n}.jpg", SIZE, n)
        _save_mat(root / f"{n}_ann.mat", {"annPoints": heads(n)})
    return root


def qnrf(root):
    for split, numbers in {"Train": (1, 2, 3, 4), "Test": (6, 7)}.items():
        for n in numbers:
            save_photo(root / f"{split}/img_{n:04}.jpg", SIZE, n)
            _save_mat(root / f"{split}/img_{n:04}_ann.mat", {"annPoints": heads(n)})
    return root


def nwpu(root, photos="images"):
    for split, numbers in {"train": (1, 2, 3, 4), "val": (5, 6), "test": (3610, 3611)}.items():
        for n in numbers:
            save_photo(root / f"{photos}/{n:04}.jpg", SIZE, n)
            if split != "test":
                points = heads(n) if n % 5 else np.empty((0, 0))
                _save_mat(root / f"mats/{n:04}.mat", {"annPoints": points, "annBoxes": [[0] * 4]})
        (root / f"{split}.txt").write_text("".join(f"{n:04} 1 1\n" for n in numbers))
    return root


def jhu(root):
    for split, numbers in {"train": (1, 2, 3, 4), "val": (5, 6), "test": (7, 8)}.items():
        (root / split / "gt").mkdir(parents=True)
        (root / split / "image_labels.txt").write_text("0001,1,street,0,0\n")
        for n in numbers:
            save_photo(root / f"{split}/images/{n:04}.jpg", SIZE, n)
            rows = (f"{x:.0f} {y:.0f} 4 4 1 0\n" for x, y in heads(n))
            (root / f"{split}/gt/{n:04}.txt").write_text("".join(rows))
    return root
