"""The second form of `into`: a model, or anything else with `state_dict` and `load_state_dict`.

`load_state_dict` always runs, so extra state, quantized layers and hooks get their due. To spare
memory, the library first writes those tensors that torch would do nothing with but copy, and hands
`load_state_dict` the model's own tensors in their place. Copying a tensor to itself does nothing.

That is right only where no code of the user's sees the state dict on its way to the tensor. Such
code may rename an entry, keep it, or mix it with the old weights. So it gets tensors of its own,
and finds the old weights still there.
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import torch

from asyncobj._codec import shards, writing
from asyncobj._codec.containers import Place, is_container, leaves_of, name_of, with_leaves
from asyncobj._codec.placing import Placed, no_memory_error
from asyncobj._compat import devices, torch_private


def is_model(into: object) -> bool:
    # A TensorDict has these methods too, but what is sent for it is another TensorDict.
    if is_container(into) and not isinstance(into, torch.nn.Module):
        return False
    return all(callable(getattr(into, name, None)) for name in ("state_dict", "load_state_dict"))


class _Entries:
    """What `load_state_dict` does with each key, as far as that is known without running it."""

    def __init__(self, model: object) -> None:
        self.copied: dict[str, torch.Tensor] = {}  # It copies these entries to these tensors.
        self._extra_states: set[str] = set()
        self._optional: set[str] = set()
        self._custom_prefixes: set[str] = set()  # The user's code decides about these keys.
        self._custom_tensors: set[int] = set()  # The ids of the tensors that this code may use.
        self._may_forgive = False  # Whether a hook may accept missing and unexpected keys.
        if torch_private.has_standard_load_state_dict(model):
            assert isinstance(model, torch.nn.Module)
            self._add(model, "")
        else:
            self._custom_prefixes.add("")

    def may_write(self, tensor: torch.Tensor) -> bool:
        """Return whether the library may write one of the `copied` tensors ahead of torch."""
        return id(tensor) not in self._custom_tensors and writing.is_plain(shards.local(tensor))

    def check_keys(self, state: Mapping[Any, object]) -> None:
        if self._may_forgive:
            return
        expected = self.copied.keys() | self._extra_states
        missing = sorted(expected - self._optional - state.keys())
        if missing:
            raise ValueError(f"nothing has come for {_name_first(missing)}")
        unexpected = [key for key in state if key not in expected and not self._is_custom(key)]
        if unexpected:
            raise ValueError(f"the model has no entry for what came as {_name_first(unexpected)}")

    def _is_custom(self, key: object) -> bool:
        prefix = ""
        for step in str(key).split("."):
            if prefix in self._custom_prefixes:
                return True
            prefix += f"{step}."
        return False

    def _add(self, module: torch.nn.Module, prefix: str) -> None:
        loading = torch_private.loading_of(module)
        if loading.is_custom:
            self._custom_prefixes.add(prefix)
            self._custom_tensors.update(map(id, [*module.parameters(), *module.buffers()]))
            inner = map(torch_private.loading_of, module.modules())
            self._may_forgive |= any(each.has_post_hooks for each in inner)
            return
        self._may_forgive |= loading.has_post_hooks
        self.copied.update({prefix + name: tensor for name, tensor in loading.tensors.items()})
        self._optional.update(prefix + name for name in loading.optional)
        if loading.has_extra_state:
            self._extra_states.add(prefix + torch_private.EXTRA_STATE_KEY)
        for name, child in loading.children.items():
            self._add(child, f"{prefix}{name}.")


class Model:
    def __init__(self, model: Any, sent: object = None) -> None:
        """`sent` is the object itself, if this rank sent it and its tensors still hold that."""
        self._model = model
        self._sent = dict(sent) if isinstance(sent, Mapping) else {}

    def prepare(self) -> Collection[Place]:
        # This comes first because FSDP2 puts the shards back in place of gathered parameters here.
        self._own = _tensors_of(self._model.state_dict())
        self._entries = entries = _Entries(self._model)
        self._in_place = {
            (key,): tensor for key, tensor in entries.copied.items() if entries.may_write(tensor)
        }
        sharded = [place for place, tensor in self._own.items() if shards.is_dtensor(tensor)]
        return {*self._in_place, *sharded}

    def load(self, obj: object, borrowed: writing.Borrowed | None) -> Placed:
        sources = _tensors_of(obj)
        self._check(obj)
        copies: list[writing.Copy] = []
        targets: dict[Place, torch.Tensor] = {}
        for place, source in sources.items():
            target = self._target_for(place, source)
            if target is None:
                continue
            targets[place] = target
            if not (place in self._in_place and _is_same(target, self._sent.get(place[0]))):
                copies += writing.plan(target, source, name_of(place), may_split=True)
        state = with_leaves(obj, targets)
        writing.run(copies, borrowed)
        return Placed(state, self._load_state_dict(state, sources))

    def _check(self, state: object) -> None:
        """Refuse what torch is known to refuse, which it would do only after writing the rest."""
        if not isinstance(state, Mapping):
            if torch_private.has_standard_load_state_dict(self._model):
                raise ValueError(f"into is a model, but a {type(state).__name__} has come for it")
            return
        self._entries.check_keys(state)
        for key, target in self._entries.copied.items():
            if key not in state:
                continue
            name = name_of((key,))
            if not isinstance(state[key], torch.Tensor):
                raise ValueError(f"{name} is a tensor, but none has come for that place")
            writing.check_shape(target, state[key], name)
            if not torch_private.has_data(target):
                raise no_memory_error(name)

    def _target_for(self, place: Place, source: torch.Tensor) -> torch.Tensor | None:
        """Return what `load_state_dict` gets in place of `source`, or None if it gets that."""
        if place in self._in_place:
            return self._in_place[place].detach()
        own = self._own.get(place)
        if not (shards.is_dtensor(own) or shards.is_dtensor(source)):
            return None
        if own is None:
            raise ValueError(
                f"a DTensor has come for {name_of(place)}, where this rank has no tensor. "
                f"{shards.ADVICE}."
            )
        if not torch_private.has_data(own):
            raise no_memory_error(name_of(place))
        # This has the model's own placements, so that copying it makes no collective.
        return torch.empty_like(own, dtype=source.dtype)

    def _load_state_dict(
        self, state: object, sources: Mapping[Place, torch.Tensor]
    ) -> set[torch.device]:
        """Return the model's devices."""
        with contextlib.ExitStack() as modes:
            # A model that was made in inference mode can be written only in that mode.
            if any(tensor.is_inference() for tensor in self._own.values()):
                modes.enter_context(torch.inference_mode())
            self._model.load_state_dict(state)
        used = {tensor.device for tensor in self._own.values()}
        for device in used:  # The next call may write from another stream.
            devices.finish_queued_work(device)
        # Torch only warns when it drops a tensor for lack of memory. But the user's own loading
        # code may supply the memory, so for that code it shows only now.
        if torch.device("meta") in used:
            for place, tensor in _tensors_of(self._model.state_dict()).items():
                if tensor.is_meta and place in sources and not sources[place].is_meta:
                    raise no_memory_error(name_of(place))
        return used


def _tensors_of(state: object) -> dict[Place, torch.Tensor]:
    """A lazy module's parameters are left out, since nothing can be asked of them yet."""
    return {
        place: leaf
        for place, leaf in leaves_of(state)
        if isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf)
    }


def _is_same(target: torch.Tensor, sent: object) -> bool:
    """Return whether both are the same view of the same memory."""
    if not isinstance(sent, torch.Tensor) or not writing.is_plain(shards.local(sent)):
        return False

    def layout(tensor: torch.Tensor) -> tuple[object, ...]:
        part = shards.local(tensor)
        return tensor.shape, part.device, part.data_ptr(), part.dtype, part.shape, part.stride()

    return layout(target) == layout(sent)


def _name_first(keys: list[Any]) -> str:
    more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
    return name_of((keys[0],)) + more
