"""The training loop.

The batch, the learning rate and the random state of a step are functions of the seed and the
step's number. So a checkpoint needs only the weights, the optimiser and that number for a resumed
run to continue bit for bit.
"""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hmstunet import checkpoint
from hmstunet.checkpoint import Header, History
from hmstunet.console import log, progress_bar
from hmstunet.data.augment import Augmentation
from hmstunet.data.cache import cache_samples
from hmstunet.data.images import Resize, open_image
from hmstunet.data.loader import CropLoader
from hmstunet.devices import World
from hmstunet.errors import InputError
from hmstunet.inference.counter import CrowdCounter
from hmstunet.inference.evaluate import Scores, count_samples
from hmstunet.inference.pictures import heat_map
from hmstunet.loss import DMCountLoss
from hmstunet.model import HMSTUNet
from hmstunet.training.average import WeightAverage
from hmstunet.training.config import TrainConfig
from hmstunet.training.folder import RunFolder
from hmstunet.training.monitor import Board, Monitor
from hmstunet.training.splits import Splits
from hmstunet.training.step import TrainStep, batch_norms, make_optimizer
from hmstunet_kernels import Tuning
from hmstunet_kernels.machine import default_cache_dir

_SAVE_INTERVAL = 60.0  # seconds
_PRINT_INTERVAL = 10.0


class Interrupted(SystemExit):
    """A signal stopped the run, which has been saved. The exit code is the shell's for it."""


