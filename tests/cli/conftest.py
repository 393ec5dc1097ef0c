import json
from types import SimpleNamespace

import pytest

from streamdata.cli.main import main


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(
            code=code, out=out, err=err, facts=json.loads(out) if "--json" in arguments and out else None
        )

    return run
