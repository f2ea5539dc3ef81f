"""How `StreamTrainer` has a model keep a row's documents apart, and checks that it does."""

from collections.abc import Callable
from typing import Any

import torch

from shardfeed.clients.documents import cu_seqlens
from shardfeed.clients.log import warn
from shardfeed.clients.losses import logits_in
from shardfeed.protocol.errors import UsageError

_PROBE_POSITIONS = 0, 1, 2, 0, 1, 2
_ROUNDINGS = 8
"""How many of its smallest steps a logit may move by, when only the order of sums has changed."""


class Packing:
    def __init__(self, model: Any, takes: Callable[[str], bool]) -> None:
        self._config, self._takes = getattr(model, "config", None), takes
        self._is_checked = self._config is None  # a model of one's own has its own way

    def keywords(self, position_ids: torch.Tensor) -> dict[str, Any]:
        """transformers goes by `position_ids` only with no `attention_mask` and no cache."""
        if not self._takes("position_ids"):
            raise UsageError(
                "The stream has documents=True, and the model's forward takes no position_ids, so it "
                "cannot keep documents apart. Add that parameter, or leave documents=True out."
            )
        keywords: dict[str, Any] = {"position_ids": position_ids}
        if self._takes("use_cache"):
            keywords["use_cache"] = False
        if "flash" in str(getattr(self._config, "_attn_implementation", "")):
            bounds = torch.from_numpy(cu_seqlens(keywords))
            longest, bounds = int(bounds.diff().max()), bounds.to(position_ids.device)
            keywords |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            keywords |= {"max_length_q": longest, "max_length_k": longest}
        return keywords

    def check_once(self, model: Any, inputs: dict[str, Any]) -> None:
        """Many models take `position_ids`, and some still let one document see the last."""
        if self._is_checked or "position_ids" not in inputs:
            return
        self._is_checked, was_training = True, model.training
        positions = inputs["position_ids"].new_tensor([_PROBE_POSITIONS])
        with torch.no_grad():
            model.eval()
            before = self._logits_of_second_document(model, positions, [1, 2, 3, 4, 5, 6])
            after = self._logits_of_second_document(model, positions, [7, 8, 9, 4, 5, 6])
            model.train(was_training)
        tolerance = _ROUNDINGS * torch.finfo(before.dtype).eps * before.abs().max()
        if (before - after).abs().max() > tolerance:
            warn(
                "documents=True does not keep this model's documents apart: changing one changed the "
                "next one's logits. Use a model that masks attention by position_ids, as Llama does."
            )

    def _logits_of_second_document(
        self, model: Any, positions: torch.Tensor, ids: list[int]
    ) -> torch.Tensor:
        outputs = model(input_ids=positions.new_tensor([ids]), **self.keywords(positions))
        return logits_in(outputs)[0, 3:]
