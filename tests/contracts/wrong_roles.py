"""Networks and buffers that do not fit. A type checker must flag exactly the marked lines."""

from collections.abc import Callable, Iterable
from typing import Any

import episodic_trainer as et
from tests.contracts.own_buffer import ListStore
from tests.contracts.own_network import LinearNetwork


class OnlyTrains:
    def train(self, data_stream: Callable[[], Iterable[et.Batch]], n_steps: int) -> dict[str, float]:
        return {'loss': 0.0}


class ReturnsANumber:
    def train(self, data_stream: Callable[[], Iterable[et.Batch]], n_steps: int) -> float:
        return 0.0


class TakesNoGenerator(ListStore):
    def draw_rows(self, n_rows: int) -> Any:  # type: ignore[override]
        return self.rows[:n_rows]


def train(signature: et.NetworkSignature) -> None:
    et.SupervisedTrainer(signature, replay_buffer=TakesNoGenerator(10))  # wrong
    trainer = et.SupervisedTrainer(signature, replay_buffer=ListStore(10))
    trainer.train_epoch(LinearNetwork(signature))
    trainer.train_epoch(OnlyTrains())
    trainer.train_epoch(ReturnsANumber())  # wrong
    trainer.validate(OnlyTrains())  # wrong
    et.Run(trainer, LinearNetwork(signature), None, 'runs/linear')
    et.Run(trainer, OnlyTrains(), None, 'runs/linear')  # wrong