class Trainer:
    """Trains a model that is on its device, from where `folder.last` left off if that exists."""

    def __init__(
        self, model: HMSTUNet, config: TrainConfig, splits: Splits, folder: RunFolder, world: World
    ) -> None:
        self.model, self.config, self.splits = model, config, splits
        self.folder, self.world = folder, world
        resize = Resize(config.min_side, config.max_side, config.long_side)
        cache_dir = config.cache_dir or default_cache_dir()
        samples = cache_samples(splits.train, resize, config.crop, cache_dir)
        augmentation = Augmentation(config.rescale, config.jitter, config.blank, config.focus)
        self.loader = CropLoader(samples, config.crop, config.batch_size, config.seed, augmentation)
        self.total_steps = config.total_steps(self.loader.steps_per_epoch)
        self.val_every = config.val_every or self._affordable_val_every(resize)
        history = self._history()
        self.header = Header(model.config, config.crop, resize, history)
        self.average = WeightAverage(model, config.average) if config.average else None
        self.candidate = self.average.model if self.average else model  # for best.safetensors
        self.counter = CrowdCounter(self.candidate, tile=config.crop, resize=resize)

        self.optimizer = make_optimizer(
            model, config.lr, encoder_lr=config.encoder_lr, weight_decay=config.weight_decay
        )
        self.full_rates = [group["lr"] for group in self.optimizer.param_groups]
        self._set_training_mode()
        self.train_step = TrainStep(
            DistributedDataParallel(model) if world.size > 1 else model,
            DMCountLoss(config.transport_weight, config.variation_weight, backend=config.backend),
            self.optimizer,
            precision=config.precision,
            clip=config.clip,
            cuda_graph=config.cuda_graph and config.backend != "reference",
        )
        self.step = 0
        self.monitor = Monitor()
        if folder.last.exists():
            self._restore()
        # best.safetensors can be newer than last.safetensors, so it keeps its own score.
        best = checkpoint.load_header(folder.best).history if folder.best.exists() else History()
        self.best_mae = math.inf if best.chosen_at_mae is None else best.chosen_at_mae
        self.reported_step = self.step - len(self.monitor.pending)
        self.board = Board(folder.path / "tensorboard", self.reported_step + 1)
        self.signal = 0
        self.saved_at = self.printed_at = -math.inf
        self.started = self.lap = (time.monotonic(), self.step)

    def run(self) -> None:
        """Train to the last step. On Ctrl-C or SIGTERM, save and raise `Interrupted`."""
        self.world.on_main(lambda: self.folder.rewind_metrics(self.reported_step))

        with self._deferring_signals(), closing(self.board), progress_bar() as bar:
            task = bar.add_task("training", total=self.total_steps, completed=self.step)
            self._after_step()  # the run may have been stopped in the middle of a validation
            for batch in self.loader.batches(range(self.step, self.total_steps), self._parts()):
                self._prepare_step()
                self.monitor.pending.append(self.train_step(*batch))
                self.step += 1
                if self.average:
                    self.average.update(self.step)
                bar.advance(task)
                self._after_step()
            if not self.world.on_main(self.folder.best.exists):
                log.warning(f"{self.folder.best}: is missing, so the last weights take its place")
                self._save_epoch_on_main(self._validate() if self.splits.val else None)

    def _history(self) -> History:
        """Every photo that these weights, or those that they started from, have seen."""
        if self.folder.last.exists():
            earlier = checkpoint.load_header(self.folder.last).history
            chose = earlier.chose_ancestors
        else:
            weights = self.config.weights
            earlier = checkpoint.load_header(weights).history if weights else History()
            chose = earlier.chosen_on
        return History(
            fold=self.config.fold,
            trained_on=sorted({*earlier.trained_on, *(s.fingerprint for s in self.splits.train)}),
            validated_on=[sample.fingerprint for sample in self.splits.val],
            chose_ancestors=sorted(set(chose)),
        )

    def tune(self, keep: Tuning | None) -> Tuning:
        """Let the device choose the kernels, on the run's first batch."""
        return self.train_step.tune(self.loader.batch(0, self._parts()[0]), keep)

    def _parts(self) -> list[range]:
        """The slots of a batch that this process takes, a range for each accumulation step."""
        count = self.config.accumulate
        size = self.config.batch_size // (self.world.size * count)
        first = self.world.rank * count * size
        return [range(first + i * size, first + (i + 1) * size) for i in range(count)]

    def _set_training_mode(self) -> None:
        self.model.train()
        for norm in batch_norms(self.model):
            norm.train(not self.config.freeze_bn)

    def _affordable_val_every(self, resize: Resize) -> int:
        """Epochs between validations that keep them to a tenth of the arithmetic."""
        validation = sum(math.prod(resize(sample.size)) for sample in self.splits.val)
        crops = self.loader.steps_per_epoch * self.config.batch_size
        epoch = 3 * crops * self.config.crop**2  # a backward pass costs two forward passes
        return max(math.ceil(10 * validation / epoch), 1)

    def _prepare_step(self) -> None:
        factor = self.config.lr_factor(self.step, self.total_steps)
        for group, rate in zip(self.optimizer.param_groups, self.full_rates, strict=True):
            group["lr"] = factor * rate
        seeds = np.random.SeedSequence([self.config.seed, 3, self.step, self.world.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))  # for encoders with dropout

    def _after_step(self) -> None:
        finished = self.step >= self.total_steps
        if self.monitor.pending and (finished or self.step % self.loader.steps_per_epoch == 0):
            self._end_epoch(finished)
        if not finished:
            self._stop_if_asked()

    def _end_epoch(self, finished: bool) -> None:
        epoch = math.ceil(self.step / self.loader.steps_per_epoch)
        if self.train_step.device.type == "cuda":
            torch.cuda.synchronize(self.train_step.device)
        crops = (self.step - self.lap[1]) * self.config.batch_size
        speed = (
            {"crops_per_second": round(crops / (time.monotonic() - self.lap[0]), 1)}
            if crops
            else {}
        )
        due = self.splits.val and (finished or epoch % self.val_every == 0)
        scores = self._validate() if due else None

        metrics = {"epoch": epoch, "step": self.step, **self.monitor.summarize(), **speed}
        metrics["lr"] = self.config.lr * self.config.lr_factor(self.step - 1, self.total_steps)
        if scores:
            metrics |= {"val_mae": scores.mae, "val_rmse": scores.rmse}
        if self.world.is_main:
            self._report(metrics, scores)
        self.monitor.check(self.total_steps)
        self._save_epoch_on_main(scores, finished)
        self.lap = (time.monotonic(), self.step)

    def _validate(self) -> Scores:
        shard = self.splits.val[self.world.rank :: self.world.size]
        counts = list(takewhile(lambda _: not self.signal, count_samples(self.counter, shard)))
        self._stop_if_asked()
        return Scores.from_shards(self.splits.val, self.world.gather(counts))

    def _report(self, metrics: dict[str, Any], scores: Scores | None) -> None:
        self.folder.log_metrics(metrics)
        photos = [open_image(sample.path) for sample in self.splits.val[: 2 if scores else 0]]
        self.board.write(metrics, [heat_map(p, self.counter(p), longest=512) for p in photos])

        now = time.monotonic()
        notable = self.step >= self.total_steps or (scores and scores.mae < self.best_mae)
        if not notable and now - self.printed_at < _PRINT_INTERVAL:
            return
        self.printed_at = now
        pace = (now - self.started[0]) / max(self.step - self.started[1], 1)
        left = timedelta(seconds=round(pace * max(self.total_steps - self.step, 0)))
        log.info(
            f"epoch {metrics['epoch']}, step {self.step}/{self.total_steps}: "
            f"count loss {metrics.get('count', math.nan):.1f}"
            + (f", validation MAE {scores.mae:.1f} and RMSE {scores.rmse:.1f}" if scores else "")
            + f", {left} left"
        )

    def _save_epoch_on_main(self, scores: Scores | None, finished: bool = True) -> None:
        self.world.on_main(lambda: self._save_epoch(scores, finished))

    def _save_epoch(self, scores: Scores | None, finished: bool) -> None:
        due = finished or time.monotonic() - self.saved_at >= _SAVE_INTERVAL
        if scores and scores.mae < self.best_mae:
            self.best_mae = scores.mae
            checkpoint.save_checkpoint(self.folder.best, self.candidate, self._header(scores.mae))
        elif due and not self.splits.val:
            checkpoint.save_checkpoint(self.folder.best, self.candidate, self._header())
        if due:
            self._save_last()

    def _header(self, chosen_at_mae: float | None = None) -> Header:
        history = replace(self.header.history, step=self.step, chosen_at_mae=chosen_at_mae)
        return replace(self.header, history=history)

    def _save_last(self) -> None:
        state = self.monitor.state() | (self.average.state() if self.average else {})
        for name, parameter in self.model.named_parameters():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                state[f"optimizer/{name}/{key}"] = value
        checkpoint.save_checkpoint(self.folder.last, self.model, self._header(), state)
        self.saved_at = time.monotonic()

    def _restore(self) -> None:
        state = checkpoint.load_state(self.folder.last)
        if not state:
            raise InputError(f"{self.folder.last}: holds weights, but no training state to resume")
        self.step = checkpoint.load_header(self.folder.last).history.step
        self.monitor.load_state(state, self.train_step.device)
        if self.average:
            self.average.load_state(state)
        for name, parameter in self.model.named_parameters():
            if (prefix := f"optimizer/{name}/") + "step" in state:
                # The fused update walks memory, so the moments need their parameter's layout.
                moments: dict[str, Tensor] = {
                    key: torch.empty_like(parameter).copy_(state[prefix + key])
                    for key in ("exp_avg", "exp_avg_sq")
                }
                step = state[prefix + "step"].to(parameter.device, copy=True)
                self.optimizer.state[parameter] = {"step": step, **moments}
        log.info(f"resuming at step {self.step} of {self.total_steps}")

    def _stop_if_asked(self) -> None:
        if self.world.any(bool(self.signal)):
            self.world.on_main(self._save_last)
            log.warning(f"stopped at step {self.step}; repeat the command with --resume to go on")
            raise Interrupted(128 + (self.signal or signal.SIGTERM))

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Note Ctrl-C and SIGTERM, to stop between steps. A second Ctrl-C stops at once."""

        def note(number: int, _frame: object) -> None:
            if number == self.signal == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number

        main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
        handlers = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
