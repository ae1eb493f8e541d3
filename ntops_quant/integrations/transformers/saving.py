"""`save_pretrained` for a model with our layers: shard by shard, and whole or not at all.

transformers has no hook for that, and a part of a model can be converted without the knowledge of
the whole. So importing this wraps the method. Any other model goes straight to transformers'.
"""

import contextlib
import functools
import inspect
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import safetensors.torch
import torch
from huggingface_hub.serialization._base import parse_size_to_int
from transformers import PreTrainedModel
from transformers.modeling_utils import _add_variant

from ntops_quant.formats.registry import FORMATS
from ntops_quant.integrations.transformers import describing, keys, layers, report

Stream = Iterator[tuple[str, torch.Tensor]]

_STOCK = PreTrainedModel.save_pretrained
_POSITIONAL = list(inspect.signature(_STOCK).parameters)[2:]
_HUB = "token", "commit_message", "create_pr", "private"


@functools.wraps(_STOCK)
def save_pretrained(model: Any, save_directory: Any, *arguments: Any, **options: Any) -> None:
    options |= dict(zip(_POSITIONAL, arguments, strict=False))
    adapter_alone = getattr(model, "_hf_peft_config_loaded", False)

    if adapter_alone or not layers.ours(model) or describing.foreign_method(model):
        return _STOCK(model, save_directory, **options)

    if not options.get("is_main_process", True):
        return None

    folder, pushes = Path(save_directory), options.pop("push_to_hub", False)
    folder.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        _write(model, new := Path(scratch, "new"), options)
        _swap(folder, new, Path(scratch, "old"), options.get("variant"))

    if pushes:
        hub = {key: options[key] for key in (*_HUB, "max_shard_size") if key in options}
        model.push_to_hub(options.get("repo_id", folder.name), **hub)


PreTrainedModel.save_pretrained = save_pretrained


def _write(model: Any, folder: Path, options: dict[str, Any]) -> None:
    renames, given = options.get("save_original_format", True), options.get("state_dict")
    ours, saved = layers.ours(model), describing.describe(model, renames)
    prefixes = tuple(f"{name}." for name in ours)
    describing.declare(model, saved)

    if saved.warning:
        report.LOGGER.warning(saved.warning)

    # transformers writes the configurations and the plain tensors, whose fusions it undoes.
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(model, "hf_quantizer", None, create=True))

        for module in ours.values():
            stack.enter_context(mock.patch.object(module, "state_dict", lambda **_: None))

        plain = given and {key: t for key, t in given.items() if not key.startswith(prefixes)}
        _STOCK(model, folder, **options | {"state_dict": plain})

    if saved.guarded:
        settings = json.loads((file := folder / "config.json").read_bytes()) | describing.GUARD
        file.write_text(json.dumps(settings, indent=2) + "\n")

    if given:
        quantized: Any = ((key, t) for key, t in given.items() if key.startswith(prefixes))
    else:
        quantized = (entry for name, module in ours.items() for entry in _state(name, module))

    tensors = _tensors(model, list(folder.glob("*.safetensors*")), quantized, saved, renames)
    _write_shards(tensors, folder, options.get("max_shard_size", "50GB"), options.get("variant"))


def _state(name: str, module: Any) -> Any:
    if isinstance(module, layers.Unpacked):
        from accelerate.utils import align_module_device

        with align_module_device(module, "cpu"):
            module = module.packed()

    return module.state_dict(prefix=f"{name}.").items()


def _tensors(model: Any, files: list[Path], quantized: Stream, saved: Any, renames: bool) -> Stream:
    for file in sorted(files):
        if file.suffix == ".safetensors":
            yield from safetensors.torch.load_file(file).items()

        file.unlink()

    origin = describing.origin_of(model)
    stored_name = keys.saved_name(model) if renames else str

    for key, tensor in quantized:
        layer, _, last = key.rpartition(".")

        if saved.as_loaded and key in origin.spellings:
            stored_key, like, fmt = origin.spellings[key]
            yield stored_key, FORMATS[fmt].restore(stored_key, tensor, like)
        elif not (saved.as_loaded and last.endswith("_shape")):
            yield f"{stored_name(layer)}.{last}", tensor

    if origin:
        yield from (origin.kept | (origin.companions if saved.as_loaded else {})).items()


def _write_shards(tensors: Stream, folder: Path, limit: int | str, variant: str | None) -> None:
    """Only the shard that is being written is in memory."""
    limit = parse_size_to_int(limit) if isinstance(limit, str) else limit
    shard: dict[str, torch.Tensor] = {}
    places, count, size, total = {}, 0, 0, 0

    for key, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            safetensors.torch.save_file(shard, folder / f"{count}.part", {"format": "pt"})
            shard, count, size = {}, count + 1, 0

        shard[key], places[key] = tensor.cpu().contiguous(), count
        size, total = size + tensor.nbytes, total + tensor.nbytes

    safetensors.torch.save_file(shard, folder / f"{count}.part", {"format": "pt"})
    stem = _add_variant("model.safetensors", variant).removesuffix(".safetensors")
    ends = [f"-{i + 1:05}-of-{count + 1:05}" if count else "" for i in range(count + 1)]
    names = [f"{stem}{end}.safetensors" for end in ends]

    for number, name in enumerate(names):
        (folder / f"{number}.part").rename(folder / name)

    if count:
        files = {key: names[number] for key, number in sorted(places.items())}
        index = {"metadata": {"total_size": total}, "weight_map": files}
        name = _add_variant("model.safetensors.index.json", variant)
        (folder / name).write_text(json.dumps(index, indent=2) + "\n")


def _swap(folder: Path, new: Path, old: Path, variant: str | None) -> None:
    """Move the `new` files in, and earlier weights out. A failure moves everything back."""
    tag = re.escape(f".{variant}") if variant else ""
    stale = rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json"
    names, done = sorted(file.name for file in new.iterdir()), []
    leaving = [f.name for f in folder.iterdir() if f.name in names or re.fullmatch(stale, f.name)]
    moves = [(folder / n, old / n) for n in leaving] + [(new / n, folder / n) for n in names]
    old.mkdir()

    try:
        for source, target in moves:
            source.rename(target)
            done.append((target, source))
    except BaseException:
        for target, source in reversed(done):
            target.rename(source)

        raise
