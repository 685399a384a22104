"""The quick check of an environment. It watches the first episodes that are played anyway.

It never makes, resets or steps the real environment by itself, which may be slow or drive a machine. It
steps copies only where a planner does so too.
"""

import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic_trainer.agents.simulators.env_copies import Simulator, is_predictable
from episodic_trainer.core.errors import UsageError
from episodic_trainer.envs import variables
from episodic_trainer.envs.copies import copy_env
from episodic_trainer.envs.make import check_step, old_api
from episodic_trainer.envs.variables import EnvSnapshot, Variable, Variables, digest, env_name, layers
from episodic_trainer.support.imports import gym

_WATCHED_EPISODES, _WATCHED_STEPS = 3, 16
_STATISTIC = re.compile(r'(?<![a-z])(mean|mu|var|variance|std|sigma|avg|average|rms|m2)(?![a-z])')
_RANGE = re.compile(r'(?<![a-z])(min|max|lo|hi|low|high|scale|sum|total|running|ema|norm)(?![a-z])')
_USE_NP_RANDOM = 'Call super().reset(seed=seed) in reset, and draw from self.np_random.'


@dataclasses.dataclass
class Findings:
    """What has been seen of a kind of environment.

    Attributes:
        messages: A warning for each subject.
        starts: By seed, what its generators would give next after the reset.
    """

    n_episodes: int = 0
    messages: dict[str, str] = dataclasses.field(default_factory=dict)
    starts: dict[int, list[bytes]] = dataclasses.field(default_factory=dict)


@functools.lru_cache(256)
def _findings(kinds: tuple[Any, ...]) -> Findings:
    return Findings()


def watched(env: Any, agent: Any) -> Any:
    """Returns what to step in an environment's first episode: a `Watch`, or `env` if its kind is known."""
    kinds: tuple[Any, ...] = variables.env_kind(env), type(agent)
    findings = _findings(kinds)
    for message in findings.messages.values():
        warnings.warn(message, stacklevel=1)
    return Watch(env, findings) if findings.n_episodes < _WATCHED_EPISODES else env


def check_not_gym(env: Any) -> None:
    """Refuses an environment whose spaces come from the package `gym`."""
    if any(type(space).__module__.startswith('gym.') for space in (env.observation_space, env.action_space)):
        raise old_api(env, 'its spaces come from the package gym')


