"""Four environments with known best returns, unlike those that the recipes of `--env` were developed on.

    python benchmarks/new_envs.py                       # The returns of optimal and of random play.
    bin/train --env benchmarks/new_envs.py:Observatory

They are a fair test only while nothing is tuned on them. Each one's `solve` returns the best expected
undiscounted return, and a policy that attains it.
"""

import itertools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Policy = Callable[[Any, int], Any]  # From the observation and the number of steps taken, to the action.
Start = tuple[Any, dict]
Step = tuple[Any, float, bool, bool, dict]


class Reactor(gym.Env):
    """Holds three tanks in series at their set points, though their reactions run away if left alone.

    The observation is five temperatures in kelvin: the tanks, then jackets around the first and the last.
    The action is the heat flow into each jacket in kW, which reaches a tank only a step later. The process
    has no end, and is truncated after 60 steps. The best return counts on knowing when: the first step's
    gains, kept throughout, give 1% less.
    """

    HORIZON = 60
    SET_POINT = np.array([410.0, 455.0, 380.0, 340.0, 395.0])
    NOMINAL_FLOW = np.array([-35.0, 120.0])
    START_SPREAD, NOISE_SPREAD = 4.0, 0.3  # Half the widths of uniform distributions.
    # In deviations from the above, x' = A x + B u + noise, at a cost of x Q x + u R u.
    A = np.array(
        [
            [1.02, 0.00, 0.00, 0.15, 0.00],
            [0.12, 0.96, 0.04, 0.00, 0.00],
            [0.00, 0.10, 1.01, 0.00, 0.12],
            [0.05, 0.00, 0.00, 0.70, 0.00],
            [0.00, 0.00, 0.05, 0.00, 0.75],
        ]
    )
    B = np.array([[0, 0], [0, 0], [0, 0], [0.08, 0], [0, 0.02]])
    Q, R = np.diag([5.0, 40.0, 10.0, 0.0, 0.0]), np.diag([0.4, 0.02])

    def __init__(self) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float32)
        self.action_space = spaces.Box(np.float32([-140, -200]), np.float32([90, 500]))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Start:
        super().reset(seed=seed)
        self.time, self.error = 0, self.START_SPREAD * self.np_random.uniform(-1, 1, 5)
        return np.float32(self.SET_POINT + self.error), {}

    def step(self, action: np.ndarray) -> Step:
        flow = np.clip(action, self.action_space.low, self.action_space.high) - self.NOMINAL_FLOW
        cost = self.error @ self.Q @ self.error + flow @ self.R @ flow
        noise = self.NOISE_SPREAD * self.np_random.uniform(-1, 1, 5)
        self.error = self.A @ self.error + self.B @ flow + noise
        self.time += 1
        return np.float32(self.SET_POINT + self.error), -float(cost), False, self.time >= self.HORIZON, {}

    def solve(self) -> tuple[float, Policy]:
        """By the Riccati recursion, which is exact because its flows never reach the bounds."""
        cost, noise_cost, gains = np.zeros((5, 5)), 0.0, {}
        for time in reversed(range(self.HORIZON)):
            noise_cost += np.trace(cost) * self.NOISE_SPREAD**2 / 3
            gains[time] = np.linalg.solve(self.R + self.B.T @ cost @ self.B, self.B.T @ cost @ self.A)
            cost = self.Q + self.A.T @ cost @ (self.A - self.B @ gains[time])
        best = -noise_cost - np.trace(cost) * self.START_SPREAD**2 / 3
        return best, lambda kelvin, time: self.NOMINAL_FLOW - gains[time] @ (kelvin - self.SET_POINT)


