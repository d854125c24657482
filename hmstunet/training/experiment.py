"""From folders and flags to a finished run, or to the five of a cross-validation."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from hmstunet import checkpoint
from hmstunet.console import log
from hmstunet.data.dataset import Dataset
from hmstunet.data.layouts import FOLDS
from hmstunet.devices import World
from hmstunet.errors import InputError, TrainingError, cause_of, is_out_of_memory
from hmstunet.files import refuse_inside
from hmstunet.inference.counter import CrowdCounter
from hmstunet.inference.evaluate import evaluate
from hmstunet.model import HMSTUNet, ModelConfig
from hmstunet.training.config import TrainConfig, flag, from_recipe
from hmstunet.training.folder import RunFolder, locked, visible_names, write_json
from hmstunet.training.preflight import check_against_reference
from hmstunet.training.splits import Splits, choose_splits
from hmstunet.training.step import uses_bf16
from hmstunet.training.trainer import Trainer
from hmstunet_kernels.machine import default_cache_dir


def resolve_config(
    datasets: Sequence[Dataset], resumed: Path | None = None, **flags: Any
) -> TrainConfig:
    """Flags override the recipe, which by default is the first data set's.

    When fine-tuning, the model is the checkpoint's. So are the crop and the resizing, unless a
    public data set's recipe or a flag sets them. A run that is `resumed` has all that in its own
    folder, and needs the checkpoint no more.
    """
    recipe = flags.pop("recipe", datasets[0].recipe)
    folders = [RunFolder(path) for path in (resumed, resumed / "fold1")] if resumed else []
    own = next((folder for folder in folders if folder.settings()), None)
    settings = own.settings() if own else None
    if own and settings and settings["weights"]:
        header = checkpoint.load_header(own.last)
        flags.setdefault("weights", Path(settings["weights"]))
    elif "weights" in flags:
        header = checkpoint.load_header(flags["weights"])
    elif recipe == "refine":
        raise InputError("--recipe refine goes on from a trained model; give it with --weights")
    else:
        return from_recipe(recipe, **flags)
    for name, value in asdict(header.model).items():
        if flags.setdefault(name, value) != value:
            raise InputError(
                f"{flags['weights']}: was trained with {flag(name)} {value}, not {flags[name]}"
            )
    if recipe in ("custom", "refine"):
        flags = {"crop": header.tile, **asdict(header.resize)} | flags
    return from_recipe(recipe, **flags)


def train(
    datasets: Sequence[Dataset],
    out: Path,
    config: TrainConfig,
    device: torch.device,
    world: World,
    *,
    resume: bool = False,
) -> dict[str, Any] | None:
    """Train into `out`. With `config.test`, return the best checkpoint's test score."""
    for path in (out, config.cache_dir or default_cache_dir()):
        refuse_inside(path, [dataset.root for dataset in datasets])
    if config.batch_size % (world.size * config.accumulate):
        raise InputError(
            f"a batch of {config.batch_size} cannot be split over {world.size} "
            f"process{'es' * (world.size > 1)} and --accumulate {config.accumulate}"
        )
    splits = choose_splits(datasets, config)
    folder = RunFolder(out)

    with ExitStack() as stack:

        def claim_folder() -> None:
            folder.check_usable(resume=True)  # before the lock file is put in a stranger's folder
            stack.enter_context(locked(out))
            folder.check_usable(resume)
            if resume:
                folder.check_same(config)

        world.on_main(claim_folder)
        if resume:
            splits = folder.same_photos(splits, any(d.leaves_out_marks for d in datasets))
        try:
            _fit(datasets, splits, config, folder, device, world)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise TrainingError(
                f"out of memory on {device} with {config.batch_size} crops of {config.crop} px; "
                "add --checkpointing to recompute activations, or --accumulate N to split "
                "each batch into N parts"
            ) from error
        if not config.test:
            return None
        counter = CrowdCounter.load(folder.best, device=device, backend=config.backend)
        result = evaluate(counter, splits.test, world).summary(counter.history)
        world.on_main(lambda: write_json(out / "test.json", result))
        return result


