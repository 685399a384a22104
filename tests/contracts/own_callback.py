"""A user's callbacks may say that they are given a `Run`."""

from typing import Any

import episodic_trainer as et


class Logger(et.Callback):
    def on_start(self, run: et.Run) -> None:
        print(run.folder.path)

    def on_epoch(self, run: et.Run, metrics: dict[str, Any]) -> None:
        print(run.epoch, metrics)

    def on_end(self, run: et.Run) -> None:
        print(run.reached_goal)


class LateStopping(et.EarlyStopping):
    def on_epoch(self, run: et.Run, metrics: dict[str, Any]) -> None:
        if run.epoch > 10:
            super().on_epoch(run, metrics)
