"""The half of `StreamTrainer` that evaluates streams."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import EvalPrediction, Trainer

from shardfeed.clients._training.factory import Factory
from shardfeed.clients._training.inputs import ValidationInputs
from shardfeed.clients._training.losses import IGNORED, target_losses
from shardfeed.clients._training.packing import Packing
from shardfeed.clients._training.scores import Scores
from shardfeed.clients.batch import Batch
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import UsageError


class StreamEvaluator(Trainer):  # type: ignore[misc]
    """A `Trainer` that takes a function that opens a stream wherever it takes a dataset to evaluate."""

    compute_metrics: Any
    _packing: Packing

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._eval_factories: list[tuple[Any, Factory]] = []
        self._packed_batches: list[Batch] = []
        """A batch in the shape of each evaluation stream that has `documents=True`."""
        self._pass: _Pass | None = None
        """The evaluation of a stream that runs, or that has run and whose rates are yet to be set."""

    def _loader_from(self, factory: Factory) -> Loader:
        raise NotImplementedError

    @property
    def _readers_alike(self) -> int:
        """How many processes split one model or one sequence, and so read the same batches."""
        return int(self.get_tp_size() * self.get_cp_size())

    def _eval_factory(self, function: Any) -> Factory:
        for known, factory in self._eval_factories:
            if known == function:
                return factory
        factory = Factory(function, "eval_stream", trains=False)
        self._eval_factories.append((function, factory))
        return factory

    def _open_eval_streams(self) -> None:
        """Opening connects to nothing, and refuses a wrong stream before the first step."""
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
            if settings.get("documents"):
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
        """`predict` takes what `evaluate` takes."""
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
            self._pass = None
            return super().evaluation_loop(dataloader, *options)
        self._pass = this = _Pass(dataloader, metric_key_prefix)
        compute_metrics = self.compute_metrics
        self.compute_metrics = compute_metrics and this.completing(compute_metrics)
        try:
            output = super().evaluation_loop(this, *options)
        finally:
            self.compute_metrics = compute_metrics
        this.scores = Scores.joined(gather_object([this.scores]))
        output.metrics.update(this.scores.metrics(metric_key_prefix))
        return output._replace(num_samples=this.scores.rows // self._readers_alike)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        """The Trainer's own loss is a mean of means, which counts masked rows and filler."""
        if not isinstance(inputs, Batch):
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        scores = self._pass.scores if self._pass else Scores()
        rows = len(next(iter(inputs.values()))) if inputs.pop("weight") else 0
        if not self._pass or self._pass.steps == 1:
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
        if self._pass and "loss" in self.args.include_for_metrics:
            self._pass.row_losses.append(self.accelerator.gather(sums / counts.clamp(min=1)))
        return None, logits.contiguous(), targets

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        output = super().predict(*arguments, **keywords)
        self._count_steps_in(output.metrics)
        return output

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        self._count_steps_in(logs)
        super().log(logs, *arguments, **keywords)

    def _count_steps_in(self, metrics: dict[str, float]) -> None:
        """The Trainer works an evaluation's steps out from `per_device_eval_batch_size`."""
        if self._pass and (runtime := metrics.get(f"{self._pass.prefix}_runtime")):
            metrics[f"{self._pass.prefix}_steps_per_second"] = round(self._pass.steps / runtime, 3)
            self._pass = None


class _Pass:
    """The batches of one evaluation, and what is noted of them."""

    def __init__(self, loader: Loader, prefix: str) -> None:
        self._loader, self.prefix = loader, prefix
        self.scores, self.steps = Scores(), 0
        self.row_losses: list[torch.Tensor] = []
        """The mean loss of each row that `compute_metrics` has yet to see, if it asks for them."""
        self._is_at_last = False

    def __iter__(self) -> Iterator[Batch | None]:
        for batch, following in itertools.pairwise(itertools.chain(self._loader, [None])):
            self._is_at_last = following is None
            self.steps += 1
            yield batch

    def completing(self, compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
        """`compute_metrics`, given what the Trainer knows only of its own loaders."""

        def completed(result: EvalPrediction, **by_batch: bool) -> Any:
            if self.row_losses:
                rows, self.row_losses = torch.cat(self.row_losses), []
                losses = rows if by_batch else rows.cpu().numpy()
                result = EvalPrediction(result.predictions, result.label_ids, result.inputs, losses)
            if by_batch:
                return compute_metrics(result, compute_result=self._is_at_last)
            return compute_metrics(result)

        return completed


def _is_dataset(given: Any) -> bool:
    return hasattr(given, "__len__") or isinstance(given, torch.utils.data.Dataset)
