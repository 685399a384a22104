"""mypy checks users' classes against the protocols."""

import pathlib
import re
import subprocess
import sys

HERE = pathlib.Path(__file__).parent


def test_mypy_flags_the_wrong_lines_of_the_examples_and_no_others():
    examples = [path for path in HERE.glob('*.py') if not path.name.startswith('test_')]
    expected = {
        (path.name, str(number))
        for path in examples
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if line.endswith('# wrong')
    }
    command = [sys.executable, '-m', 'mypy', '--explicit-package-bases', *examples]
    # In the project's root it takes the project's options, and so shares its cache.
    report = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    flagged = set(re.findall(r'contracts.(\w+\.py):(\d+): error', report.stdout))
    assert expected and flagged == expected, report.stdout + report.stderr
