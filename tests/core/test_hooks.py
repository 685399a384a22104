import functools
import math
import types

from episodic_trainer.core.hooks import HookGroup, max_chunk_steps, state_holders, walk
from episodic_trainer.core.protocols import NormalizesInputs, missing_members, provides
from tests.trainers.counters import Counter


def test_the_walk_gives_each_object_once_and_before_its_insides():
    first, second = Counter(), Counter()
    method = first.method
    partial = functools.partial(method, Counter())
    inner = HookGroup([second, first])
    outer = HookGroup([partial, None, inner])
    assert list(walk(outer, second)) == [outer, partial, method, first, inner, second]
    assert state_holders(outer, second) == [first, second]


def test_a_wrapper_of_itself_ends_the_walk_and_a_class_holds_no_state():
    class Loop(Counter):
        @classmethod
        def make(cls, value):
            return value

    loop = Loop()
    loop.__wrapped__ = loop
    assert state_holders(loop, Loop.make) == [loop]


def test_the_tightest_chunk_limit_holds_in_a_users_own_composite_too():
    loose, tight = (types.SimpleNamespace(max_chunk_steps=limit) for limit in (30, 7))
    assert max_chunk_steps(types.SimpleNamespace(functions=[loose, HookGroup([abs, tight])])) == 7
    assert max_chunk_steps(None) == max_chunk_steps(abs) == math.inf


def test_a_role_is_seen_through_a_proxy_and_without_computing_properties():
    class Network:
        n_observed_inputs = property(lambda self: 1 / 0)

    class Proxy:
        def __getattr__(self, name):
            return getattr(types.SimpleNamespace(n_observed_inputs=0, observe_inputs=print), name)

    assert missing_members(Network(), NormalizesInputs) == ['observe_inputs']
    assert provides(Proxy(), NormalizesInputs)
