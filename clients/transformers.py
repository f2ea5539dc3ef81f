"""transformers: a `Trainer` that reads streams. Needs the `transformers` extra.

One rule makes every target of an optimizer step count equally. Whatever `compute_loss` returns is taken
as the mean over one batch. That mean is multiplied by the batch's weight, and then averaged over the
step's batches and ranks. `num_items_in_batch` counts the targets of that one batch, so a sum that is
divided by it is such a mean too.
"""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    DefaultDataCollator,
    default_data_collator,
)
from transformers.trainer_utils import get_last_checkpoint

from shardfeed.clients._training.evaluation import StreamEvaluator
from shardfeed.clients._training.factory import (
    EvaluationStreams,
    LoaderFactory,
    StreamFactory,
    checked_names,
)
from shardfeed.clients._training.losses import (
    CausalLoss,
    ModelLoader,
    count_targets,
    give_a_target,
    keyword_checker,
)
from shardfeed.clients._training.packing import Packing
from shardfeed.clients._training.progress import (
    StreamProgress,
    read_stream_state,
    write_stream_state,
)
from shardfeed.clients.accumulation import weigh_step
from shardfeed.clients.batch import Batch
from shardfeed.clients.launch import require_joined
from shardfeed.clients.torch import Loader
from shardfeed.protocol.errors import UsageError
from shardfeed.protocol.streams.state import Allow, checked_allow
from shardfeed.protocol.streams.world import World

_OWN_ITEMS = "num_items_in_batch"
_PADDING_COLLATORS = (
    DefaultDataCollator,
    DataCollatorWithPadding,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
)


