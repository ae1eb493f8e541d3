"""What the packed 4-bit weights have in common as modules."""

from typing import Any, ClassVar

import torch


class PackedWeight(torch.nn.Module):
    """The buffers have the kernel's layout, and the `state_dict` has the checkpoint's."""

    _ENTRIES: ClassVar[tuple[str, ...]]  # The checkpoint's tensors, with the optional ones last.

    words: torch.Tensor

    @property
    def device(self) -> torch.device:
        return self.words.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.buffers())

    def _unpacked(self) -> tuple[torch.Tensor | None, ...]:
        raise NotImplementedError

    def _required(self) -> tuple[str, ...]:
        return self._ENTRIES

    def _load(self, tensors: list[torch.Tensor], prefix: str, assign: bool) -> str | None:
        """Pack a checkpoint's tensors and `_take` them, or return why they do not fit."""
        raise NotImplementedError

    def _take(self, loaded: "PackedWeight", assign: bool) -> None:
        # Copying in place keeps captured graphs pointing at the weights.
        for name, tensor in loaded.named_buffers():
            setattr(self, name, tensor if assign else getattr(self, name).copy_(tensor))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, tensor in zip(self._ENTRIES, self._unpacked(), strict=True):
            if tensor is not None:
                destination[prefix + name] = tensor

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys = [prefix + name for name in self._ENTRIES]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]

        if missing := [key for key in keys[: len(self._required())] if key not in state_dict]:
            missing_keys += missing

            return

        assign = local_metadata.get("assign_to_params_buffers", False)
        device = state_dict[keys[0]].device if assign else self.device
        given = [state_dict[key].to(device) for key in keys if key in state_dict]

        if error := self._load(given, prefix, assign):
            error_msgs.append(error)
