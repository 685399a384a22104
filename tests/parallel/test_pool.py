import functools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import gin
import psutil
import pytest

import episodic_trainer as et
from episodic_trainer.parallel.pool import WorkerPool

MODULE = """
import gin, gymnasium

@gin.configurable
def discount(value=0.99):
    return value

@gin.register
class Registered:
    def __init__(self, size=1):
        self.size = size

@gin.configurable
def gather(things=()):
    return things

class Corridor(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(7)

gymnasium.register('Corridor-v0', Corridor)
"""


@pytest.fixture(scope='module')
def mine(tmp_path_factory):
    """A user's module, whose file is gone by the time workers want it, as on another machine."""
    folder = tmp_path_factory.mktemp('code')
    (folder / 'pool_module.py').write_text(MODULE)
    (folder / 'pool_models.py').write_text(
        'import gin, keras\n@gin.configurable\ndef pooled_model(signature): ...'
    )
    (folder / 'pool_package').mkdir()
    (folder / 'pool_package/__init__.py').touch()
    sys.path.append(str(folder))
    gin.parse_config('import pool_module\nimport pool_models\nimport pool_package')
    sys.path.remove(str(folder))
    with WorkerPool(1) as pool:
        for path in folder.rglob('*.py'):
            path.unlink()
        yield sys.modules['pool_module'], pool


def call(pool, function):
    return pool.prepare(lambda _: function(), 'collect_fn', None)()()


def test_workers_see_the_bindings_as_they_are_at_each_epoch(mine):
    module, pool = mine
    assert call(pool, module.discount) == 0.99
    gin.parse_config('discount.value = 0.5')
    assert call(pool, module.discount) == 0.5
    gin.bind_parameter('discount.value', {float('inf')})  # gin.config_str would leave this out.
    assert call(pool, module.discount) == {float('inf')}
    gin.parse_config('near/discount.value = 0.25')
    with gin.config_scope('near'):
        assert call(pool, module.discount) == 0.25
    assert ('', 'pool_module.discount', 'value') in pool.reads


def test_references_scopes_macros_and_constants_reach_workers(mine):
    module, pool = mine
    gin.constant('pool_module.SEVEN', 7)
    gin.parse_config("""
        half = 0.5
        near/discount.value = %half
        far/Registered.size = %SEVEN
        gather.things = [@near/discount, @discount(), @far/Registered(), @Registered]
    """)

    def use(things=None):
        near, plain, far, kind = things or module.gather()
        return near(), plain, far.size, kind().size

    assert call(pool, use) == call(pool, functools.partial(use, module.gather())) == (0.5, 0.99, 7, 1)


def test_workers_get_the_users_environments_but_not_their_models(mine):
    gin.parse_config('KerasNetwork.model_fn = @pooled_model')
    gin.bind_parameter('KerasNetwork.optimizer', sys.modules['keras'].optimizers.Adam())

    def look():
        return int(et.make_env('Corridor-v0').action_space.n), 'tensorflow' in sys.modules

    assert call(mine[1], look) == (7, False)


def test_errors_come_back_with_their_traceback_and_the_worker_lives_on(mine):
    module, pool = mine

    def my_planner():
        return {}['legal']

    class Odd(Exception):
        def __init__(self, a, b):
            super().__init__(f'{a} and {b}')

    def odd():
        raise Odd(1, 2)

    pid = call(pool, os.getpid)
    with pytest.raises(KeyError, match=r'(?s)legal.*test_pool.py.*in my_planner'):
        call(pool, my_planner)
    with pytest.raises(et.WorkerError, match=r'(?s)Odd: 1 and 2.*in odd'):
        call(pool, odd)
    with pytest.raises(et.WorkerError, match='SystemExit: 3'):
        call(pool, lambda: sys.exit(3))
    with pytest.raises(TypeError, match=r"(?s)'nonsense'.*In call to configurable 'discount'"):
        call(pool, lambda: module.discount(nonsense=1))
    with pytest.raises(et.UsageError, match="Did you mean 'CartPole-v1'"):
        call(pool, lambda: et.make_env('CartPol-v1'))
    with pytest.raises(et.UsageError, match=r'Cannot send collect_fn.*lock'):
        call(pool, functools.partial(print, threading.Lock()))
    assert call(pool, os.getpid) == pid


def test_warnings_come_back_and_printing_does_no_harm(mine):
    def noisy():
        import warnings

        os.write(1, b'noise\n')
        warnings.warn('mind the gap', stacklevel=1)
        return 5

    with pytest.warns(UserWarning, match='mind the gap'):
        assert call(mine[1], noisy) == 5