class StreamTrainer(StreamEvaluator):
    """A `Trainer` that reads streams in place of datasets.

    `train_stream` and `eval_stream` are called with `rank=` and `world_size=` to open the streams.
    `eval_stream` may be a dict of such functions, each of which is evaluated under its name.
    Each checkpoint holds the position after its last optimizer step, and a resume seeks there.
    `allow` names the settings of `train_stream` that may differ from the checkpoint's.
    """

    loss_is_scaled_for_ga: bool | None = False

    def __init__(
        self,
        *arguments: Any,
        train_stream: StreamFactory | None = None,
        eval_stream: EvaluationStreams | None = None,
        allow: Allow = (),
        **keywords: Any,
    ) -> None:
        self._train_stream, self._allow = None, checked_allow(allow)
        if train_stream is not None:
            self._train_stream = LoaderFactory(train_stream, "train_stream", trains=True)
        functions = []
        if eval_stream is not None:
            if keywords.get("eval_dataset") is not None:
                raise UsageError("StreamTrainer takes eval_stream in place of eval_dataset.")
            keywords["eval_dataset"], functions = eval_stream, [eval_stream]
            if isinstance(eval_stream, Mapping):
                keywords["eval_dataset"] = checked_names(eval_stream, "eval_stream")
                functions = list(eval_stream.values())
        super().__init__(*arguments, **keywords)
        for function in functions:
            self._eval_factory(function)
        if self.train_dataset is not None:
            raise UsageError("StreamTrainer takes train_stream in place of train_dataset.")
        if functions or self.eval_dataset is None:
            _require_plain_collator(self.data_collator)
        self._progress = StreamProgress()
        self.callback_handler.callbacks.insert(0, self._progress)
        self._resumed_state: dict[str, Any] | None = None
        self._step_length = 1
        """The number of batches in the current optimizer step."""
        self._samples: int | None = None
        """The number of samples in the current batch, if it is a calibration batch."""
        self._adapt_to(self.model)
        self._unweighted_loss = self.compute_loss
        # Wrapping the bound method means that a subclass's own loss is weighted too.
        self.compute_loss = self._weighted_loss  # type: ignore[method-assign]

    def call_model_init(self, *arguments: Any, **keywords: Any) -> Any:
        model = super().call_model_init(*arguments, **keywords)
        self._adapt_to(model)
        return model

    def _adapt_to(self, model: Any) -> None:
        self._takes = keyword_checker(model)
        self._packing = Packing(model, self._takes)
        self._causal_loss = CausalLoss(self._takes, self.args.label_smoothing_factor)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if self.args.max_steps <= 0:
            raise UsageError(
                "A stream has no length, since data may land during the run, so the Trainer needs "
                "max_steps. Write: TrainingArguments(..., max_steps=10_000)"
            )
        if self.args.auto_find_batch_size:
            raise UsageError(
                "auto_find_batch_size cannot change the batch size of a stream. Leave it out. To need "
                "less memory, lower the stream's batch size and raise gradient_accumulation_steps."
            )
        remedy = (
            "Start them with torchrun, and with no GPU write: TrainingArguments(..., use_cpu=True)"
        )
        require_joined(self.args.world_size, "the Trainer", remedy)
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        self._resumed_state = read_stream_state(Path(folder)) if folder else None
        try:
            return super().train(folder or resume_from_checkpoint, *arguments, **keywords)
        finally:
            self._progress.close()

    def get_train_dataloader(self) -> Loader:
        if self._train_stream is None:
            raise UsageError("To train, write: StreamTrainer(..., train_stream=train)")
        self._open_eval_streams()
        loader = self._loader_from(self._train_stream)
        if self._resumed_state is not None:
            loader.load_state_dict(self._resumed_state, self._allow)
        return loader

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        """Return the loader unchanged. It already stands at the checkpoint, so no batch need be skipped."""
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, *_: Any) -> Any:
        """Read and weigh the batches of one optimizer step. Return them with their `num_items_in_batch`."""
        is_wanted = self.state.global_step < self.args.max_steps
        batches = list(itertools.islice(epoch_iterator, num_batches if is_wanted else 0))
        if not batches:
            self.control.should_training_stop = True
            if is_wanted:
                self._progress.end_with_stream(self.args, self.state, self.control)
            return [], None
        stream = self._progress.stream
        rows = sum(map(stream.step_rows, batches))
        weigh_step(batches, rows, len(batches), stream.options.world.size)
        self._progress.begin_step(batches[-1].info, rows)
        self.loss_is_scaled_for_ga = bool(self.loss_is_scaled_for_ga)
        self._step_length = len(batches)
        self._check_packing(batches[0])
        return batches, self._prepare_targets(batches) if "shift_labels" in batches[0] else None

    def _check_packing(self, batch: Batch) -> None:
        """Check that the model keeps documents apart, if such a check is due.

        The evaluation streams are checked now too, since a refusal at an evaluation would lose steps.
        """
        has_own_loss = type(self).compute_loss is not StreamTrainer.compute_loss
        own_loss = self._unweighted_loss if has_own_loss else None
        self._packing.check_for_training(self.model_wrapped, batch, own_loss)
        for packed in self._packed_batches:
            self._packing.check_for_evaluation(self.model_wrapped, packed)
        self._packing.steps += any(group["lr"] != 0 for group in self.optimizer.param_groups)

    def _prepare_targets(self, batches: list[Batch]) -> Any:
        """Fit the batches' targets to the model or the loss function, and return `num_items_in_batch`.

        That is what a sum over one batch's targets must be divided by. The Trainer passes one number for
        the whole step, so each packed batch carries its own, which `_weighted_loss` puts in its place.
        """
        for batch in batches:
            is_packed = bool(batch.position and batch.position.totals)
            if is_packed and not batch.info.weight:
                give_a_target(batch)
            targets = batch["shift_labels"]
            if self.compute_loss_func:
                del batch["shift_labels"]
            else:
                self._causal_loss.align_targets(self.model_wrapped, batch)
            # A function that shifts `labels` by itself has no target for the last input.
            counted = targets[:, :-1] if self.compute_loss_func else targets
            items = count_targets(counted).clamp(min=1)
            if self.loss_is_scaled_for_ga:  # a subclass has told the Trainer not to divide
                items = items * len(batches)
            items = items / self.get_cp_size()
            if is_packed:
                batch[_OWN_ITEMS] = items
        return items

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if not isinstance(inputs, Batch):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if "shift_labels" in inputs and not self.compute_loss_func:
            loss, outputs = self._causal_loss(model, inputs)
            if num_items_in_batch is not None:
                loss = loss * (count_targets(inputs["shift_labels"]) / num_items_in_batch).to(
                    loss.device
                )
            return (loss, outputs) if return_outputs else loss
        share = 1.0
        if self._samples is not None and num_items_in_batch is not None:
            share, num_items_in_batch = self._samples / float(num_items_in_batch), None
        if self.args.remove_unused_columns and "labels" not in inputs:
            inputs = {name: value for name, value in inputs.items() if self._takes(name)}
        loss, outputs = self._loss_and_outputs(model, inputs, num_items_in_batch)
        return (loss * share, outputs) if return_outputs else loss * share

    def _loss_and_outputs(self, model: Any, inputs: dict[str, Any], items: Any) -> Any:
        """Return the loss and the model's outputs. The loss is `compute_loss_func`'s, if there is one."""
        if not self.compute_loss_func:
            return super().compute_loss(model, inputs, return_outputs=True)
        labels = inputs.pop("labels", None)
        outputs = model(**inputs)
        return self.compute_loss_func(outputs, labels, num_items_in_batch=items), outputs

    def _weighted_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call the class's `compute_loss`, and multiply the loss by the batch's weight."""
        if not (isinstance(inputs, Batch) and "weight" in inputs):
            return self._unweighted_loss(model, inputs, *arguments, **keywords)
        inputs = inputs.holding(inputs)
        weight = inputs.pop("weight")
        if _OWN_ITEMS in inputs:
            keywords["num_items_in_batch"] = inputs.pop(_OWN_ITEMS)
        self._samples = None if "input_ids" in inputs else len(next(iter(inputs.values())))
        if self.loss_is_scaled_for_ga and self._samples:
            # Count each of the step's batches as of this size, since the weight makes up the difference.
            samples = self._samples * self._step_length
            keywords["num_items_in_batch"] = torch.tensor(samples, device=weight.device)
        # A subclass reads this to learn whether `num_items_in_batch` counts the other ranks too.
        counted_all = self.args.average_tokens_across_devices
        self.args.average_tokens_across_devices = False
        try:
            result = self._unweighted_loss(model, inputs, *arguments, **keywords)
        finally:
            self.args.average_tokens_across_devices = counted_all
        return (result[0] * weight, *result[1:]) if isinstance(result, tuple) else result * weight

    def save_model(self, output_dir: str | None = None, *arguments: Any, **keywords: Any) -> None:
        """Save the stream's state and then the model, so that no complete checkpoint lacks the state."""
        if self._progress.state is not None and self.args.should_save:
            write_stream_state(Path(output_dir or self.args.output_dir), self._progress.state)
        super().save_model(output_dir, *arguments, **keywords)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        """Log, with the samples a second corrected. The Trainer goes by `per_device_train_batch_size`."""
        if "train_samples_per_second" in logs and (runtime := logs.get("train_runtime")):
            logs["train_samples_per_second"] = round(self._progress.rows / runtime, 3)
        super().log(logs, *arguments, **keywords)

    def _loader_from(self, factory: LoaderFactory) -> Loader:
        # The packing is looked up for each batch, since `model_init` may replace the model.
        wrap = partial(ModelLoader, self.args.device, lambda ids: self._packing.keywords(ids))
        return factory.loader(self._world, wrap)

    @property
    def _world(self) -> World:
        """The data-parallel rank and size. Processes that read the same batches have adjacent indices."""
        if self.get_sp_size() > 1:
            raise UsageError("StreamTrainer cannot feed sequence parallelism. Use cp_size instead.")
        alike = self._processes_per_rank
        return World(self.args.process_index // alike, self.args.world_size // alike)


def _require_plain_collator(collator: Any) -> None:
    """Refuse a collator that would change the batches, since none is ever called on a stream.

    One that only pads, or copies the inputs to `labels`, would have nothing to do. A subclass of one may
    do anything, such as masking prompts.
    """
    if not (
        collator is default_data_collator
        or type(collator) in _PADDING_COLLATORS
        or (type(collator) is DataCollatorForLanguageModeling and not collator.mlm)
    ):
        raise UsageError(
            "A stream gives whole batches, so StreamTrainer would never call data_collator. Leave it "
            "out. To change the inputs, do so in a compute_loss of your own."
        )
