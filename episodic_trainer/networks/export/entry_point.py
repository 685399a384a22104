"""One of a network's entry points, on the network's present weights."""

from collections.abc import Callable
from typing import Any

from episodic_trainer.core.pytree import PyTree
from episodic_trainer.inference.predictor import predict_in_pieces
from episodic_trainer.networks.backend_protocol import backend_class
from episodic_trainer.networks.export.export_files import export
from episodic_trainer.networks.objective.objective import Objective
from episodic_trainer.support.archive import Path


class EntryPoint:
    """What `network.entry_points[name]` is. The network's predictor has a frozen one under the same name.

    Attributes:
        signature: What it takes and gives.
    """

    def __init__(self, network: Any, name: str) -> None:
        self._network, self._name = network, name
        self.signature = network.signature.entry_points[name]
        self._forward: tuple[Any, Callable[..., Any]] | None = None  # With the back end that it goes with.

    def predict(self, inputs: PyTree, masks: PyTree = None) -> PyTree:
        """Returns its outputs for a batch of inputs.

        Args:
            inputs: A batch that fits `signature.input`.
            masks: The heads' masks, as for `KerasNetwork.predict`.
        """
        network = self._network
        network._follow_layers()
        if self._forward is None or self._forward[0] is not network._backend:
            objective = Objective(
                self.signature, network._graph.entry_points[self._name].graph, None, None, None
            )
            self._forward = network._backend, backend_class()(objective, network.optimizer, None).forward
        return predict_in_pieces(self.signature, self._forward[1], inputs, masks)

    def export(self, path: Path, format: str | None = None, *, averaged: bool = True) -> None:
        """Writes this entry point alone to a file, as `KerasNetwork.export` does for a network.

        Args:
            path: The file to write.
            format: As for `KerasNetwork.export`. By default the path's suffix decides.
            averaged: Whether to write the averaged weights, if the optimizer keeps them.
        """
        snapshot = self._network._snapshot(averaged).entry_points[self._name]
        export(snapshot, path, format, 'float32', None, None)