def test_a_worker_that_dies_is_replaced_but_not_for_ever(tmp_path):
    def square(_, n):
        if n == 99 or (n == 3 and not (tmp_path / 'died').exists()):
            (tmp_path / 'died').touch()
            if not os.fork():  # A simulator's process, which must not keep the worker's pipe open.
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL)
        with (tmp_path / 'done').open('a') as file:
            file.write(f'{n}\n')
        return n * n

    with WorkerPool(1) as pool:
        submit = pool.prepare(square, 'collect_fn', None)
        results = [submit(n) for n in range(6)]
        with pytest.warns(UserWarning, match=r'A worker died \(signal 9\)'):
            assert [result() for result in results] == [0, 1, 4, 9, 16, 25]
        assert (tmp_path / 'done').read_text().split() == list('012345')
        with pytest.raises(et.WorkerError, match='died in the same call of collect_fn'):
            submit(99)()


def test_a_stuck_worker_is_reported_then_replaced_but_not_for_ever(tmp_path, monkeypatch):
    def square(_, n):
        if n == 99 or (n == 2 and not (tmp_path / 'hung').exists()):
            (tmp_path / 'hung').touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return n * n

    monkeypatch.setattr('episodic_trainer.parallel.pool._POLL_SECONDS', 0.05)
    with WorkerPool(1, timeout=1) as pool:
        submit = pool.prepare(square, 'collect_fn', None)
        with pytest.warns(UserWarning) as caught:
            assert [submit(n)() for n in range(4)] == [0, 1, 4, 9]
        assert 'one call of collect_fn, and may be stuck' in str(caught[0].message)
        assert 'stopped after 1 s without an answer), and its work was redone' in str(caught[-1].message)
        with pytest.warns(UserWarning), pytest.raises(et.WorkerError, match='3 workers were stuck'):
            submit(99)()


def test_by_default_a_call_that_is_only_slow_is_given_longer(monkeypatch):
    monkeypatch.setattr('episodic_trainer.parallel.pool._POLL_SECONDS', 0.05)
    monkeypatch.setattr('episodic_trainer.parallel.pool._FIRST_TIMEOUT_SECONDS', 0.4)
    with WorkerPool(1) as pool, pytest.warns(UserWarning) as caught:
        assert call(pool, lambda: time.sleep(0.8) or 'done') == 'done'
    assert 'redone' in str(caught[-1].message)


def test_a_script_needs_no_main_guard_and_its_busy_workers_die_with_it(tmp_path):
    script = """
        import os, time, gin
        from episodic_trainer.parallel.pool import WorkerPool

        @gin.configurable
        class Planner:
            def __init__(self, depth=1):
                self.depth = depth

        gin.parse_config('Planner.depth = 5')
        pool = WorkerPool(1)
        print(*pool.prepare(lambda _: (os.getpid(), Planner().depth), 'collect_fn', None)()(), flush=True)
        pool.prepare(time.sleep, 'collect_fn', 600)()()
    """
    (tmp_path / 'script.py').write_text(textwrap.dedent(script))
    environment = os.environ | {'PYTHONPATH': os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, tmp_path / 'script.py'], stdout=subprocess.PIPE, env=environment
    ) as run:
        pid, depth = map(int, run.stdout.readline().split())
        worker = psutil.Process(pid)
        run.kill()
    assert depth == 5
    for _ in range(600):
        try:
            if worker.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    pytest.fail('The worker outlived its parent.')


def test_registering_an_environment_again_in_a_worker_is_no_cause_for_a_warning(mine, recwarn):
    module, pool = mine
    call(pool, lambda: module.gymnasium.register('Corridor-v0', module.Corridor))
    assert not [each for each in recwarn if 'Overriding' in str(each.message)]


def test_a_job_is_not_blamed_for_the_idle_workers_that_died_with_its_own(tmp_path, monkeypatch):
    def wait_once(_):
        if not (tmp_path / 'died').exists():
            (tmp_path / 'died').touch()
            time.sleep(600)
        return 'done'

    monkeypatch.setattr('episodic_trainer.parallel.pool._MAX_DEATHS', 2)
    with WorkerPool(2) as pool, pytest.warns(UserWarning, match='A worker died'):
        result = pool.prepare(wait_once, 'collect_fn', None)()  # Both workers start after this.
        while not ((tmp_path / 'died').exists() and len(pool._ready) == 2):
            time.sleep(0.02)
        for link in sorted(pool._links.values(), key=lambda link: link is pool._attempts[0].link):
            link.kill()
        assert result() == 'done'
