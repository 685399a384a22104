"""Follows each tutorial from top to bottom, compares what it prints with the page, and checks its claims."""

import contextlib
import io
import pathlib
import re
import runpy
import shlex
import subprocess
import sys
import types

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.cli.main import main
from episodic_trainer.sweeps import checks, processes, rehearsal

TUTORIALS = pathlib.Path(__file__).parent.parent / 'docs/tutorials'
NUMBER = r'-?\d+(?:[,.]\d+)*(?:e[-+]?\d+)?'


def steps(page):
    """Yields each block's language and code, and the output that the page shows under it."""
    pattern = r'^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?'
    yield from re.findall(pattern, (TUTORIALS / f'{page}.md').read_text(), re.DOTALL | re.MULTILINE)


@contextlib.contextmanager
def capturing():
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        yield text


def run_command(program, *arguments):
    if program == 'episodic-trainer':  # In this process, which has imported TensorFlow already.
        gin.clear_config()
        assert main(arguments) == 0, sys.stdout.getvalue()
        gin.clear_config()
    elif program != 'pip':
        command = [sys.executable if program == 'python' else program, *arguments]
        print(subprocess.check_output(command, stderr=subprocess.STDOUT, text=True), end='')


def run_block(language, code, variables):
    """Saves a block that begins with a file's name, and runs any other. Returns what it printed."""
    with capturing() as printed:
        if name := re.match(r'# (\w+\.(py|gin))\n', code):
            pathlib.Path(name[1]).write_text(code)
        elif language == 'python':
            exec(code, variables)
        else:
            for line in code.splitlines():
                run_command(*shlex.split(line))
    return printed.getvalue()


def has_shape(printed, shown):
    """Says whether the words are the same. Numbers may differ, and `...` stands for any text."""
    printed, shown = (' '.join(re.sub(NUMBER, ' 0 ', text).split()) for text in (printed, shown))
    return re.fullmatch('.*'.join(re.escape(part.strip()) for part in shown.split('...')), printed)


def keep_sweeps_in_this_process(monkeypatch):
    """Each trial's own process would take longer to import TensorFlow than to train."""
    start_process = processes.Command.start

    def start(command, n_threads):
        if command.arguments[0] != 'episodic_trainer':
            return start_process(command, n_threads)
        with capturing():
            run_command('episodic-trainer', *command.arguments[1:])
        return types.SimpleNamespace(poll=lambda: 0)

    def rehearse(self, seconds):
        with capturing():
            answers = list(rehearsal.rehearse(*self.request()))
        self.review(answers)

    monkeypatch.setattr(processes.Command, 'start', start)
    monkeypatch.setattr(checks.Rehearsal, 'run', rehearse)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Follows a page in an empty folder. Returns all that was printed, and its Python's variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(page):
        outputs, variables = [], {}
        for language, code, shown in steps(page):
            outputs.append(run_block(language, code, variables))
            assert has_shape(outputs[-1], shown), f'{code}\nprinted:\n{outputs[-1]}'
        return ''.join(outputs), variables

    return run


def numbers(pattern, printed):
    """Returns the number at `#` in each match."""
    return [float(each) for each in re.findall(pattern.replace('#', f'({NUMBER})'), printed)]


def test_only_numbers_and_what_is_left_out_may_differ_from_the_page():
    shown = 'epoch 1/8  loss 0.5\n...\nDone.\n'
    assert has_shape('epoch 1/8 loss -1e-05\nepoch 2/8\nDone.\n', shown)
    assert not has_shape('epoch 1/8 loss nan\nDone.\n', shown)
    assert not has_shape('epoch 1/8 loss 0.5\nDone.\nWarning: stray\n', shown)


def test_the_agent_earns_more_than_the_timer(follow):
    printed, _ = follow('environment')
    timer, agent = numbers('earns # a day', printed)
    assert timer == pytest.approx(2 + 4 * np.cos(np.pi / 12), abs=0.2)
    assert agent > timer + 0.5 and 'Warning' not in printed


def test_the_clone_learns_both_heads_and_its_export_agrees(follow):
    printed, _ = follow('recordings')
    held_out, _, before, after = numbers('mean absolute error +#', printed)
    assert held_out < 2.5 and before > 10 and after < 4 and 'Warning' not in printed
    [vent], [water] = numbers('vent to #%', printed), numbers('use # litres', printed)
    assert vent == pytest.approx(41, abs=8) and water == pytest.approx(470, abs=20)

    network = et.load_network('runs/summer').predictor()
    with capturing():
        script = runpy.run_path('control.py')
    table = np.loadtxt('summer_test.csv', np.float32, delimiter=',', skiprows=1, usecols=(2, 3, 5))
    exported, own = script['network'](input=table[:, :2].copy()), network.predict(table[:, :2])
    for head in 'policy', 'water':
        np.testing.assert_allclose(exported[head], own[head], atol=0.01)
    assert np.abs(exported['water'][:, 0] - table[:, 2]).mean() < 15  # The noise alone gives 8.


def test_the_planner_learns_to_solve_what_it_could_not(follow):
    printed, variables = follow('planner')
    solved = numbers('solved +#%', printed)
    assert solved[0] < 50 and np.mean(solved[-3:]) > 65
    batch, is_solved = variables['batch'], variables['is_solved']
    assert is_solved.mean() == pytest.approx(0.5, abs=0.06)
    legal = np.array([variables['legal'](state) for state in batch.input])
    np.testing.assert_array_equal(batch.mask['policy'], legal & is_solved[:, None])


def test_the_sweep_separates_only_the_short_sighted_discount(follow, monkeypatch):
    keep_sweeps_in_this_process(monkeypatch)
    printed, _ = follow('sweep')
    first, second, last = et.read_sweep('runs/discounts').settings
    assert last.bindings == {'discount': '0.3'} and last.high < min(first.low, second.low)
    assert first.low < second.high and 'Warning' not in printed