class Watch:
    """Passes on one episode's `reset` and `step`, and warns of what they show."""

    def __init__(self, env: Any, findings: Findings, n_steps: int = _WATCHED_STEPS) -> None:
        self._env, self._findings, self._steps_left = env, findings, n_steps
        self._name = env_name(env)
        self._unseeded: list[Variable] = []

    def reset(self, *, seed: int) -> Any:
        env = self._env
        for layer in layers(env):
            if not _takes_seed(layer.reset):
                raise old_api(layer, 'reset takes no seed')
        generators = Variables(env).generators()
        futures = [variables.next_bytes(each.value, 1 << 18) for each in generators]
        result, used = self._call(env.reset, seed=seed)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise old_api(env, 'reset does not return (observation, info)')
        # A generator that reset did not seed goes on with the numbers that it had coming.
        pairs = zip(generators, futures, strict=True)
        self._unseeded = [
            each for each, future in pairs if variables.next_bytes(each.value, 32)[8:] in future
        ]
        # What the constructor drew decides episodes too, but others may have sampled a space.
        used += [each for each in generators if _draws_from_entropy(each.value) and 'space' not in each.name]
        self._check_generators(used)
        self._check_seed_matters(seed)
        self._findings.n_episodes += 1
        return result

    def step(self, action: Any) -> Any:
        if not self._steps_left:
            return self._env.step(action)
        self._steps_left -= 1
        try:
            return self._watched_step(action)
        except UsageError:
            self._findings.n_episodes = 0  # So that it is refused the next time too.
            raise

    def _watched_step(self, action: Any) -> Any:
        env, before = self._env, EnvSnapshot(self._env).values()
        imagined, missed = self._imagine(action, before) if is_predictable(env) else (None, [])
        result, used = self._call(env.step, action)
        check_step(env, result)
        is_unseeded = self._check_generators(used)
        if imagined is not None and not is_unseeded and imagined != digest(result[:3]):
            symptom = 'the same action gave another result in a copy'
            fix = 'Have its __deepcopy__, __getstate__ or clone_state keep the whole state'
            if missed:
                raise UsageError(
                    f'{self._name} cannot be copied for planning: {symptom}. The copy has another '
                    f'{", ".join(missed[:3])}. {fix}.'
                )
            self._warn(
                'copy', f'Plans in {self._name} may be wrong: {symptom}. {fix}, and draw from self.np_random.'
            )
        self._check_statistics(before)
        return result

    def _call(self, method: Any, *args: Any, **kwargs: Any) -> tuple[Any, list[Variable]]:
        """Returns the result, and the generators that the call has used or made."""
        states = {each.value: variables.generator_state(each.value) for each in self._generators()}
        try:
            result = method(*args, **kwargs)
        except ValueError as error:
            if '(expected 5, got 4)' in str(error):  # In a wrapper.
                raise old_api(self._env, 'step returns four values') from error
            raise
        unused = [each for each, state in states.items() if not variables.has_drawn(each, state)]
        return result, [each for each in self._generators() if each.value not in unused]

    def _generators(self) -> list[Variable]:
        shared = [Variable(*each, False) for each in variables.GLOBAL_GENERATORS.items()]
        return shared + Variables(self._env).generators()

    def _imagine(self, action: Any, real: dict[str, Any]) -> tuple[list[bytes] | None, list[str]]:
        """Returns a copy's result, unless luck had a part, and the attributes in which the copy differs."""
        rng, snapshot = np.random.default_rng(0), EnvSnapshot(self._env)
        states = {each.value: variables.generator_state(each.value) for each in self._generators()}
        copied = EnvSnapshot(copy_env(self._env, rng)).values()
        simulator = Simulator(self._env, rng, np.random.default_rng(1))
        luck = variables.generator_state(rng)
        _, result = simulator.step(simulator.root, action)
        imagined = None if variables.has_drawn(rng, luck) else digest(result[:3])
        snapshot.restore()
        for generator, state in states.items():
            variables.set_generator_state(generator, state)
        kept = tuple({name.partition('.')[0] for name in copied})  # A copy leaves out some wrappers.
        return imagined, [name for name in variables.differences(real, copied) if name.startswith(kept)]

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self._findings.messages:
            self._findings.messages[subject] = message
            warnings.warn(message, stacklevel=1)

    def _check_generators(self, used: list[Variable]) -> bool:
        """Warns of those that the episode's seed does not decide, and says whether there are any."""
        shared = {generator: name for name, generator in variables.GLOBAL_GENERATORS.items()}
        known = {*shared, *(each.value for each in self._unseeded)}
        unseeded = [each for each in used if each.value in known or _draws_from_entropy(each.value)]
        for name, generator, _ in unseeded:
            if generator in shared:
                self._warn(
                    shared[generator],
                    f'{self._name} uses the global generator {shared[generator]}, which other environments '
                    f"and the rest of the program share, so an episode's seed does not decide it. "
                    f'{_USE_NP_RANDOM}',
                )
            else:
                name = name.replace('._np_random', '.np_random')
                self._warn(
                    'seed',
                    f'{self._name} draws from the generator {name}, which reset(seed=...) does not seed. '
                    'Seeds cannot repeat its episodes, and if the constructor seeds it, every new '
                    f'environment plays the same ones. {_USE_NP_RANDOM}',
                )
        return bool(unseeded)

    def _check_seed_matters(self, seed: int) -> None:
        unseeded = {id(each.value) for each in self._unseeded}
        seeded = [each for each in Variables(self._env).generators() if id(each.value) not in unseeded]
        seeded = [each for each in seeded if 'space' not in each.name]
        start, starts = [variables.next_bytes(each.value) for each in seeded], self._findings.starts
        if start and any(other != seed and start == starts[other] for other in starts):
            self._warn(
                'seed',
                f'{self._name}.reset gives its generator the same seed whichever it is asked for, so every '
                f'episode has the same luck. {_USE_NP_RANDOM}',
            )
        starts[seed] = start

    def _check_statistics(self, before: dict[str, Any]) -> None:
        changed = variables.differences(EnvSnapshot(self._env).values(), before)
        bases = gym.Wrapper, gym.ObservationWrapper
        for wrapper in layers(self._env)[:-1]:
            kind: Any = type(wrapper)
            own = [name.partition('.')[2] for name in changed if name.startswith(f'{kind.__name__}.')]
            transforms = isinstance(wrapper, gym.ObservationWrapper | gym.RewardWrapper)
            own = [
                x for x in map(str.lower, own) if _STATISTIC.search(x) or (transforms and _RANGE.search(x))
            ]
            outlives_reset = any(kind.reset is base.reset for base in bases) or any('rms.' in x for x in own)
            if own and outlives_reset:
                self._warn(
                    kind.__name__,
                    f'The wrapper {kind.__name__} keeps running statistics. They start again in every new '
                    'environment and are not saved, so whatever they scale differs between training, '
                    'evaluation and an exported network. Remove it and let the network scale its inputs and '
                    'targets, or give it fixed statistics.',
                )


def _takes_seed(reset: Any) -> bool:
    if not inspect.isfunction(getattr(reset, '__func__', reset)):  # Compiled code may have no signature.
        return True
    parameters = inspect.signature(reset, follow_wrapped=False).parameters.values()
    return any(each.name == 'seed' or each.kind is each.VAR_KEYWORD for each in parameters)


def _draws_from_entropy(generator: Any) -> bool:
    """Says whether NumPy seeded a generator from the operating system, and it has been drawn from."""
    bits = getattr(generator, 'bit_generator', None)
    entropy = getattr(getattr(bits, 'seed_seq', None), 'entropy', None)
    if not isinstance(bits, np.random.PCG64) or not isinstance(entropy, int) or entropy.bit_length() <= 96:
        return False
    fresh, now = np.random.PCG64(bits.seed_seq).state['state'], bits.state['state']  # type: ignore[arg-type]
    return fresh['inc'] == now['inc'] and fresh != now
