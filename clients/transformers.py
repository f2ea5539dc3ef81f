"""transformers: a `Trainer` that reads streams. Needs the `transformers` extra."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from shardfeed.clients.batch import Batch
from shardfeed.clients.factory import Factory, StreamFactory
from shardfeed.clients.log import warn
from shardfeed.clients.losses import IGNORED, CausalLoss, causal_inputs, keywords_of, target_losses
from shardfeed.clients.packing import Packing
from shardfeed.clients.scores import Scores
from shardfeed.clients.stream import Stream
from shardfeed.clients.torch import Loader
from shardfeed.protocol.atomic import written_whole
from shardfeed.protocol.errors import StateError, UsageError
from shardfeed.protocol.resuming import Allow, checked_allow
from shardfeed.protocol.settings import Share

STATE_FILE = "stream_state.json"


class StreamTrainer(Trainer):  # type: ignore[misc]
    """`train_stream` and `eval_stream` are called with `rank=` and `world_size=` to open streams.

    Each checkpoint holds the position after its last optimizer step, and a resume seeks there.
    `allow` names the settings of `train_stream` that may differ from the checkpoint's.
    """

    compute_metrics: Any

    def __init__(
        self,
        *arguments: Any,
        train_stream: StreamFactory | None = None,
        eval_stream: StreamFactory | None = None,
        allow: Allow = (),
        **keywords: Any,
    ) -> None:
        self._train_stream, self._allow = None, checked_allow(allow)
        if train_stream is not None:
            self._train_stream = Factory(train_stream, "train_stream", trains=True)
        self._eval_factory = cache(partial(Factory, argument="eval_stream", trains=False))
        if eval_stream is not None:
            if keywords.get("eval_dataset") is not None:
                raise UsageError("StreamTrainer takes eval_stream in place of eval_dataset.")
            self._eval_factory(eval_stream)
            keywords["eval_dataset"] = eval_stream
        super().__init__(*arguments, **keywords)
        if self.train_dataset is not None:
            raise UsageError("StreamTrainer takes train_stream in place of train_dataset.")
        self._position = _Position()
        self.add_callback(self._position)
        self._resumed_state: dict[str, Any] | None = None
        self._scores = Scores()
        self._takes = keywords_of(self.model)
        self._packing = Packing(self.model, self._takes)
        self._causal_loss = CausalLoss(self._takes, self.args.label_smoothing_factor)
        # Around the bound method, so that a subclass's own loss is weighted too.
        self.compute_loss = _weighted(self.compute_loss)  # type: ignore[method-assign]

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if self.args.max_steps <= 0:
            raise UsageError(
                "A stream has no length, since data may land during the run, so the Trainer needs "
                "max_steps. Write: TrainingArguments(..., max_steps=10_000)"
            )
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        self._resumed_state = _state_in(Path(folder)) if folder else None
        try:
            return super().train(folder or resume_from_checkpoint, *arguments, **keywords)
        finally:
            self._position.close()

    def get_train_dataloader(self) -> Loader:
        if self._train_stream is None:
            raise UsageError("To train, write: StreamTrainer(..., train_stream=train)")
        if callable(self.eval_dataset) and self.args.eval_strategy != "no":
            self.get_eval_dataloader()  # so that a wrong one is refused before the first step
        loader = self._loader_from(self._train_stream)
        if self._resumed_state is not None:
            loader.load_state_dict(self._resumed_state, self._allow)
        return loader

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        """It is in place already, so nothing is read and thrown away."""
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], *arguments: Any) -> Any:
        done, wanted = self.state.global_step, self.args.max_steps
        samples: list[Any] = []
        items = None
        if done < wanted:
            samples, items = self._read_step(epoch_iterator, *arguments)
        if not samples:
            self.control.should_training_stop = True
            if done < wanted:
                self.control.should_save = self.args.save_strategy != "no"
                warn(
                    f"The stream has ended after {done:,} of the {wanted:,} steps of max_steps, and so "
                    "does the training. To go on, open it with more epochs, or with epochs=None."
                )
        return samples, items

    def _read_step(self, batches: Iterator[Batch], *arguments: Any) -> Any:
        """Its batches, and how many targets they hold. The Trainer counts `shift_labels`."""
        if not self.compute_loss_func:
            return super().get_batch_samples(batches, *arguments)
        samples, items = super().get_batch_samples(map(_without_last_target, batches), *arguments)
        for sample in samples:
            sample.pop("shift_labels", None)
        return samples, items

    def save_model(self, output_dir: str | None = None, *arguments: Any, **keywords: Any) -> None:
        """The position goes first, so that no checkpoint is whole without it."""
        if self._position.state is not None and self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            os.makedirs(folder, exist_ok=True)
            with written_whole(folder / STATE_FILE, durable=True) as file:
                file.write(json.dumps(self._position.state).encode())
        super().save_model(output_dir, *arguments, **keywords)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if isinstance(inputs, Batch):
            self._packing.check_once(model, inputs)
        if self.compute_loss_func or not isinstance(inputs, Batch):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        # A step's batches hold equally many targets, so the mean of their means is exact.
        self.loss_is_scaled_for_ga = False
        if "shift_labels" in inputs:
            loss, outputs = self._causal_loss(model, inputs)
        else:
            if self.args.remove_unused_columns:
                inputs = {name: value for name, value in inputs.items() if self._takes(name)}
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        return (loss, outputs) if return_outputs else loss

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if given is None:
            raise UsageError("To evaluate, write: StreamTrainer(..., eval_stream=val)")
        if hasattr(given, "__len__") or isinstance(given, torch.utils.data.Dataset):
            return super().get_eval_dataloader(eval_dataset)
        return self._loader_from(self._eval_factory(given))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """`predict` takes what `evaluate` takes."""
        if callable(test_dataset) and not hasattr(test_dataset, "__getitem__"):
            return self.get_eval_dataloader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._scores = Scores()
        batches, compute_metrics = dataloader, self.compute_metrics
        if isinstance(dataloader, Loader) and compute_metrics and self.args.batch_eval_metrics:
            batches = _Lookahead(dataloader)
            # The Trainer asks accelerate which batch is the last, and that knows only its own loaders.
            self.compute_metrics = lambda result, **_: compute_metrics(
                result, compute_result=batches.is_at_last
            )
        try:
            output = super().evaluation_loop(
                batches, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self.compute_metrics = compute_metrics
        if isinstance(dataloader, Loader):
            output.metrics.update(
                Scores.joined(gather_object([self._scores])).metrics(metric_key_prefix)
            )
        return output

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        """The Trainer's own loss is a mean of means, which counts masked rows and filler."""
        if not isinstance(inputs, Batch):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        rows = len(next(iter(inputs.values()))) if inputs.pop("weight") else 0
        with torch.no_grad(), self.compute_loss_context_manager():
            if (targets := inputs.get("shift_labels")) is None:
                loss = self.compute_loss(model, self._prepare_inputs(inputs)).mean()
                self._scores.add(None, loss.item() * rows, rows)
                return None, None, None
            self._packing.check_once(model, inputs)
            losses, logits = target_losses(model, inputs)
        sums, counts = losses.sum(1).tolist(), (targets != IGNORED).sum(1).tolist()
        sources = (
            inputs.row_sources if isinstance(inputs, _ValidationInputs) else [None] * len(sums)
        )
        for score in zip(sources, sums, counts, strict=True):
            self._scores.add(*score)
        return (None, None, None) if prediction_loss_only else (None, logits, targets)

    def _loader_from(self, factory: Factory) -> Loader:
        return factory.loader(self._share, partial(_ModelLoader, self.args.device, self._packing))

    @property
    def _share(self) -> Share:
        """Processes that split one model or one sequence are next to each other, and read alike."""
        if self.get_sp_size() > 1:
            raise UsageError("StreamTrainer cannot feed sequence parallelism. Use cp_size instead.")
        together = self.get_tp_size() * self.get_cp_size()
        return Share(self.args.process_index // together, self.args.world_size // together)


class _ValidationInputs(Batch):
    row_sources: list[str]
    """An attribute, since every key goes to the model."""


class _ModelLoader(Loader):
    def __init__(self, device: torch.device, packing: Packing, stream: Stream) -> None:
        super().__init__(stream, device)
        self._packing = packing

    def convert(self, batch: Batch) -> Batch:
        tensors = super().convert(batch)
        if "tokens" not in tensors:
            return tensors
        inputs: dict[str, Any] = causal_inputs(tensors)
        if "position_ids" in tensors:
            inputs |= self._packing.keywords(tensors["position_ids"])
        if "mask" not in tensors:
            return tensors.holding(inputs)
        validation = _ValidationInputs.of(inputs, batch.info, batch.place)
        validation.row_sources = [batch.info.sources[source] for source in batch["source"].tolist()]
        return validation


class _Lookahead:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.is_at_last = False

    def __iter__(self) -> Iterator[Batch | None]:
        for batch, following in itertools.pairwise(itertools.chain(self._loader, [None])):
            self.is_at_last = following is None
            yield batch


class _Position(TrainerCallback):  # type: ignore[misc]
    """The stream's state as of the last optimizer step, while a training runs."""

    state: dict[str, Any] | None = None
    _loader: Loader | None = None

    def on_train_begin(self, *_: Any, train_dataloader: Loader, **__: Any) -> None:
        self._loader, self.state = train_dataloader, train_dataloader.state_dict()

    def on_optimizer_step(self, *_: Any, train_dataloader: Loader, **__: Any) -> None:
        """Not `on_step_end`, in which an earlier callback may save, as the one for SIGTERM does."""
        self.state = train_dataloader.state_dict()

    def close(self) -> None:
        if self._loader:
            self._loader.stream.close()
        self._loader = self.state = None


def _without_last_target(batch: Batch) -> Batch:
    """A function that shifts `labels` by itself has no target for the last input."""
    if "shift_labels" in batch:
        batch["shift_labels"] = batch["shift_labels"][:, :-1]
    return batch


def _weighted(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    def weighted(model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (isinstance(inputs, Batch) and "weight" in inputs):
            return compute_loss(model, inputs, *arguments, **keywords)
        inputs = inputs.holding(inputs)
        weight = inputs.pop("weight")
        result = compute_loss(model, inputs, *arguments, **keywords)
        return (result[0] * weight, *result[1:]) if isinstance(result, tuple) else result * weight

    return weighted


def _state_in(checkpoint: Path) -> dict[str, Any] | None:
    """None only if the checkpoint has taken no step, or is none at all, which the Trainer reports."""
    file, progress = checkpoint / STATE_FILE, checkpoint / "trainer_state.json"
    if file.exists():
        try:
            return dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as failure:
            raise StateError(f"{file} is damaged ({failure}). Use an earlier checkpoint.") from None
    if progress.exists() and (steps := json.loads(progress.read_bytes())["global_step"]):
        raise StateError(
            f"{checkpoint} has taken {steps:,} steps, and has no {STATE_FILE}, so a resume would read "
            "the data from its start again. If that is meant, load only the weights and call train() "
            f"with no checkpoint. Write: model = type(model).from_pretrained({str(checkpoint)!r})"
        )
    return None