def cross_validate(
    datasets: Sequence[Dataset],
    out: Path,
    config: TrainConfig,
    device: torch.device,
    world: World,
    *,
    resume: bool = False,
) -> dict[str, Any]:
    """Train and test each fold of UCF_CC_50 in `out/foldN`, and return the scores and mean."""
    names = {f"fold{fold}": fold for fold in FOLDS}
    if visible_names(out) - {*names, "test.json"}:
        raise InputError(
            f"{out}: is not empty, and is not a cross-validation; choose another --out"
        )
    folds = {}
    for name, fold in names.items():
        log.info(f"fold {fold} of {len(FOLDS)}")
        settings = replace(config, fold=fold, test=True)
        folds[name] = train(datasets, out / name, settings, device, world, resume=resume) or {}
    result = {
        "images": sum(score["images"] for score in folds.values()),
        "mae": mean(score["mae"] for score in folds.values()),
        "rmse": mean(score["rmse"] for score in folds.values()),
        "folds": folds,
    }
    if any("note" in score for score in folds.values()):
        result["note"] = "not held out: see the note on each fold"
    world.on_main(lambda: write_json(out / "test.json", result))
    return result


def _fit(
    datasets: Sequence[Dataset],
    splits: Splits,
    config: TrainConfig,
    folder: RunFolder,
    device: torch.device,
    world: World,
) -> None:
    model = _build_model(config, folder).to(device)
    bf16 = uses_bf16(config.precision, device)
    trainer = Trainer(model, config, splits, folder, world)
    tuning = folder.tuning()
    if config.backend != "reference":
        if device.type == "cuda" if config.tune is None else config.tune:
            log.info("checking and racing the kernels, which takes two minutes the first time")
            tuning = trainer.tune(keep=tuning)
        if device.type == "cuda":
            log.info("checking the fused kernels against the reference")
            check_against_reference(model, config.backend, bf16=bf16)

    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    facts = {
        "data": [dataset.root.resolve() for dataset in datasets],
        "validation": [sample.path.name for sample in splits.val],
        "resolved": {
            "steps": trainer.total_steps,
            "val_every": trainer.val_every,
            "precision": "bf16" if bf16 else "fp32",
            "device": where,
            "processes": world.size,
            "threads": torch.get_num_threads(),
        },
        **({"tuning": tuning.as_json()} if tuning else {}),
    }
    world.on_main(lambda: folder.write_record(config, splits.summary(), **facts))
    log.info(
        f"{' + '.join(dataset.name for dataset in datasets)}, recipe {config.recipe}: "
        f"{len(splits.train)} photos train and {len(splits.val)} validate; "
        f"{sum(p.numel() for p in model.parameters()) / 1e6:.1f} M parameters on {where}"
    )
    if config.validate_on == "test":
        log.warning("the test split chooses the checkpoint, so its score will not be held out")
    trainer.run()
    chosen = f"validation MAE {trainer.best_mae:.1f}" if splits.val else "the last step's weights"
    log.info(f"done: {folder.best} ({chosen})")


def _build_model(config: TrainConfig, folder: RunFolder) -> HMSTUNet:
    torch.manual_seed(config.seed)
    if start := folder.last if folder.last.exists() else config.weights:
        return checkpoint.load_model(start, config.backend, checkpointing=config.checkpointing)[0]
    try:
        return HMSTUNet(
            **{field.name: getattr(config, field.name) for field in fields(ModelConfig)},
            pretrained=config.pretrained and config.encoder_weights is None,
            encoder_weights=config.encoder_weights,
            backend=config.backend,
            checkpointing=config.checkpointing,
        )
    except ValueError as error:
        raise InputError(cause_of(error)) from error
