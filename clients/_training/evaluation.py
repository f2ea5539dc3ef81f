"""The half of `StreamTrainer` that evaluates streams.

The Trainer's own evaluation loss is a mean of each batch's mean, which counts masked rows and filler
batches. Here the losses are summed by source over all batches and ranks, and divided once.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import EvalPrediction, Trainer

from shardfeed.clients._training.factory import LoaderFactory
from shardfeed.clients._training.losses import IGNORED, ValidationInputs, target_losses
from shardfeed.clients._training.packing import Packing
from shardfeed.clients.batch import Batch
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.text import distinct_labels


class StreamEvaluator(Trainer):  # type: ignore[misc]
    """A `Trainer` that takes a function that opens a stream wherever it takes a dataset to evaluate."""

    compute_metrics: Any
    _packing: Packing

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._eval_factories: list[tuple[Any, LoaderFactory]] = []
        self._packed_batches: list[Batch] = []
        """For each evaluation stream with `position_ids`, a batch of its shape, to model probes on."""
        self._evaluation: _Evaluation | None = None
        """The evaluation that is running, or that has ended and whose step rate is yet to be corrected."""

    def _loader_from(self, factory: LoaderFactory) -> Loader:
        raise NotImplementedError

    @property
    def _processes_per_rank(self) -> int:
        """The number of processes that split one model or one sequence, and so read the same batches."""
        return int(self.get_tp_size() * self.get_cp_size())

    def _eval_factory(self, function: Any) -> LoaderFactory:
        """Return the factory for a function. It is made once, so that its stream is opened once."""
        for known, factory in self._eval_factories:
            if known == function:
                return factory
        factory = LoaderFactory(function, "eval_stream", trains=False)
        self._eval_factories.append((function, factory))
        return factory

    def _open_eval_streams(self) -> None:
        """Open each evaluation stream, to refuse a wrong one before the first step. This does no I/O."""
        given, self._packed_batches = self.eval_dataset, []
        for one in given.values() if isinstance(given, Mapping) else [given]:
            if _is_dataset(one):
                continue
            try:
                settings = self.get_eval_dataloader(one).stream.settings.to_plain()
            except UsageError:
                if self.args.eval_strategy != "no":
                    raise
                continue
            if settings.get("documents") or settings.get("pack"):
                shape = settings["batch_size"], settings["seq_len"]
                positions = torch.zeros(shape, dtype=torch.long, device=self.args.device)
                self._packed_batches.append(Batch(position_ids=positions))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if given is None:
            raise UsageError("To evaluate, write: StreamTrainer(..., eval_stream=val)")
        if _is_dataset(given):
            return super().get_eval_dataloader(eval_dataset)
        loader = self._loader_from(self._eval_factory(given))
        if loader.stream.settings.kind == "calibration" and (
            "inputs" in self.args.include_for_metrics
        ):
            raise UsageError(
                'include_for_metrics has "inputs", but calibration batches have no input_ids and do '
                "not reach compute_metrics. Leave include_for_metrics out."
            )
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the loader for `predict`, which takes the same streams as `evaluate`."""
        if _is_dataset(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self.get_eval_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        options = description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Loader):
            self._evaluation = None
            return super().evaluation_loop(dataloader, *options)
        self._evaluation = evaluation = _Evaluation(dataloader, metric_key_prefix)
        compute_metrics = self.compute_metrics
        self.compute_metrics = compute_metrics and evaluation.wrap_metrics(compute_metrics)
        try:
            output = super().evaluation_loop(evaluation, *options)
        finally:
            self.compute_metrics = compute_metrics
        evaluation.scores = _Scores.joined(gather_object([evaluation.scores]))
        output.metrics.update(evaluation.scores.metrics(metric_key_prefix))
        return output._replace(num_samples=evaluation.scores.rows // self._processes_per_rank)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        """Add one batch's losses to the evaluation's sums. Give the Trainer no loss to average."""
        if not isinstance(inputs, Batch):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        scores = self._evaluation.scores if self._evaluation else _Scores()
        rows = len(next(iter(inputs.values()))) if inputs.pop("weight") else 0
        if not self._evaluation or self._evaluation.steps == 1:
            self._packing.check_for_evaluation(model, inputs)
        with torch.no_grad(), self.compute_loss_context_manager():
            if (targets := inputs.get("shift_labels")) is None:
                loss = self.compute_loss(model, self._prepare_inputs(inputs)).mean()
                scores.add(None, loss.item() * rows, rows)
                scores.rows += rows
                return None, None, None
            losses, logits = target_losses(model, inputs)
        sums, counts = losses.sum(1), (targets != IGNORED).sum(1).to(losses.device)
        sources = inputs.row_sources if isinstance(inputs, ValidationInputs) else [None] * len(sums)
        for score in zip(sources, sums.tolist(), counts.tolist(), strict=True):
            scores.add(*score)
        scores.rows += int(counts.count_nonzero())
        if prediction_loss_only:
            return None, None, None
        if self._evaluation and "loss" in self.args.include_for_metrics:
            self._evaluation.row_losses.append(self.accelerator.gather(sums / counts.clamp(min=1)))
        return None, logits.contiguous(), targets

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        output = super().predict(*arguments, **keywords)
        self._correct_step_rate(output.metrics)
        return output

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        self._correct_step_rate(logs)
        super().log(logs, *arguments, **keywords)

    def _correct_step_rate(self, metrics: dict[str, float]) -> None:
        """Correct the steps a second, which the Trainer derives from `per_device_eval_batch_size`."""
        if self._evaluation and (runtime := metrics.get(f"{self._evaluation.prefix}_runtime")):
            metrics[f"{self._evaluation.prefix}_steps_per_second"] = round(
                self._evaluation.steps / runtime, 3
            )
            self._evaluation = None


class _Scores:
    """An evaluation's losses by source, kept as sums so that batches and ranks can be added up."""

    def __init__(self) -> None:
        self._losses: dict[str | None, float] = {}
        self._counts: Counter[str | None] = Counter()
        self.rows = 0
        """The number of rows that had something to score."""

    def add(self, source: str | None, loss: float, count: int) -> None:
        """Add `loss`, which is a sum over `count` targets or rows."""
        if count:
            self._losses[source] = self._losses.get(source, 0.0) + loss
            self._counts[source] += count

    @classmethod
    def joined(cls, ranks: Iterable["_Scores"]) -> "_Scores":
        whole = cls()
        for rank in ranks:
            whole.rows += rank.rows
            for source, loss in rank._losses.items():
                whole.add(source, loss, rank._counts[source])
        return whole

    def metrics(self, prefix: str) -> dict[str, float]:
        """Return the mean loss and each source's, named as the Trainer names several sets' losses."""
        labels = distinct_labels(sorted(filter(None, self._losses)))
        mean = sum(self._losses.values()) / (self._counts.total() or math.nan)  # all may be masked
        return {f"{prefix}_loss": mean} | {
            f"{prefix}_{label}_loss": self._losses[source] / self._counts[source]
            for source, label in labels.items()
        }


class _Evaluation:
    """One evaluation of a stream. It yields the batches, and holds what has been measured on them."""

    def __init__(self, loader: Loader, prefix: str) -> None:
        self._loader, self.prefix = loader, prefix
        self.scores, self.steps = _Scores(), 0
        self.row_losses: list[torch.Tensor] = []
        """The mean loss of each row that `compute_metrics` has yet to see, if it asks for them."""
        self._is_at_last = False

    def __iter__(self) -> Iterator[Batch | None]:
        for batch, following in itertools.pairwise(itertools.chain(self._loader, [None])):
            self._is_at_last = following is None
            self.steps += 1
            yield batch

    def wrap_metrics(self, compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `compute_metrics` so that it gets each row's loss, and learns which batch is the last.

        The Trainer can supply these only for its own loaders.
        """

        def wrapped(result: EvalPrediction, **by_batch: bool) -> Any:
            if self.row_losses:
                rows, self.row_losses = torch.cat(self.row_losses), []
                losses = rows if by_batch else rows.cpu().numpy()
                result = EvalPrediction(result.predictions, result.label_ids, result.inputs, losses)
            if by_batch:
                return compute_metrics(result, compute_result=self._is_at_last)
            return compute_metrics(result)

        return wrapped


def _is_dataset(given: Any) -> bool:
    return hasattr(given, "__len__") or isinstance(given, torch.utils.data.Dataset)