class Observatory(gym.Env):
    """Schedules a telescope for a night of 24 slots, under a sky that changes.

    An action exposes one of ten targets for its duration, or waits for a slot. A target pays once, and pays
    more when it is high and the seeing is good. The mask allows those that are up, not yet taken, and can be
    finished by dawn. A masked action waits.
    """

    SLOTS, WAIT = 24, 10
    PRIORITY = np.array([6, 14, 4, 22, 9, 5, 30, 8, 12, 17])
    DURATION = np.array([1, 3, 1, 3, 2, 2, 4, 1, 2, 2, 1])  # The last is of waiting.
    TRANSIT = np.array([3, 4, 7, 9, 10, 13, 14, 16, 19, 20])  # The slot at which a target is highest.
    SENSITIVITY = np.array([0, 1, 0, 2, 1, 0, 1, 2, 0, 2])  # The power to which the seeing counts.
    SEEING = np.array([0.4, 0.7, 1.0])
    WEATHER = np.array([[0.8, 0.2, 0.0], [0.1, 0.8, 0.1], [0.0, 0.2, 0.8]])  # From slot to slot.

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(11)
        self.observation_space = spaces.Dict(
            slot=spaces.Box(0, self.SLOTS, (1,), np.int64),
            seeing=spaces.Discrete(3),
            taken=spaces.MultiBinary(10),
            action_mask=spaces.MultiBinary(11),
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Start:
        super().reset(seed=seed)
        self.slot, self.seeing, self.taken = 0, int(self.np_random.integers(3)), np.zeros(10, np.int8)
        return self._observe(), {}

    def step(self, action: int) -> Step:
        reward = 0.0
        if action != self.WAIT and self._mask()[action]:
            reward = float(self._payoffs(self.slot)[self.seeing, action])
            self.taken[action] = 1
        else:
            action = self.WAIT
        for _ in range(self.DURATION[action]):
            self.slot += 1
            self.seeing = int(self.np_random.choice(3, p=self.WEATHER[self.seeing]))
        return self._observe(), reward, self.slot >= self.SLOTS, False, {}

    def _payoffs(self, slot: int) -> np.ndarray:
        """Returns `[seeing, target]`, with 0 for a target that cannot be started in this slot."""
        height = np.maximum(1 - ((slot - self.TRANSIT) / 7) ** 2, 0)
        fits = slot + self.DURATION[:-1] <= self.SLOTS
        return self.PRIORITY * height * fits * self.SEEING[:, None] ** self.SENSITIVITY

    def _mask(self) -> np.ndarray:
        return np.int8([*((self._payoffs(self.slot)[0] > 0) & (self.taken == 0)), 1])

    def _observe(self) -> dict[str, Any]:
        slot, taken = np.array([self.slot]), self.taken.copy()
        return {'slot': slot, 'seeing': self.seeing, 'taken': taken, 'action_mask': self._mask()}

    def solve(self) -> tuple[float, Policy]:
        """By backward induction over the slot, the seeing and the set of targets taken, held as bits."""
        sets, bits = np.arange(2**10), 2 ** np.arange(10)
        q = np.full((self.SLOTS + 1, 11, 3, len(sets)), -np.inf)  # [slot, action, seeing, set]
        q[self.SLOTS] = 0
        for slot in reversed(range(self.SLOTS)):
            q[slot, self.WAIT] = self.WEATHER @ q[slot + 1].max(0)
            payoffs = self._payoffs(slot)
            for target in np.flatnonzero(payoffs[0]):
                duration, bit = self.DURATION[target], bits[target]
                later = np.linalg.matrix_power(self.WEATHER, duration) @ q[slot + duration].max(0)
                q[slot, target] = np.where(sets & bit, -np.inf, payoffs[:, [target]] + later[:, sets | bit])
        best = q[0, :, :, 0].max(0).mean()
        return best, lambda seen, _: q[seen['slot'][0], :, seen['seeing'], seen['taken'] @ bits].argmax()


class Outbreak(gym.Env):
    """Clears an infection from seven farms that trade with each other. There is no time limit.

    The observation says which farms are infected, and the action which to treat. Treatment may cure a farm,
    and shields a healthy one for the week. Each week costs the infected farms' losses, and the square of
    the number treated. The episode ends when no farm is infected.
    """

    ROUTES = ((0, 1), (0, 2), (0, 3), (1, 2), (3, 4), (4, 5), (4, 6), (5, 6), (0, 4))
    LOSS = np.array([0.2, 1.5, 0.6, 1.0, 0.3, 2.0, 0.8])
    TREATMENT_COST, SPREAD, CURE, RECOVERY = 0.5, 0.4, 0.7, 0.05

    def __init__(self) -> None:
        self.observation_space, self.action_space = spaces.MultiBinary(7), spaces.MultiBinary(7)
        self.contacts = np.zeros((7, 7))
        for one, other in self.ROUTES:
            self.contacts[one, other] = self.contacts[other, one] = 1

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Start:
        super().reset(seed=seed)
        self.infected = np.int8(self.np_random.permutation(7) < 4)
        return self.infected.copy(), {}

    def step(self, action: np.ndarray) -> Step:
        cost, risk = self._week(self.infected, np.asarray(action))
        self.infected = np.int8(self.np_random.random(7) < risk)
        return self.infected.copy(), -float(cost), not self.infected.any(), False, {}

    def _week(self, infected: np.ndarray, treated: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the week's cost, and each farm's chance of being infected after it."""
        stays = np.where(treated, 1 - self.CURE, 1 - self.RECOVERY)
        catches = np.where(treated, 0, 1 - (1 - self.SPREAD) ** (infected @ self.contacts))
        cost = infected @ self.LOSS + self.TREATMENT_COST * treated.sum(-1) ** 2
        return cost, np.where(infected, stays, catches)

    def solve(self) -> tuple[float, Policy]:
        """By policy iteration over the 128 sets of farms, from the policy that treats them all."""
        sets, bits = np.array(list(itertools.product((0, 1), repeat=7))), 2 ** np.arange(7)[::-1]
        cost, risk = self._week(sets[:, None], sets[None])
        chance = np.ones((128, 128, 128))  # [infected, treated, infected next]
        for farm in range(7):
            chance *= np.where(sets[:, farm], risk[..., [farm]], 1 - risk[..., [farm]])
        cost[0] = chance[0] = 0  # The episode is over.
        states, policy = np.arange(128), np.full(128, 127)
        while True:
            value = np.linalg.solve(np.eye(128) - chance[states, policy], -cost[states, policy])
            q = chance @ value - cost
            if (q.max(1) < value + 1e-9).all():
                break
            policy = q.argmax(1)
        return value[sets.sum(1) == 4].mean(), lambda infected, _: sets[policy[infected @ bits]]


class AnnualPlant(gym.Env):
    """Divides a plant's effort between growth and seed, in a season that a frost ends without warning.

    The observation is the week, the soil (1 dry, 2 moist, 3 wet) and the plant's mass in grams. The action is
    the percentage of effort that goes into growth, with diminishing returns. The rest makes seed, in
    proportion to the mass, and the reward is that seed in kilograms.
    """

    WEEKS, SEEDLING, UPKEEP, SEED_PER_GRAM = 30, 2.0, 0.06, 1e-4
    GROWTH = np.array([0.05, 0.18, 0.32])  # For each soil, at full effort.
    SOIL = np.array([[0.5, 0.4, 0.1], [0.3, 0.4, 0.3], [0.1, 0.4, 0.5]])  # From week to week.
    FROST = np.clip((np.arange(WEEKS) - 21) / 8, 0, 1) ** 2  # The chance that each week is the last.

    def __init__(self) -> None:
        mass = spaces.Box(0, np.inf, (1,), np.float64)
        self.observation_space = spaces.Tuple(
            (spaces.Discrete(self.WEEKS + 1), spaces.Discrete(3, start=1), mass)
        )
        self.action_space = spaces.Box(0, 100, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Start:
        super().reset(seed=seed)
        self.week, self.soil, self.mass = 0, int(self.np_random.integers(3)), self.SEEDLING
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Step:
        effort = float(np.clip(action[0], 0, 100)) / 100
        seed = self.SEED_PER_GRAM * self.mass * (1 - effort)
        frozen = bool(self.np_random.random() < self.FROST[self.week])
        self.mass *= 1 - self.UPKEEP + float(self.GROWTH[self.soil]) * effort**0.5
        self.soil = int(self.np_random.choice(3, p=self.SOIL[self.soil]))
        self.week += 1
        return self._observe(), seed, frozen, False, {}

    def _observe(self) -> tuple[int, int, np.ndarray]:
        return self.week, self.soil + 1, np.array([self.mass])

    def solve(self) -> tuple[float, Policy]:
        """By backward induction. The value is linear in the mass, so the best effort has a closed form."""
        value, effort = np.zeros(3), np.zeros((self.WEEKS, 3))  # The value is of a gram, in weeks of seed.
        for week in reversed(range(self.WEEKS)):
            later = (1 - self.FROST[week]) * self.SOIL @ value
            effort[week] = np.minimum(later * self.GROWTH / 2, 1) ** 2
            value = 1 - effort[week] + later * (1 - self.UPKEEP + self.GROWTH * effort[week] ** 0.5)
        best = self.SEED_PER_GRAM * self.SEEDLING * value.mean()
        return best, lambda seen, _: 100 * effort[seen[0], [seen[1] - 1]]


ENVS = (Reactor, Observatory, Outbreak, AnnualPlant)


def simulate(env: gym.Env, policy: Policy | None, n_episodes: int) -> np.ndarray:
    """Returns the return of each episode. With no policy, it plays legal actions at random."""
    returns = np.zeros(n_episodes)
    env.action_space.seed(n_episodes)  # Not the seed of any episode.
    for episode in range(n_episodes):
        observation, _ = env.reset(seed=episode)
        for time in itertools.count():
            mask = observation['action_mask'] if isinstance(observation, dict) else None
            action = policy(observation, time) if policy else env.action_space.sample(mask)
            observation, reward, terminated, truncated, _ = env.step(action)
            returns[episode] += reward
            if terminated or truncated:
                break
    return returns


def main(n_episodes: int = 1000) -> None:
    print(f'Simulated returns are the mean ± its standard error over {n_episodes} episodes.')
    for make in ENVS:
        env = make()
        best, policy = env.solve()
        print(f'{make.__name__}: best {best:.5g}')
        for name, player in ('optimal', policy), ('random', None):
            returns = simulate(env, player, n_episodes)
            mean, deviation = returns.mean(), returns.std(ddof=1)
            print(f'  {name:8}{mean:.5g} ± {deviation / n_episodes**0.5:.2g}, deviation {deviation:.4g}')


if __name__ == '__main__':
    main()
