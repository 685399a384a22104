"""Starting networks from the weights of an earlier run."""

import contextlib
import dataclasses
import fnmatch
import os
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, wrong_value
from episodic_trainer.core.protocols import AGENT
from episodic_trainer.networks.network import KerasNetwork
from episodic_trainer.networks.saved_network import NeedsModelFn, network_from_state
from episodic_trainer.networks.weight_transfer import Transfer, fitted_to
from episodic_trainer.runs.folder.saved_states import saved_states
from episodic_trainer.support.archive import Path

Source = Path | KerasNetwork


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """What `warm_start` did, by the layers' names. It prints as a few lines.

    Attributes:
        taken: The layers that got the source's weights.
        new: Why each of the others did not.
        frozen: The layers that will not be trained.
        scaled: The inputs and heads that keep the source's scaling.
    """

    taken: list[str]
    new: dict[str, str]
    frozen: list[str]
    scaled: list[str]

    def __str__(self) -> str:
        new = [f'{name} ({reason})' for name, reason in self.new.items()]
        lists = {'Taken': self.taken, 'New': new, 'Frozen': self.frozen, 'Old scaling': self.scaled}
        lines = [f'{title}: {", ".join(names) or "nothing"}' for title, names in lists.items()]
        return '\n'.join(textwrap.fill(line, 110, subsequent_indent='  ') for line in lines)


@configurable
def warm_start(
    network: KerasNetwork | Mapping[str, KerasNetwork],
    init_from: Source | Mapping[str, Source],
    *,
    freeze: str | Sequence[str] = (),
) -> WarmStart:
    """Gives a network the weights of another where their layers match, with its input and output scaling.

    The weights are those of the source's predictor, so averaged if it kept averages. The optimizer's state is
    not taken. The result lists the layers that were `taken`, left `new` and `frozen`, and prints as a few
    lines.

    Args:
        network: The network to change, or a dict of several. Each takes from the source's network of the same
            name, and a lone network counts as 'agent'.
        init_from: The source: a run's folder, a checkpoint, a file from `KerasNetwork.save` or a network. It
            may also be a dict of those by name.
        freeze: Patterns for the layers not to train, such as 'hidden' or 'hidden/dense_[12]'. A pattern
            matches whole pieces of a name, between its slashes.
    """
    networks = dict(network) if isinstance(network, Mapping) else {'': network}
    sources = dict(init_from) if isinstance(init_from, Mapping) else dict.fromkeys(networks, init_from)
    if unknown := sources.keys() - networks.keys():
        raise UsageError(f'init_from names {sorted(unknown)}, but no network has such a name.')
    transfers = {}
    with contextlib.ExitStack() as stack:
        for name, each in networks.items():
            source = _load(sources.get(name), name, each, is_named=isinstance(init_from, Mapping))
            stack.enter_context(fitted_to(source, each))
            transfers[name] = Transfer(each, source)
        return _apply(transfers, freeze)


def _apply(transfers: dict[str, Transfer], freeze: str | Sequence[str]) -> WarmStart:
    names: dict[Any, str] = {}
    new: dict[str, str] = {}
    scaled = []
    for name, each in transfers.items():
        names |= {part: f'{name}/{part.name}'.lstrip('/') for part in each.parts}
        new |= {names[part]: each.new[part] for part in each.parts if part in each.new}
        scaled += [f'{what} of {name}' if name else what for what in each.scaled]
    taken = [name for name in names.values() if name not in new]
    if not taken:
        raise UsageError(
            'No layer of the source matches: '
            + ', '.join(f'{name} ({reason})' for name, reason in new.items())
            + ".\nUse the source's model, as its config.gin describes it."
        )
    frozen = _matching(freeze, list(names.values()))
    if len(frozen) == len(names):
        raise UsageError(f'freeze={freeze!r} leaves nothing to train. The layers are: {", ".join(frozen)}.')
    for name, each in transfers.items():
        each.apply([part for part in each.parts if names[part] in frozen])
        if difference := each.difference():
            warnings.warn(
                f"{name or 'The network'} has the source's weights but not its outputs: {difference}. The "
                'models differ in something without weights, such as an activation or a scaling.',
                stacklevel=2,
            )
    return WarmStart(taken, new, frozen, scaled)


def _matching(freeze: str | Sequence[str], names: list[str]) -> list[str]:
    patterns = [freeze] if isinstance(freeze, str) else freeze
    if not isinstance(patterns, list | tuple) or not all(isinstance(each, str) for each in patterns):
        raise wrong_value('freeze', "a pattern such as 'hidden', or a list of them", freeze)
    chosen = set()
    for pattern in patterns:
        glob = f'*/{pattern.strip("/")}/*'
        found = [pattern] if pattern in names else [x for x in names if fnmatch.fnmatchcase(f'/{x}/', glob)]
        if not found:
            raise UsageError(
                f'freeze has {pattern!r}, which matches no layer. Give a name, a piece of one between its '
                f"slashes, or a pattern with '*'. The layers are: {', '.join(names)}."
            )
        chosen.update(found)
    return [name for name in names if name in chosen]


def _load(source: Any, name: str, network: KerasNetwork, is_named: bool) -> KerasNetwork | None:
    """Returns the source's network for the one of this name. `is_named`: the user chose it for that one."""
    if not isinstance(source, str | os.PathLike | KerasNetwork) and not (source is None and is_named):
        raise wrong_value('init_from', "a run's folder, a checkpoint or a network", source)
    if source is None:
        return None
    saved: dict[str, Any] = {'': source}
    if not isinstance(source, KerasNetwork):
        saved = saved_states(os.path.expanduser(source))
    is_default = is_named or name in ('', AGENT)
    found = saved.get(name) or (saved.get('', saved.get(AGENT)) if is_default else None)
    if found is None and is_default:
        raise UsageError(f'{source} holds the networks {list(saved)}. Pass one that load_network gives.')
    return _from_state(found, network, source) if isinstance(found, dict) else found


def _from_state(state: dict[str, Any], network: KerasNetwork, path: object) -> KerasNetwork:
    try:
        return network_from_state(state)
    except NeedsModelFn:
        pass
    try:  # A checkpoint holds no code, but this network's may well be the same.
        return network_from_state(state, **network._model_options)
    except (ValueError, UsageError) as error:
        raise UsageError(
            f"The model in {path} has layers of your own, and this network's model_fn does not rebuild it: "
            f'{error}\nRegister them with keras.saving.register_keras_serializable, or pass warm_start the '
            'network that load_network(path, model_fn=...) gives.'
        ) from error
